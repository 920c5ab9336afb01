"""`visuomotor plan`: what a run would take on a pod, from shapes alone. docs/pods.md gives the assumptions."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from visuomotor.config import TrainConfig
from visuomotor.data.loader import batches_at_once
from visuomotor.errors import UserError
from visuomotor.hardware import Pod
from visuomotor.nn.placement import targeting
from visuomotor.report.table import Table
from visuomotor.train import costs
from visuomotor.train.mesh import abstract_mesh, mesh_shape
from visuomotor.train.outline import Outline

SHARE_OF_PEAK = 0.4
USABLE_MEMORY = {"tpu": 0.9, "cuda": 0.75}  # JAX takes three quarters of a GPU's.
_MARGIN = 1.3  # On the step's working memory, which XLA orders and fuses in its own way.
_MOST_WORKERS = 16

Outliner = Callable[[Any], Sequence[Outline]]


def plan(config: TrainConfig, outliner: Outliner, pod: Pod) -> dict[str, Any]:
    """A batch that cannot be split over the pod is planned at the next size that can."""
    advice = []
    try:
        mesh_shape(config.mesh, pod.chips, config.batch_size, config.compute.microbatches)
    except UserError as error:
        mesh_shape(config.mesh, pod.chips, 0)
        ways = pod.chips // config.mesh.tensor * config.compute.microbatches
        config = dataclasses.replace(config, batch_size=-(-config.batch_size // ways) * ways)
        advice.append(
            f"It will not run as it is. {error} These figures are for --config.batch_size={config.batch_size}."
        )
    stages = _stages(config, outliner, pod)
    usable, needed = pod.chip.memory_gb * 1e9 * USABLE_MEMORY[pod.chip.platform], _most_memory(stages)
    if needed > usable:
        advice.append(f"It will not fit: a chip needs {needed / 1e9:,.1f} GB, and can use {usable / 1e9:,.1f} GB.")
        advice.append(_remedy(config, outliner, pod, usable))
    return {
        "chips": pod.chips,
        "hosts": pod.hosts,
        "batch_size": config.batch_size,
        "parameters": max(stage["parameters"] for stage in stages.values()),
        "stages": stages,
        "hours": sum(stage["hours"] for stage in stages.values()),
        "fits": needed <= usable,
        "advice": advice,
    }


def _stages(config: TrainConfig, outliner: Outliner, pod: Pod) -> dict[str, dict[str, Any]]:
    shape = mesh_shape(config.mesh, pod.chips, config.batch_size, config.compute.microbatches)
    with targeting(pod.chip.platform):
        return {outline.name: _stage(outline, shape, pod) for outline in outliner(config)}


def _most_memory(stages: dict[str, dict[str, Any]]) -> float:
    return max(stage["bytes_per_chip"] for stage in stages.values())


def _stage(outline: Outline, shape: tuple[int, int, int], pod: Pod) -> dict[str, Any]:
    _, _, state, batch = program = outline.program(abstract_mesh(shape))
    jaxpr, chip = costs.needed(program.trace().jaxpr), pod.chip
    held, working, rows = memory_per_chip(jaxpr, state, batch, outline.long)
    if costs.has_kernels(jaxpr):  # Their products are counted where they are written out.
        jaxpr = costs.needed(outline.trace(abstract_mesh(shape), "cpu").jaxpr)
    weights = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(state.params))
    # Gradients are summed and scattered, then gathered. With FSDP, each microbatch also gathers the weights.
    exchanges = 2 * (shape[0] * shape[1] > 1) + (shape[1] > 1) * outline.microbatches
    seconds = (
        costs.product_flops(jaxpr, repeated=True) / (pod.chips * chip.tflops * 1e12 * SHARE_OF_PEAK)
        + 2 * held / (chip.memory_gb_per_second * 1e9)
        + exchanges * weights / shape[2] / (chip.link_gb_per_second * 1e9)
    )
    shards_per_host = max(1, pod.chips // pod.hosts // shape[2])
    clips = jax.tree.leaves(batch)[0].shape[0] // (shape[0] * shape[1]) * shards_per_host
    waiting = batches_at_once(_MOST_WORKERS, clips, remote=True) + 4  # Those that the loader has put on the chips.
    return {
        "steps": outline.steps,
        "parameters": sum(leaf.size for leaf in jax.tree.leaves(state.params)),
        "state_bytes_per_chip": held,
        "bytes_per_chip": held + round(_MARGIN * working) + waiting * rows,
        "flops_per_step": costs.product_flops(jaxpr),
        "input_bytes_per_host": rows * shards_per_host,
        "seconds_per_step": seconds,
        "hours": outline.steps * seconds / 3600,
    }


def memory_per_chip(jaxpr: Any, state: Any, batch: Any, long: bool = False) -> tuple[int, int, int]:
    """The state, the most that the step holds besides, and one batch."""

    def shard(leaf: Any) -> int:
        return math.prod(leaf.sharding.shard_shape(leaf.shape))

    mesh, weights = state.step.sharding.mesh.shape, {leaf.shape: shard(leaf) for leaf in jax.tree.leaves(state)}
    weights |= {shape[::-1]: size for shape, size in weights.items() if shape[::-1] not in weights}

    ways = mesh["data"] * mesh["fsdp"] * (mesh["tensor"] if long else 1)

    def size_of(value: Any) -> int:
        """Gradients are split like their weights, and what is shaped like no weight is taken to be split by clips."""
        if (size := weights.get(value.shape)) is None and value.shape[1:] in weights and value.ndim > 2:
            size = value.shape[0] * weights[value.shape[1:]]  # Stacked for a scan.
        return (value.size // ways if size is None else size) * value.dtype.itemsize

    held, rows = (sum(shard(leaf) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree)) for tree in (state, batch))
    return held, costs.working_bytes(jaxpr, size_of), rows


def _remedy(config: TrainConfig, outliner: Outliner, pod: Pod, usable: float) -> str:
    for changed in _thriftier(config, pod):
        if _most_memory(_stages(changed, outliner, pod)) <= usable:
            pairs = {
                "mesh.fsdp": (config.mesh.fsdp, changed.mesh.fsdp),
                "compute.remat": (config.compute.remat, changed.compute.remat),
                "compute.microbatches": (config.compute.microbatches, changed.compute.microbatches),
            }
            return (
                f"It fits with {' '.join(f'--config.{key}={new}' for key, (old, new) in pairs.items() if old != new)}."
            )
    return "No sharding or accumulation makes it fit. Use more chips, larger ones, or a smaller model."


def _thriftier(config: TrainConfig, pod: Pod) -> Iterator[TrainConfig]:
    """Settings that leave the results as they are, the cheapest first."""
    ways = pod.chips // config.mesh.tensor
    if config.mesh.fsdp < ways:
        yield (config := dataclasses.replace(config, mesh=dataclasses.replace(config.mesh, fsdp=ways)))
    if not config.compute.remat:
        yield (config := dataclasses.replace(config, compute=dataclasses.replace(config.compute, remat=True)))
    clips = config.batch_size // ways
    for count in sorted({math.gcd(clips, 4), math.gcd(clips, 16), math.gcd(clips, 64), clips}):
        if count > config.compute.microbatches:
            yield dataclasses.replace(config, compute=dataclasses.replace(config.compute, microbatches=count))


def describe(found: dict[str, Any]) -> str:
    header = [
        "stage",
        "steps",
        "GB a chip",
        "of it state",
        "TFLOP a step",
        "input MB a host",
        "input MB/s",
        "ms a step",
        "hours",
    ]
    body = [
        [
            name,
            f"{stage['steps']:,}",
            *(f"{stage[key] / 1e9:,.2f}" for key in ("bytes_per_chip", "state_bytes_per_chip")),
            f"{stage['flops_per_step'] / 1e12:,.3g}",
            f"{stage['input_bytes_per_host'] / 1e6:,.2f}",
            f"{stage['input_bytes_per_host'] / stage['seconds_per_step'] / 1e6:,.0f}",
            f"{stage['seconds_per_step'] * 1e3:,.1f}",
            f"{stage['hours']:,.2f}",
        ]
        for name, stage in found["stages"].items()
    ]
    title = "{parameters:,} parameters, in batches of {batch_size:,} on {chips:,} chip(s) and {hosts:,} host(s)."
    total = f"About {found['hours']:,.2g} hours at {SHARE_OF_PEAK:.0%} of the chips' peak, once the features exist."
    return "\n".join(
        [title.format(**found), "", Table(header, body).as_text(), "", total, *(found["advice"] or ["It fits."])]
    )
