"""The open-loop score. The paper gives no equation; docs/executors.md gives ours."""

import numpy as np
from jaxtyping import Bool, Float

THRESHOLDS = (0.1, 0.05, 0.03, 0.01)
NAMES = tuple(f"ols_{threshold}" for threshold in THRESHOLDS)
METRICS = ("mols", *NAMES, "action_l1", "malformed")

Chunks = Float[np.ndarray, "samples horizon action"]


def passes(
    predicted: Chunks, actions: Chunks, mask: Bool[np.ndarray, "samples horizon action"], tolerance: float = 1.0
) -> Bool[np.ndarray, "samples thresholds"]:
    """Whether at least a share `tolerance` of a chunk's real steps have a mean absolute error under each threshold."""
    errors = np.where(mask, np.abs(predicted - actions), 0).sum(-1) / np.maximum(mask.sum(-1), 1)
    is_real = np.any(mask, -1, keepdims=True)
    return ((errors[..., None] < THRESHOLDS) & is_real).sum(1) >= tolerance * is_real.sum(1) - 1e-9


def summary(passed: Bool[np.ndarray, "samples thresholds"]) -> dict[str, float]:
    return {"mols": float(passed.mean())} | dict(zip(NAMES, passed.mean(0).tolist(), strict=True))
