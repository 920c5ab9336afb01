"""Builds a column from a function of single steps, with the work shared among the hosts."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from visuomotor import hosts
from visuomotor.data import budget
from visuomotor.data.clips import Picks
from visuomotor.data.columns import Column


def filled(
    column: Column,
    title: str,
    compute: Callable[[Picks], np.ndarray],
    at_once: int = 32,
    before: Callable[[], Any] = lambda: None,
) -> Column:
    """`compute` gets the steps in order, as those of source 0. `before` builds what it needs, if it is needed."""
    parts = column.parts

    def values(members: np.ndarray) -> Iterator[np.ndarray]:
        episodes, steps = parts.stored(members)
        picks = Picks(0 * episodes, episodes, steps)
        return (compute(picks.take(slice(first, first + at_once))) for first in range(0, len(steps), at_once))

    if missing := hosts.first(column.missing_parts):
        rows = int(parts.steps[missing].sum())
        budget.require_room(column.folder.parent, rows * column.row.itemsize, rows, "raise --config.every")
        before()
        column.build(values, f"{title} of {parts.source.dataset.name}", 1, hosts.mine(missing))
        hosts.barrier()
    return column
