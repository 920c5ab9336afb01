"""The device mesh, and where batches and state lie on it."""

import math
import re
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from visuomotor.config import MeshConfig
from visuomotor.errors import UserError
from visuomotor.nn.placement import BATCH

AXES = ("data", "fsdp", "tensor")
_SMALLEST_SHARDED = 2**14  # Values. Gathering a smaller array costs more than keeping a copy.
# By a weight's name, the axis that `tensor` splits: the outputs of a block's first layers, and its last ones' inputs.
_TENSOR_RULES = {r"[/_](query|key|value|up|gate)/(kernel|bias)$": -1, r"[/_](out|down)/kernel$": 0}

AnyMesh = Mesh | AbstractMesh


def mesh_shape(config: MeshConfig, devices: int, batch_size: int, microbatches: int = 1) -> tuple[int, int, int]:
    """The devices left over are data-parallel. Batches are split over `data` and `fsdp`."""
    if devices % (config.fsdp * config.tensor):
        raise UserError(
            f"mesh.fsdp is {config.fsdp} and mesh.tensor {config.tensor}. Their product must be a divisor of the "
            f"number of devices, {devices}."
        )
    if batch_size % (ways := devices // config.tensor * microbatches):
        raise UserError(
            f"batch_size is {batch_size}. Set it to a multiple of {ways}: the number of devices, {devices}, over "
            f"mesh.tensor and times compute.microbatches. Or raise mesh.tensor."
        )
    return devices // (config.fsdp * config.tensor), config.fsdp, config.tensor


def make_mesh(config: MeshConfig, batch_size: int, microbatches: int = 1) -> Mesh:
    shape = mesh_shape(config, jax.device_count(), batch_size, microbatches)
    return Mesh(arrange(shape, jax.devices()), AXES, axis_types=(AxisType.Auto,) * 3)


def local_mesh() -> Mesh:
    """For inference on one host, where splitting each product moves less than gathering its weights."""
    return Mesh(np.reshape(jax.local_devices(), (1, 1, -1)), AXES, axis_types=(AxisType.Auto,) * 3)


def abstract_mesh(shape: tuple[int, int, int]) -> AbstractMesh:
    return AbstractMesh(shape, AXES, (AxisType.Auto,) * 3)


def arrange(shape: tuple[int, int, int], devices: Sequence[Any]) -> np.ndarray:
    """The slow network between slices, or between GPU nodes, carries the outermost axes: `data` first."""
    slices = len({getattr(device, "slice_index", 0) for device in devices})
    if slices == 1:
        return mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
    between: list[int] = []
    for size in shape:
        between.append(math.gcd(size, slices // math.prod(between)))
    within = [size // outer for size, outer in zip(shape, between, strict=True)]
    return mesh_utils.create_hybrid_device_mesh(within, between, devices, allow_split_physical_axes=True)


def batch_sharding(mesh: AnyMesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(BATCH))


def own_rows(mesh: Mesh, batch_size: int) -> np.ndarray:
    """The rows of a global batch that this host's devices hold, in order."""
    places = batch_sharding(mesh).addressable_devices_indices_map((batch_size,)).values()
    return np.unique(np.concatenate([np.arange(batch_size)[place] for place in places if place]))


def put_batch(rows: Any, mesh: Mesh, batch_size: int) -> Any:
    """The global batch, from each host's `own_rows`."""
    sharding = batch_sharding(mesh)
    return jax.tree.map(lambda x: jax.make_array_from_process_local_data(sharding, x, (batch_size, *x.shape[1:])), rows)


def to_host(tree: Any) -> Any:
    """Whole arrays on every host, all of which must call this."""
    from jax.experimental import multihost_utils

    return jax.device_get(tree) if jax.process_count() == 1 else multihost_utils.process_allgather(tree, tiled=True)


def placed(leaf: Any, target: jax.ShapeDtypeStruct) -> jax.Array:
    """Each device reads only its own shard. It gets a copy, since leaves that shared a buffer could not be donated."""
    return jax.make_array_from_callback(
        target.shape, target.sharding, lambda part: np.array(leaf[part], target.dtype, order="C")
    )


def for_inference(weights: Any, dtype: str) -> Any:
    """Split over this host's devices, with kernels and words in the dtype of their products."""

    def kept(path: Any, leaf: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(leaf.shape, dtype if path[-1].key in ("kernel", "words") else np.float32)

    return jax.tree.map(placed, weights, shard_state(jax.tree.map_with_path(kept, weights), local_mesh()))


def fits_one_device(size: int) -> bool:
    """Whether so many bytes of weights leave a quarter of a device's memory for running them."""
    return size <= 0.75 * (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", np.inf)


def shard_state(shapes: Any, mesh: AnyMesh) -> Any:
    """The same shapes with shardings. `fsdp` splits each large array along its longest axis that allows it."""

    def place(path: Any, leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        name = "/" + jax.tree_util.keystr(path, simple=True, separator="/")
        spec: list[str | None] = [None] * leaf.ndim
        for pattern, axis in _TENSOR_RULES.items():
            if mesh.shape["tensor"] > 1 and re.search(pattern, name) and leaf.shape[axis] % mesh.shape["tensor"] == 0:
                spec[axis] = "tensor"
        free = [axis for axis, size in enumerate(leaf.shape) if not spec[axis] and size % mesh.shape["fsdp"] == 0]
        if mesh.shape["fsdp"] > 1 and free and leaf.size >= _SMALLEST_SHARDED:
            spec[max(free, key=leaf.shape.__getitem__)] = "fsdp"
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=NamedSharding(mesh, PartitionSpec(*spec)))

    return jax.tree.map_with_path(place, shapes)
