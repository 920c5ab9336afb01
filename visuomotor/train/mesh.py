"""The device mesh, and where batches and state lie on it."""

from typing import Any

import jax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from visuomotor.config import MeshConfig
from visuomotor.errors import UserError

_SMALLEST_SHARDED = 2**14  # Values. Gathering a smaller array costs more than keeping a copy.


def make_mesh(config: MeshConfig, batch_size: int) -> Mesh:
    """Batches are split over both axes, and large arrays of the state over `fsdp`."""
    devices = jax.device_count()
    if devices % config.fsdp:
        raise UserError(f"mesh.fsdp is {config.fsdp}. Set it to a divisor of the number of devices, {devices}.")
    if batch_size % devices:
        raise UserError(f"batch_size is {batch_size}. Set it to a multiple of the number of devices, {devices}.")
    return jax.make_mesh((devices // config.fsdp, config.fsdp), ("data", "fsdp"), (AxisType.Auto,) * 2)


def batch_sharding(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(("data", "fsdp")))


def shard_state(shapes: Any, mesh: Mesh) -> Any:
    """The same shapes with shardings: each large array is split along its longest axis that divides evenly."""

    def place(leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        ways, spec = mesh.shape["fsdp"], PartitionSpec()
        axes = [axis for axis, size in enumerate(leaf.shape) if size % ways == 0]
        if ways > 1 and axes and leaf.size >= _SMALLEST_SHARDED:
            spec = PartitionSpec(*[None] * max(axes, key=leaf.shape.__getitem__), "fsdp")
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=NamedSharding(mesh, spec))

    return jax.tree.map(place, shapes)
