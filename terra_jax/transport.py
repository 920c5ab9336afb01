"""What a decoder makes of latents: in their own clips, in the wrong ones, and in other episodes' scenes."""

from collections.abc import Callable, Iterator

import numpy as np
from jaxtyping import Float, Int

from terra_jax import evidence
from terra_jax.metrics import CONTEXT_SENSITIVITY, RECONSTRUCTION, SHUFFLED, TRANSPORT_METRICS, Scores
from terra_jax.readers import Linear, Matrix, Readers, nmse

_RECIPIENTS_PER_DONOR = 4
_PAIRS_PER_CALL = 256
_DESCRIPTOR_DIM = 512
_DONORS_PER_DESCRIBED = 4

Features = Float[np.ndarray, "clips frames cells channels"]
Increments = Float[np.ndarray, "clips increments cells channels"]
Conditions = Float[np.ndarray, "clips tokens dim"]
Decode = Callable[[Float[np.ndarray, "clips cells channels"], Conditions], Increments]


def transport_pairs(episodes: Int[np.ndarray, " clips"]) -> tuple[Int[np.ndarray, " pairs"], Int[np.ndarray, " pairs"]]:
    """Each clip as a donor, with recipients drawn uniformly from the other episodes. Every model gets the same."""
    donors = np.repeat(np.arange(len(episodes)), _RECIPIENTS_PER_DONOR)
    order = np.argsort(episodes, kind="stable")
    begin, end = (np.searchsorted(episodes[order], episodes[donors], side) for side in ("left", "right"))
    return donors, order[np.random.default_rng(0).integers(end, len(episodes) + begin) % len(episodes)]


def reconstruction_scores(
    features: Features, episodes: Int[np.ndarray, " clips"], decode: Decode, conditions: Conditions
) -> Scores:
    """Squared error over that of copying the first frame: with a clip's own latent, then with another episode's."""
    others, errors = conditions[transport_pairs(episodes)[1][::_RECIPIENTS_PER_DONOR]], np.zeros(3)
    for some in _calls(len(features)):
        real, starts = evidence.increments(features[some]), features[some, 0]
        residuals = decode(starts, conditions[some]) - real, decode(starts, others[some]) - real, real
        errors += [np.square(values, out=values).sum(dtype=np.float64) for values in residuals]
    own, shuffled = (errors[:2] / errors[2]).tolist() if errors[2] else (None, None)
    return {RECONSTRUCTION: own, SHUFFLED: shuffled}


def fit_descriptor(real: Increments) -> Callable[[Increments], Matrix]:
    """Psi: a random projection of the effect, standardised on real clips. Every model gets the same."""
    effects = evidence.effect(real).reshape(len(real), -1)
    projection = np.random.default_rng(0).standard_normal((effects.shape[1], _DESCRIPTOR_DIM), np.float32)
    projected = effects @ projection
    scale = 1 / (projected.std(0) + 1e-5)
    standardised = Linear(projection * scale, -projected.mean(0) * scale)
    return lambda increments: standardised(evidence.effect(increments))


def transport_scores(
    starts: Float[np.ndarray, "clips cells channels"],
    episodes: Int[np.ndarray, " clips"],
    decode: Decode,
    conditions: Conditions,
    reader: Readers,
    describe: Callable[[Increments], Matrix],
) -> Scores:
    """Decodes each donor's latent in a recipient's first frame and reads the donor's actions from the result."""
    actions, (donors, recipients) = reader.targets["action"], transport_pairs(episodes)
    predictions, changes = np.empty((len(donors), actions.shape[1])), []
    for pairs in _calls(len(donors)):
        transported = decode(starts[recipients[pairs]], conditions[donors[pairs]])
        predictions[pairs] = reader.predict("action", transported, donors[pairs])
        here, there = (describe(transported[n :: _DONORS_PER_DESCRIBED * _RECIPIENTS_PER_DONOR]) for n in (0, 1))
        changes.append(np.linalg.norm(here - there, axis=1) / (np.linalg.norm(here, axis=1) + 1e-8))

    scenes = unit_rows(starts.mean(1, dtype=np.float64))
    nearest_first = np.argsort(-(scenes[donors] * scenes[recipients]).sum(1), kind="stable")
    quartiles = zip(TRANSPORT_METRICS, np.array_split(nearest_first, 4), strict=True)
    scores = {name: nmse(predictions[pairs], actions[donors[pairs]], actions.mean(0)) for name, pairs in quartiles}
    return scores | {CONTEXT_SENSITIVITY: float(np.concatenate(changes).mean())}


def unit_rows(matrix: Matrix) -> Matrix:
    return matrix / np.maximum(np.linalg.norm(matrix, axis=1, keepdims=True), 1e-12)


def _calls(count: int) -> Iterator[slice]:
    return (slice(begin, begin + _PAIRS_PER_CALL) for begin in range(0, count, _PAIRS_PER_CALL))
