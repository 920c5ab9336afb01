"""The names of the protocol's metrics, and those that are plain formulas."""

import numpy as np
import scipy.special
from jaxtyping import Float, Int

TARGETS = ("action", "net", "first", "profile", "seq")
READER_METRICS = tuple(f"{name}_nmse" for name in TARGETS)
TRANSPORT_METRICS = tuple(f"transport_nmse_q{quartile}" for quartile in (1, 2, 3, 4))
DIMENSION_PREFIX = "action_nmse_dim"
WITH_FIRST_FRAME = "action_nmse_with_first_frame"
RECONSTRUCTION, SHUFFLED = "reconstruction_nmse", "shuffled_reconstruction_nmse"
CONTEXT_SENSITIVITY, EFFECTIVE_RANK = "context_sensitivity", "effective_rank"
CODES_USED, CODE_PERPLEXITY = "codes_used", "code_perplexity"
NUISANCE_DROP = "nuisance_drop"
SEVERITIES = (0.0, 0.25, 0.5, 1.0)

Scores = dict[str, float | None]
Rows = dict[str, Scores]


def distracted(target: str, severity: float) -> str:
    return f"distracted_{target}_nmse_{round(100 * severity)}"


def nuisance_drop(clean: Float[np.ndarray, "*n"], pasted: Float[np.ndarray, "*n"]) -> Float[np.ndarray, "*n"]:
    """The share of 1 - NMSE that is lost. NaN where there was nothing to lose."""
    return (pasted - clean) / np.where(clean < 1, 1 - clean, np.nan)


def effective_rank(latents: Float[np.ndarray, "clips ..."]) -> float:
    """The exponential of the entropy of the centred latents' normalised singular values."""
    flat = latents.reshape(len(latents), -1).astype(np.float64)
    values = np.linalg.svd(flat - flat.mean(0), compute_uv=False)
    return _perplexity(values) if np.ptp(flat, axis=0).any() else 0.0


def code_scores(codes: Int[np.ndarray, "clips positions"], entries: int) -> Scores:
    perplexities = [_perplexity(np.bincount(position)) for position in codes.T]
    return {CODES_USED: len(np.unique(codes)) / entries, CODE_PERPLEXITY: float(np.mean(perplexities))}


def _perplexity(weights: Float[np.ndarray, " n"]) -> float:
    return float(np.exp(scipy.special.entr(weights / weights.sum()).sum()))
