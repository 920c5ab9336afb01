"""The evaluation protocol on one source's held-out clips: what a linear reader can tell of the actions."""

import dataclasses
from collections.abc import Mapping

import numpy as np
from jaxtyping import Float, Int

from terra_jax import evidence
from terra_jax.config import INCREMENTS
from terra_jax.inference import Weights
from terra_jax.readers import Matrix, Readers, fit_pca, nmse, reader_scale

TARGETS = ("action", "net", "first", "profile", "seq")
READER_METRICS = tuple(f"{name}_nmse" for name in TARGETS)
TRANSPORT_METRICS = tuple(f"transport_nmse_q{quartile}" for quartile in (1, 2, 3, 4))
RECONSTRUCTION = "reconstruction_nmse"
DIMENSION_PREFIX = "action_nmse_dim"
_RECIPIENTS_PER_DONOR = 4
_PAIRS_PER_CALL = 256

Features = Float[np.ndarray, "clips frames cells channels"]
Rows = dict[str, dict[str, float | None]]


@dataclasses.dataclass(frozen=True)
class HeldOut:
    features: Features
    actions: Float[np.ndarray, "clips steps dim"]  # Normalised.
    episodes: Int[np.ndarray, " clips"]  # Labels whose order is unrelated to the order of recording.


def action_targets(actions: Float[np.ndarray, "clips steps dim"]) -> dict[str, Matrix]:
    clips, _, dim = actions.shape
    intervals = actions.reshape(clips, INCREMENTS, -1, dim).sum(2)  # From each frame to the next.
    targets = actions, evidence.net(actions), actions[:, 0], evidence.dynamics(intervals), intervals
    return {name: target.reshape(clips, -1) for name, target in zip(TARGETS, targets, strict=True)}


def score_source(
    held_out: HeldOut, training: Features, models: Mapping[str, Weights], latents: Mapping[str, np.ndarray]
) -> Rows:
    """A row for each model and each control. `models` includes `latent`. The PCAs are fitted on `training`.

    Without actions, only the models' reconstruction can be scored.
    """
    features = held_out.features
    real = evidence.increments(features)
    reconstructions = {
        name: {RECONSTRUCTION: _reconstruction(features, real, model, latents[name])} for name, model in models.items()
    }
    if not held_out.actions.shape[-1]:
        return reconstructions
    targets = action_targets(held_out.actions)
    first_frame = fit_pca(training[:, 0])(features[:, 0].astype(np.float32))
    both = [part.reshape(len(part), -1) * reader_scale(part) for part in (first_frame, latents["latent"])]
    inputs = {
        "first_frame": first_frame,
        "pca": fit_pca(evidence.effect(evidence.increments(training)))(evidence.effect(real)),
        **latents,
        "first_frame_and_latent": np.hstack(both),
    }
    rows = {
        name: _reader_scores(Readers(values, targets, held_out.episodes), held_out) for name, values in inputs.items()
    }

    real /= models["latent"].sigma
    reader = Readers(real, {"action": targets["action"]}, held_out.episodes)
    for name, model in models.items():
        rows[name] |= transport_scores(held_out, model, latents[name], reader) | reconstructions[name]
    return rows | {"real_increments": reader.scores()}


def _reconstruction(features: Features, real: np.ndarray, model: Weights, latents: np.ndarray) -> float | None:
    """The decoder's squared error on the increments, over that of predicting no change."""
    errors = np.zeros(2)
    for begin in range(0, len(latents), _PAIRS_PER_CALL):
        some = slice(begin, begin + _PAIRS_PER_CALL)
        decoded = model.sigma * model.decode(features[some, 0], latents[some])
        errors += [np.square(values).sum(dtype=np.float64) for values in (decoded - real[some], real[some])]
    return float(errors[0] / errors[1]) if errors[1] else None


def _reader_scores(readers: Readers, held_out: HeldOut) -> dict[str, float | None]:
    """The five targets, then the action one dimension at a time: a gripper can hide what happens to the motion."""
    actual = held_out.actions
    predicted = readers.predictions("action").reshape(actual.shape)
    return readers.scores() | {
        f"{DIMENSION_PREFIX}{dim}": nmse(predicted[..., dim], actual[..., dim], actual[..., dim].mean(0))
        for dim in range(actual.shape[-1])
    }


def transport_pairs(episodes: Int[np.ndarray, " clips"]) -> tuple[Int[np.ndarray, " pairs"], Int[np.ndarray, " pairs"]]:
    """Each clip as a donor, with recipients drawn uniformly from the other episodes. Every model gets the same."""
    donors = np.repeat(np.arange(len(episodes)), _RECIPIENTS_PER_DONOR)
    order = np.argsort(episodes, kind="stable")
    begin, end = (np.searchsorted(episodes[order], episodes[donors], side) for side in ("left", "right"))
    return donors, order[np.random.default_rng(0).integers(end, len(episodes) + begin) % len(episodes)]


def transport_scores(
    held_out: HeldOut, model: Weights, latents: Float[np.ndarray, "clips tokens dim"], reader: Readers
) -> dict[str, float | None]:
    """Decodes each donor's latent in a recipient's first frame and reads the donor's actions from the result."""
    starts, actions = held_out.features[:, 0], reader.targets["action"]
    donors, recipients = transport_pairs(held_out.episodes)
    predictions = np.empty((len(donors), actions.shape[1]))
    for begin in range(0, len(donors), _PAIRS_PER_CALL):
        pairs = slice(begin, begin + _PAIRS_PER_CALL)
        transported = model.decode(starts[recipients[pairs]], latents[donors[pairs]])
        predictions[pairs] = reader.predict("action", transported, donors[pairs])

    scenes = unit_rows(starts.mean(1, dtype=np.float64))
    nearest_first = np.argsort(-(scenes[donors] * scenes[recipients]).sum(1), kind="stable")
    quartiles = zip(TRANSPORT_METRICS, np.array_split(nearest_first, 4), strict=True)
    return {name: nmse(predictions[pairs], actions[donors[pairs]], actions.mean(0)) for name, pairs in quartiles}


def unit_rows(matrix: Matrix) -> Matrix:
    return matrix / np.maximum(np.linalg.norm(matrix, axis=1, keepdims=True), 1e-12)
