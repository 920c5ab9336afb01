"""Constants that are measured once on training clips and then frozen."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.linalg
from jaxtyping import Float

from terra_jax import evidence
from terra_jax.config import INCREMENTS
from terra_jax.interface import State
from terra_jax.model import Terra
from terra_jax.tasks import Eat
from visuomotor import hosts
from visuomotor.errors import UserError
from visuomotor.nn.precision import matmul

_FLICKER_FLOOR = 0.01  # Of the mean variance, so that a direction in which nothing happens is not blown up.


class Batches(NamedTuple):
    read: Callable[[int], Float[np.ndarray, "batch frames cells channels"]]
    size: int

    def map(self, function: Callable[[np.ndarray], Any]) -> Iterator[Any]:
        """Hosts share the batches. Each result is the same whichever computes it."""
        return hosts.divided(lambda n: jax.device_get(function(self.read(n))), range(self.size))


def measure_constants(model: Terra, batches: Batches) -> State:
    whitening = (
        hosts.first(lambda: measure_whitening(batches, model.inner_channels)) if model.config.whitened_channels else {}
    )
    return whitening | {"sigma": measure_sigma(batches, functools.partial(model.whitened, whitening))}


def measure_whitening(batches: Batches, channels: int) -> State:
    """The directions in which features move most for how much they flicker, scaled to flicker equally.

    Motion is the increments' net change, and flicker their highest temporal mode. `colouring` regresses back.
    """

    @jax.jit
    def moments(features: jax.Array) -> tuple[jax.Array, jax.Array]:
        modes = evidence.effect(evidence.increments(features), INCREMENTS)
        rows = [x.reshape(-1, x.shape[-1]) for x in (modes[:, 0], modes[:, -1], features[:, 0].astype(jnp.float32))]
        return jnp.stack([matmul(x.T, x, "float32") / len(x) for x in rows]), rows[-1].mean(0)

    sums = functools.reduce(optax.tree.add, (moments(batches.read(n)) for n in range(batches.size)))
    (motion, flicker, scene), centre = (np.asarray(total, np.float64) / batches.size for total in sums)
    floor = (_FLICKER_FLOOR * flicker.diagonal().mean() + 1e-12) * np.eye(len(centre))
    axes = scipy.linalg.eigh(motion, flicker + floor)[1][:, ::-1][:, :channels]
    axes /= np.sqrt(np.mean(np.diag(axes.T @ (scene - np.outer(centre, centre)) @ axes))) or 1  # Scenes get unit RMS.
    colouring = np.linalg.pinv(axes.T @ motion @ axes, hermitian=True) @ axes.T @ motion
    found = {"centre": centre, "whitening": axes, "colouring": colouring}
    return {name: value.astype(np.float32) for name, value in found.items()}


def measure_sigma(batches: Batches, view: Callable[[Any], Any] = lambda features: features) -> Float[np.ndarray, ""]:
    """The RMS of the increments."""
    mean_square = jax.jit(lambda features: jnp.square(evidence.increments(view(features))).mean())
    sigma = np.sqrt(np.mean([float(value) for value in batches.map(mean_square)]))
    if not sigma > 1e-6:
        raise UserError("The frames never change within a clip. Choose another camera with --config.data.camera.")
    return np.asarray(sigma, np.float32)


def measure_effects(task: Eat, state: State, batches: Batches) -> State:
    """The descriptor's mean and variance, and the mean squared distance between the MMD's projections."""

    @jax.jit
    def project(state: State, features: jax.Array) -> tuple[jax.Array, jax.Array]:
        real = evidence.increments(task.model.whitened(state, features)) / state["sigma"]
        return task.project_effect(state, real), task.project(state, real)

    pairs = batches.map(functools.partial(project, jax.device_put(state, jax.local_devices()[0])))
    effects, sequences = (np.concatenate(part, dtype=np.float64) for part in zip(*pairs, strict=True))
    measured = {"mean": effects.mean(0), "variance": effects.var(0), "spread": 2 * sequences.var(0, ddof=1).sum()}
    return {name: np.asarray(value, np.float32) for name, value in measured.items()}
