"""Flow matching with pi0.5's conventions: time 1 is noise, and time 0 is data. Values are trees of [batch, ...]."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

from visuomotor.nn.layers import sinusoids

if TYPE_CHECKING:
    from jaxtyping import Array, Float, PRNGKeyArray

    Times = Float[Array, " batch"]

Tree = Any


def draw_times(key: PRNGKeyArray, batch: int) -> Times:
    """0.001 + 0.999 Beta(1.5, 1), by its inverse distribution function."""
    return 0.001 + 0.999 * jax.random.uniform(key, (batch,)) ** (1 / 1.5)


def shifted(times: Times, shift: float) -> Times:
    """Towards the noise, whose ratio to the data grows by that factor (Esser et al. 2024)."""
    return shift * times / (1 + (shift - 1) * times)


def embed_times(times: Times, width: int) -> Float[Array, "batch width"]:
    return sinusoids(2 * jnp.pi * times[:, None] / jnp.geomspace(0.004, 4, width // 2))


def advanced(values: Tree, velocity: Tree, times: Times) -> Tree:
    """Each row after its own time at that velocity."""
    return jax.tree.map(lambda x, v: x + times.reshape(-1, *[1] * (x.ndim - 1)) * v, values, velocity)


def integrate(velocity: Callable[[Tree, Times], Tree], noise: Tree, steps: int, shift: float = 1.0) -> Tree:
    """Euler steps from the noise to the data."""
    ones = jnp.ones(len(jax.tree.leaves(noise)[0]))

    def step(number: Array, x: Tree) -> Tree:
        now, after = (shifted(ones - (number + ahead) / steps, shift) for ahead in (0, 1))
        return advanced(x, velocity(x, now), after - now)

    return jax.lax.fori_loop(0, steps, step, noise)
