"""The distances and the text score that RoboInter reports."""

import collections
import math

import numpy as np

from robointer_jax.annotation import Points


def dtw(first: Points, second: Points) -> float:
    """The least sum of distances over a matching that keeps both paths' order. It is not divided by a length."""
    totals = [0.0] + [math.inf] * len(second)
    for distances in np.linalg.norm(first[:, None] - second, axis=-1).tolist():
        above, totals = totals, [math.inf]
        for column, distance in enumerate(distances):
            totals.append(distance + min(above[column], above[column + 1], totals[-1]))
    return totals[-1]


def points_rmse(first: Points, second: Points) -> float:
    """Across the points for each axis, then the mean of the axes."""
    return float(np.sqrt(np.square(first - second).mean(0)).mean())


def bleu(candidate: str, reference: str) -> float:
    """The mean of BLEU-1 to BLEU-4 of lower-cased words. No order exceeds the reference's length.

    An order without a match counts a tenth of one, as in the first method of Chen and Cherry (2014).
    """
    said, wanted = candidate.lower().split(), reference.lower().split()
    logs = []
    for order in range(1, min(4, len(wanted)) + 1):
        ours, theirs = (
            collections.Counter(zip(*(words[i:] for i in range(order)), strict=False)) for words in (said, wanted)
        )
        if not (matches := (ours & theirs).total()) and order == 1:
            return 0.0
        logs.append(math.log((matches or 0.1) / max(ours.total(), 1)))
    brevity = min(1.0, math.exp(1 - len(wanted) / len(said)))
    return brevity * sum(math.exp(sum(logs[:order]) / len(logs[:order])) for order in range(1, 5)) / 4
