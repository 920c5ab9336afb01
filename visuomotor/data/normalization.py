"""Action scaling from the exact quantiles of training episodes, found in one pass with little memory."""

import itertools
import logging
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from visuomotor.data.clips import ClipSource
from visuomotor.data.usable import action_passes, locate
from visuomotor.errors import SKIP_HINT, UserError

log = logging.getLogger(__name__)

Values = Float[np.ndarray, " dim"]

_TAIL = 0.01
# Quantiles this much closer than the extremes mark a dimension that is nearly always at rest.
_SPARSE_RATIO = 0.01


class ActionRange(NamedTuple):
    """What maps to -1 and to 1 in each dimension."""

    low: list[float]
    high: list[float]

    def normalize(self, actions: Float[np.ndarray, "... dim"]) -> Float[np.ndarray, "... dim"]:
        """Clipped to [-1, 1]. A constant dimension becomes 0."""
        low, high = np.array(self.low), np.array(self.high)
        return np.clip((2 * actions - low - high) / np.where(high > low, high - low, np.inf), -1, 1)

    def denormalize(self, values: Float[np.ndarray, "... dim"]) -> Float[np.ndarray, "... dim"]:
        """A constant dimension gets its one value back."""
        low, high = np.array(self.low), np.array(self.high)
        return (values * (high - low) + low + high) / 2


class _Smallest:
    """The smallest values of a stream: enough of them for one quantile."""

    def __init__(self, total: int) -> None:
        self._rank = _TAIL * (total - 1)
        self._count, self._bound = min(int(self._rank) + 2, total), np.inf
        self._kept: list[np.ndarray] = []

    def add(self, values: Float[np.ndarray, " n"]) -> None:
        self._kept.append(values[values < self._bound])
        if sum(map(len, self._kept)) >= 2 * self._count:
            self._kept = [np.partition(np.concatenate(self._kept), self._count - 1)[: self._count].copy()]
            self._bound = self._kept[0][-1]

    def least_and_quantile(self) -> tuple[float, float]:
        ascending = np.sort(np.concatenate(self._kept))[: self._count]
        return float(ascending[0]), float(np.interp(self._rank, np.arange(len(ascending)), ascending))


def usual_range(
    batches: Iterable[Float[np.ndarray, "rows dim"]], total: int, dim: int
) -> tuple[Values, Values, Bool[np.ndarray, " dim"]]:
    """The 1st and 99th percentiles of `total` rows, and which dimensions are so sparse that they get their extremes."""
    tails = [(_Smallest(total), _Smallest(total)) for _ in range(dim)]
    for rows in batches:
        for values, (smallest, largest) in zip(rows.T, tails, strict=True):
            smallest.add(values)
            largest.add(-values)
    (least, low), (most, high) = (
        sign * np.array([pair[side].least_and_quantile() for pair in tails]).T for side, sign in enumerate((1, -1))
    )
    is_sparse = high - low <= _SPARSE_RATIO * (most - least)
    return np.where(is_sparse, least, low), np.where(is_sparse, most, high), is_sparse


def action_range(source: ClipSource, train: Int[np.ndarray, " episodes"]) -> ActionRange:
    """The 1st and 99th percentiles of standard actions, or the extremes in a sparse dimension."""
    dataset, windows = source.dataset, source.windows
    if not len(present := dataset.dimension_mask):
        return ActionRange([], [])
    stops = np.minimum(windows.stop, dataset.lengths - (dataset.record.motion == "state"))
    counts = np.zeros(len(dataset), int)
    counts[train] = np.maximum(stops - windows.first, 0)[train]

    def chosen(episodes: range, actions: Float[np.ndarray, "steps dim"]) -> Float[np.ndarray, "chosen dim"]:
        _require_finite(source, episodes, actions)
        before, counted = windows.first[episodes], counts[episodes]
        runs = np.stack([before, counted, dataset.lengths[episodes] - before - counted], axis=1)
        return actions[np.repeat(np.tile([False, True, False], len(episodes)), runs.ravel())]

    batches = itertools.starmap(chosen, action_passes(dataset))
    low, high, is_sparse = usual_range(batches, counts.sum(), len(present))
    if (low == high).all():
        raise UserError(
            f"The action of {dataset.name} never changes, so nothing can be scored against it. Choose other fields "
            f"with --config.{dataset.config_key}.action, or `none`."
        )
    for which, fate in [
        (low == high, "never change"),
        (is_sparse & (low < high), "are nearly always at rest, and are scaled by their extremes"),
    ]:
        if dims := np.flatnonzero(which & present).tolist():
            log.warning(f"{dataset.name}: action dimensions {dims} {fate}.")
    return ActionRange(low.tolist(), high.tolist())


def _require_finite(source: ClipSource, episodes: range, actions: Float[np.ndarray, "steps dim"]) -> None:
    if np.isfinite(actions).all():
        return
    owners, steps = locate(source.dataset, episodes, np.flatnonzero(~np.isfinite(actions).all(1)))
    for row in np.flatnonzero((source.windows.first[owners] <= steps) & (steps < source.windows.stop[owners]))[:1]:
        raise UserError(
            f"The action at step {steps[row]} of episode {owners[row]} in {source.dataset.path} is NaN or infinite. "
            f"Repair the episode, or choose other fields with --config.{source.dataset.config_key}.action. {SKIP_HINT}"
        )
