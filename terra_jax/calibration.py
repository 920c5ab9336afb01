"""Constants that are measured once on training clips and then frozen."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from terra_jax import evidence
from terra_jax.interface import State
from terra_jax.tasks import Eat
from visuomotor import hosts
from visuomotor.errors import UserError


class Batches(NamedTuple):
    read: Callable[[int], Float[np.ndarray, "batch frames cells channels"]]
    size: int

    def map(self, function: Callable[[np.ndarray], Any]) -> Iterator[Any]:
        """Hosts share the batches. Each result is the same whichever computes it."""
        return hosts.divided(lambda n: jax.device_get(function(self.read(n))), range(self.size))


def measure_sigma(batches: Batches) -> Float[np.ndarray, ""]:
    """The RMS of the raw increments."""
    mean_square = jax.jit(lambda features: jnp.square(evidence.increments(features)).mean())
    sigma = np.sqrt(np.mean([float(value) for value in batches.map(mean_square)]))
    if not sigma > 1e-6:
        raise UserError("The frames never change within a clip. Choose another camera with --config.data.camera.")
    return np.asarray(sigma, np.float32)


def measure_effects(task: Eat, state: State, batches: Batches) -> State:
    """The descriptor's mean and variance, and the mean squared distance between the MMD's projections."""

    @jax.jit
    def project(state: State, features: jax.Array) -> tuple[jax.Array, jax.Array]:
        real = evidence.increments(features) / state["sigma"]
        return task.project_effect(state, real), task.project(state, real)

    pairs = batches.map(functools.partial(project, jax.device_put(state, jax.local_devices()[0])))
    effects, sequences = (np.concatenate(part, dtype=np.float64) for part in zip(*pairs, strict=True))
    measured = {"mean": effects.mean(0), "variance": effects.var(0), "spread": 2 * sequences.var(0, ddof=1).sum()}
    return {name: np.asarray(value, np.float32) for name, value in measured.items()}
