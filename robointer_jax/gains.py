"""How much one row of a comparison gains over another on the same held-out episodes."""

from collections.abc import Sequence

import numpy as np

Sums = Sequence[Sequence[float]]  # For each episode, the sum of its samples' scores, and their number.
_RESAMPLES = 10_000


def paired_gain(ours: Sums, theirs: Sums) -> tuple[float, list[float]]:
    """With its 95% interval, from resampling the episodes."""
    differences, counts = np.subtract(ours, theirs)[:, 0], np.array(ours)[:, 1]
    draws = np.random.default_rng(0).integers(len(counts), size=(_RESAMPLES, len(counts)))
    resampled = differences[draws].sum(1) / counts[draws].sum(1)
    return float(differences.sum() / counts.sum()), np.quantile(resampled, [0.025, 0.975]).tolist()


def verdict(first: str, second: str, gain: float, interval: Sequence[float], unit: str) -> str:
    verb = "beats" if interval[0] > 0 else "falls short of" if interval[1] < 0 else "cannot be told from"
    return f"{first} {verb} {second}: {gain:+.3f} {unit} [{interval[0]:+.3f}, {interval[1]:+.3f}]."
