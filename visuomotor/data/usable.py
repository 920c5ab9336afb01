"""Which steps of each episode may be trained on, after a record's filters."""

import itertools
import logging
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float32, Int

from visuomotor.data.dataset import Dataset
from visuomotor.data.frames import require_undamaged

log = logging.getLogger(__name__)

_STEPS_PER_PASS = 2**16


class Windows(NamedTuple):
    """Each episode's first usable step, and the one after its last. They are equal where it is left out."""

    first: Int[np.ndarray, " episodes"]
    stop: Int[np.ndarray, " episodes"]

    @property
    def lengths(self) -> Int[np.ndarray, " episodes"]:
        return self.stop - self.first


def usable_windows(dataset: Dataset) -> Windows:
    record = dataset.record
    first, stop = np.minimum(record.skip_first or 0, dataset.lengths), dataset.lengths.copy()
    dropped = {}
    if dataset.camera_names:
        cameras = [dataset.camera, dataset.camera_named(record.other_camera or dataset.camera)]
        damaged, filmed = (
            np.where(dataset.ids % 2, *map(test, cameras[::-1])) for test in (dataset.damaged_in, dataset.filmed_by)
        )
        if damaged.any() and not dataset.skip_damaged:
            require_undamaged(episode := dataset[int(damaged.argmax())], episode.camera)
        dropped = {"are damaged in the camera": damaged, "lack the camera's video": ~filmed & ~damaged & (stop > 0)}
    if record.keep_if:
        dropped[f"do not have `{record.keep_if}`"] = ~(np.abs(dataset.index[f"episode/{record.keep_if}"]) > 0)
    if dataset.skip_damaged:
        dropped["are damaged: an action is not finite"] = broken = np.zeros(len(dataset), bool)
        for episodes, actions in action_passes(dataset):
            broken[locate(dataset, episodes, np.flatnonzero(~np.isfinite(actions).all(1)))[0]] = True
    if record.idle_below is not None:
        moving = _moving(dataset, record.idle_below)
        first, stop = np.maximum(first, moving.first), np.minimum(stop, moving.stop)
    for reason, which in dropped.items():
        if which.any():
            log.warning(f"{dataset.name}: {which.sum():,} of {len(dataset):,} episodes {reason}, and are left out.")
        stop[which] = 0
    return Windows(first, np.maximum(first, stop))


def action_passes(dataset: Dataset) -> Iterator[tuple[range, Float32[np.ndarray, "steps dim"]]]:
    """All the standard actions, in runs of whole episodes that are small enough for the processor's cache."""
    starts = np.flatnonzero(np.diff(dataset.first_steps[:-1] // _STEPS_PER_PASS, prepend=-1))
    for start, stop in itertools.pairwise([*starts.tolist(), len(dataset)]):
        yield range(start, stop), dataset.standard_actions(start, stop)


def locate(
    dataset: Dataset, episodes: range, rows: Int[np.ndarray, " n"]
) -> tuple[Int[np.ndarray, " n"], Int[np.ndarray, " n"]]:
    """The episode and step of rows in a pass."""
    rows = rows + dataset.first_steps[episodes.start]
    owners = episodes.start + np.searchsorted(dataset.first_steps[episodes.start : episodes.stop], rows, "right") - 1
    return owners, rows - dataset.first_steps[owners]


def _moving(dataset: Dataset, threshold: float) -> Windows:
    """From the first step that moves the arm to the frame after the last."""
    first, stop = np.zeros((2, len(dataset)), int)
    for episodes, actions in action_passes(dataset):
        rows = np.flatnonzero((np.abs(actions[:, :6] if dataset.layout else actions) > threshold).any(1))
        starts = dataset.first_steps[episodes.start : episodes.stop + 1] - dataset.first_steps[episodes.start]
        places = np.searchsorted(rows, starts)
        moved = np.flatnonzero(np.diff(places))
        first[episodes.start + moved] = rows[places[moved]] - starts[moved]
        stop[episodes.start + moved] = rows[places[moved + 1] - 1] - starts[moved] + 2
    return Windows(first, stop)
