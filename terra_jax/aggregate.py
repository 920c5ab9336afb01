"""Averages over sources, each of which counts equally, with bootstrap intervals."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from terra_jax.metrics import DIMENSION_PREFIX, NUISANCE_DROP, SEVERITIES, Rows, distracted, nuisance_drop

RESAMPLES = 2000

Interval = list[float]
Counts = Float[np.ndarray, "resamples sources"]


def macro_average(tables: Sequence[Rows]) -> Rows:
    """A source in which a metric is undefined is left out of that metric."""
    once = np.ones((1, len(tables)))
    means = {row: {m: _means(tables, row, m, once)[0] for m in metrics} for row, metrics in _layout(tables).items()}
    return {row: {m: None if np.isnan(v) else float(v) for m, v in values.items()} for row, values in means.items()}


def intervals(tables: Sequence[Rows]) -> dict[str, dict[str, Interval | None]]:
    """95%, from resampling the sources. One source has none."""
    counts = _resampled(tables)
    return {
        row: {metric: _interval(_means(tables, row, metric, counts)) for metric in metrics}
        for row, metrics in (_layout(tables) if len(tables) > 1 else {}).items()
    }


def gain_interval(tables: Sequence[Rows], row: str, control: str, metric: str) -> Interval | None:
    """Of how much lower `row` is than `control`, on the same sources."""
    counts = _resampled(tables)
    return _interval(_means(tables, control, metric, counts) - _means(tables, row, metric, counts))


def _layout(tables: Sequence[Rows]) -> dict[str, list[str]]:
    def is_common(metric: str) -> bool:  # Robots differ in what an action's dimensions mean.
        return len(tables) == 1 or not metric.startswith(DIMENSION_PREFIX)

    return {name: list(filter(is_common, row)) for name, row in max(tables, key=len).items()}


def _resampled(tables: Sequence[Rows]) -> Counts:
    return np.random.default_rng(0).multinomial(len(tables), np.full(len(tables), 1 / len(tables)), RESAMPLES)


def _means(tables: Sequence[Rows], row: str, metric: str, counts: Counts) -> Float[np.ndarray, " resamples"]:
    if metric == NUISANCE_DROP:  # Of the averages: one source's own is erratic where its reader barely works.
        clean, pasted = (_means(tables, row, distracted("net", level), counts) for level in SEVERITIES[::3])
        return nuisance_drop(clean, pasted)
    values = np.array([table.get(row, {}).get(metric) for table in tables], float)
    present = counts @ ~np.isnan(values)
    return counts @ np.nan_to_num(values) / np.where(present, present, np.nan)


def _interval(draws: Float[np.ndarray, " resamples"]) -> Interval | None:
    draws = draws[~np.isnan(draws)]
    return np.quantile(draws, [0.025, 0.975]).tolist() if len(draws) else None
