"""Denoising diffusion (Ho et al. 2020) on the cosine schedule of 100 levels, sampled by DDIM (Song et al. 2021)."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np

if TYPE_CHECKING:
    from jaxtyping import Array, Float, Int

    Values = Float[Array, "batch tokens dim"]
    Levels = Int[Array, " batch"]

LEVELS = 100
_CURVE = np.cos((np.arange(LEVELS + 1) / LEVELS + 0.008) / 1.008 * np.pi / 2) ** 2
# The share of the variance that is signal at each level. Level -1, the last entry, is the data.
_SIGNAL = np.append(np.cumprod(np.maximum(_CURVE[1:] / _CURVE[:-1], 0.001)), 1)


def _scales(levels: Levels) -> tuple[Array, Array]:
    return jnp.array(np.sqrt(_SIGNAL))[levels, None, None], jnp.array(np.sqrt(1 - _SIGNAL))[levels, None, None]


def noised(clean: Values, noise: Values, levels: Levels) -> Values:
    signal, spread = _scales(levels)
    return signal * clean + spread * noise


def without_noise(noisy: Values, noise: Values, levels: Levels) -> Values:
    signal, spread = _scales(levels)
    return (noisy - spread * noise) / signal


def sample(estimate: Callable[[Values, Levels], Values], noise: Values, steps: int) -> Values:
    """`estimate` gives the data from noisy values. The levels are evenly spaced from 0."""
    ladder = jnp.array(np.append(np.arange(steps)[::-1] * (LEVELS // steps), -1))

    def step(number: Array, noisy: Values) -> Values:
        level, following = (jnp.full(len(noisy), ladder[number + ahead]) for ahead in (0, 1))
        clean, (signal, spread) = estimate(noisy, level), _scales(level)
        return noised(clean, (noisy - signal * clean) / spread, following)

    return jax.lax.fori_loop(0, steps, step, noise)
