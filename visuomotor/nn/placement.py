"""Where a model is being traced for: the platform, and the mesh axes over which activations are split."""

from __future__ import annotations

import contextlib
import contextvars
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.sharding import PartitionSpec

BATCH = ("data", "fsdp")
TENSOR = ("tensor",)

_target: contextvars.ContextVar[str] = contextvars.ContextVar("platform", default="")


def platform() -> str:
    """`cpu`, `cuda` or `tpu`."""
    return _target.get() or jax.default_backend().replace("gpu", "cuda")


@contextlib.contextmanager
def targeting(name: str) -> Iterator[None]:
    """For tracing a program as it would run on devices that are not here."""
    token = _target.set(name)
    try:
        yield
    finally:
        _target.reset(token)


def spec_of(shape: tuple[int, ...], *axes: tuple[str, ...] | None) -> PartitionSpec:
    """Each leading dimension over its mesh axes, where it divides evenly."""
    pairs = zip(shape, axes, strict=False)
    return PartitionSpec(*(names if names and size % ways(names) == 0 else None for size, names in pairs))


def ways(axes: tuple[str, ...]) -> int:
    return math.prod(jax.sharding.get_abstract_mesh().shape.get(name, 1) for name in axes)


def is_split() -> bool:
    return jax.sharding.get_abstract_mesh().size > 1


def split(x: jax.Array, *axes: tuple[str, ...] | None) -> jax.Array:
    """Left alone, XLA may split activations as the weights are, and so move far more than the weights."""
    return jax.lax.with_sharding_constraint(x, spec_of(x.shape, *axes)) if is_split() else x


def in_microbatches(tree: Any, count: int) -> Any:
    """Leaves of [batch, ...] as [count, batch / count, ...]. Row i goes to part i % count, so no row changes device."""
    return jax.tree.map(
        lambda x: split(x.reshape(len(x) // count, count, *x.shape[1:]).swapaxes(0, 1), None, BATCH), tree
    )


def mapped(function: Callable[..., jax.Array], count: int, *arrays: jax.Array) -> jax.Array:
    """A function of independent rows, a microbatch at a time. The backward pass recomputes their activations."""
    if (count := math.gcd(count, len(arrays[0]))) == 1:
        return function(*arrays)
    results = jax.lax.map(
        jax.checkpoint(lambda parts: function(*parts), prevent_cse=False), in_microbatches(arrays, count)
    )
    return results.swapaxes(0, 1).reshape(-1, *results.shape[2:])
