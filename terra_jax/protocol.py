"""The evaluation protocol on one source's held-out clips: what a linear reader can tell of the actions."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from terra_jax import evidence, metrics
from terra_jax.config import INCREMENTS
from terra_jax.interface import Encoding
from terra_jax.metrics import Rows, Scores
from terra_jax.readers import Matrix, Readers, fit_pca, nmse, reader_scale
from terra_jax.transport import Features, fit_descriptor, reconstruction_scores, transport_scores
from terra_jax.weights import Weights
from visuomotor.backbones.tower import pooling_weights

CONTROL_GRID = 4  # The controls and the transport reader see finer features pooled to this.


class Sight(NamedTuple):
    """The held-out clips as one kind of tokenizer sees them."""

    clean: Features
    probes: Sequence[Features]  # At each severity of the distractor. Empty if it is not shown.


@dataclasses.dataclass(frozen=True)
class HeldOut:
    actions: Float[np.ndarray, "clips steps dim"]  # Normalised.
    episodes: Int[np.ndarray, " clips"]  # Labels whose order is unrelated to the order of recording.
    probe_actions: Float[np.ndarray, "probes steps dim"]
    probe_clips: Int[np.ndarray, " probes"]  # For each probe, a clip of its episode.

    @functools.cached_property
    def targets(self) -> dict[str, Matrix]:
        return action_targets(self.actions)

    def scores(self, clean: np.ndarray, probes: Sequence[np.ndarray] = ()) -> Scores:
        """Of one representation. Its readers are fitted on clean clips, and then frozen."""
        readers, actual = Readers(clean, self.targets, self.episodes), self.actions
        predicted, scores = readers.predictions("action").reshape(actual.shape), readers.scores()
        for dim in range(actual.shape[-1]):  # A gripper can hide what happens to the motion.
            scores[f"{metrics.DIMENSION_PREFIX}{dim}"] = nmse(
                predicted[..., dim], actual[..., dim], actual[..., dim].mean(0)
            )
        return scores | (self._distracted(readers, probes) if probes else {})

    def _distracted(self, readers: Readers, probes: Sequence[np.ndarray]) -> Scores:
        actual, scores = action_targets(self.probe_actions), {}
        for name in ("action", "net"):
            for severity, inputs in zip(metrics.SEVERITIES, probes, strict=True):
                predicted = readers.predict(name, inputs, self.probe_clips)
                scores[metrics.distracted(name, severity)] = nmse(predicted, actual[name], self.targets[name].mean(0))
        ends = np.array([scores[metrics.distracted("net", level)] for level in metrics.SEVERITIES[::3]], float)
        drop = float(metrics.nuisance_drop(*ends))
        return scores | {metrics.NUISANCE_DROP: None if math.isnan(drop) else drop}


def action_targets(actions: Float[np.ndarray, "clips steps dim"]) -> dict[str, Matrix]:
    intervals = np.stack([part.sum(1) for part in np.array_split(actions, INCREMENTS, axis=1)], axis=1)
    targets = actions, evidence.net(actions), actions[:, 0], evidence.dynamics(intervals), intervals
    return {name: target.reshape(len(actions), -1) for name, target in zip(metrics.TARGETS, targets, strict=True)}


def pooled(features: Float[np.ndarray, "... cells channels"], grid: int) -> Float[np.ndarray, "... grid*grid channels"]:
    """Averaged over at most grid x grid cells."""
    if grid >= (side := math.isqrt(features.shape[-2])):
        return features
    weights = np.kron(*[pooling_weights(side, grid)] * 2)
    return np.stack([(weights @ clip.astype(np.float32)).astype(features.dtype) for clip in features])


def pca_scores(held_out: HeldOut, sight: Sight, training: Features, grid: int) -> Scores:
    """Of a PCA of the temporal evidence, fitted on training clips."""

    def effect(features: Features) -> np.ndarray:
        changes = evidence.increments(pooled(features, grid))
        return evidence.effect(changes, min(2, changes.shape[1]))

    pca = fit_pca(effect(training))
    return held_out.scores(pca(effect(sight.clean)), [pca(effect(probes)) for probes in sight.probes])


def score_source(
    held_out: HeldOut, groups: Sequence[tuple[Sight, Mapping[str, Weights]]], training: Features
) -> tuple[Rows, dict[str, Encoding]]:
    """A row for each model and each control. The controls see what the first group does, and are fitted on `training`.

    Without actions, nothing is given to a reader.
    """
    encodings = {name: weights.encode(sight.clean) for sight, models in groups for name, weights in models.items()}
    rows = {
        name: _label_free(held_out, sight, weights, encodings[name])
        for sight, models in groups
        for name, weights in models.items()
    }
    if not held_out.actions.shape[-1]:
        return rows, encodings

    first = groups[0][0]
    scene_pca = fit_pca(pooled(training[:, 0], CONTROL_GRID))
    scene, *probed = (scene_pca(pooled(f[:, 0], CONTROL_GRID).astype(np.float32)) for f in (first.clean, *first.probes))
    controls = {
        "first_frame": held_out.scores(scene, probed),
        "pca": pca_scores(held_out, first, training, CONTROL_GRID),
    }
    extras: Rows = {}
    for sight, models in groups:
        real = evidence.increments(pooled(sight.clean, CONTROL_GRID))
        reader = Readers(real, {"action": held_out.targets["action"]}, held_out.episodes)
        describe = fit_descriptor(real)
        for name, weights in models.items():
            inputs, conditions = reader_input(weights, encodings[name]), encodings[name].conditions
            both = held_out.scores(np.hstack([part * reader_scale(part) for part in (scene, inputs)]))
            read = held_out.scores(inputs, [reader_input(weights, weights.encode(probes)) for probes in sight.probes])
            moved = transport_scores(
                sight.clean[:, 0], held_out.episodes, _coarse(weights), conditions, reader, describe
            )
            rows[name] = read | {metrics.WITH_FIRST_FRAME: both["action_nmse"]} | moved | rows[name]
            extras |= {"first_frame_and_latent": both} if name == "latent" else {}
        extras.setdefault("real_increments", reader.scores())
    return controls | rows | extras, encodings


def reader_input(weights: Weights, encoding: Encoding) -> Matrix:
    """Codes are read as one-hot vectors."""
    entries = np.arange(weights.model.entries)
    values = (encoding.codes[..., None] == entries).astype(np.float32) if len(entries) else encoding.latents
    return values.reshape(len(values), -1)


def _label_free(held_out: HeldOut, sight: Sight, weights: Weights, encoding: Encoding) -> Scores:
    scores = reconstruction_scores(sight.clean, held_out.episodes, weights.decode, encoding.conditions)
    scores[metrics.EFFECTIVE_RANK] = metrics.effective_rank(reader_input(weights, encoding))
    return scores | (metrics.code_scores(encoding.codes, weights.model.entries) if weights.model.entries else {})


def _coarse(weights: Weights) -> Callable[..., np.ndarray]:
    return lambda *arguments: pooled(weights.decode(*arguments), CONTROL_GRID)
