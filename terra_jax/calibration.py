"""Constants that are measured once on training clips and then frozen."""

from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from terra_jax import evidence
from terra_jax.tasks import Eat, State
from visuomotor.errors import UserError

Batches = Iterable[Float[np.ndarray, "batch frames cells channels"]]


def measure_sigma(batches: Batches) -> Float[np.ndarray, ""]:
    """The RMS of the raw increments."""
    mean_square = jax.jit(lambda features: jnp.square(evidence.increments(features)).mean())
    sigma = np.sqrt(np.mean([float(mean_square(features)) for features in batches]))
    if not sigma > 1e-6:
        raise UserError("The frames never change within a clip. Choose another camera with --config.data.camera.")
    return np.asarray(sigma, np.float32)


def measure_effects(task: Eat, state: State, batches: Batches) -> State:
    """The descriptor's mean and variance, and the mean squared distance between the MMD's projections."""

    @jax.jit
    def project(state: State, features: jax.Array) -> tuple[jax.Array, jax.Array]:
        real = evidence.increments(features) / state["sigma"]
        return task.project_effect(state, real), task.project(state, real)

    pairs = [jax.device_get(project(state, features)) for features in batches]
    effects, sequences = (np.concatenate(part, dtype=np.float64) for part in zip(*pairs, strict=True))
    measured = {"mean": effects.mean(0), "variance": effects.var(0), "spread": 2 * sequences.var(0, ddof=1).sum()}
    return {name: np.asarray(value, np.float32) for name, value in measured.items()}
