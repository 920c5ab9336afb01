"""Which episodes train and which are held out."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int, UInt64

from visuomotor.data.clips import ClipSource
from visuomotor.errors import UserError

log = logging.getLogger(__name__)

FEWEST_TRAINING = 2  # Transport needs a donor and a recipient.
FEWEST_HELD_OUT = 3  # Readers are fitted on two thirds and scored on the rest.


class Split(NamedTuple):
    train: Int[np.ndarray, " train"]
    held_out: Int[np.ndarray, " held_out"]


def split_episodes(
    sources: Sequence[ClipSource], fraction: float, fold: int, trained_before: Sequence[int] | np.ndarray = ()
) -> list[Split]:
    """Holds out each dataset's own validation splits and about `fraction` of its other episodes.

    An episode's content hash places it on a circle, and fold k holds out the k-th arc of length `fraction`. So folds
    do not overlap until they wrap round, and adding data moves no episode. Where that leaves a side with too few
    episodes, the arc's end moves. Of identical episodes only the first is used, and those whose ids are in
    `trained_before` are never held out.
    """
    splits, used = [], np.zeros(0, np.uint64)
    for source in sources:
        dataset = source.dataset
        firsts = np.sort(np.unique(dataset.ids, return_index=True)[1])
        distinct = firsts[~np.isin(dataset.ids[firsts], used)]
        usable = distinct[source.clip_counts[distinct] > 0]
        if repeats := len(dataset) - len(distinct):
            log.warning(f"{dataset.name}: {repeats} episodes repeat earlier ones and are left out.")
        if short := len(distinct) - len(usable):
            log.warning(f"{dataset.name}: {short} episodes are shorter than a clip and are left out.")
        splits.append(_split(source, usable, fraction, fold, np.array(trained_before, np.uint64)))
        used = np.concatenate([used, dataset.ids])
    return splits


def _split(
    source: ClipSource,
    usable: Int[np.ndarray, " n"],
    fraction: float,
    fold: int,
    trained_before: UInt64[np.ndarray, " ids"],
) -> Split:
    dataset = source.dataset
    seen, reserved = np.isin(dataset.ids[usable], trained_before), dataset.reserved[usable]
    train, held_out, free = usable[seen & ~reserved], usable[reserved & ~seen], usable[~seen & ~reserved]
    places = (dataset.ids[free] / 2.0**64 - fold * fraction) % 1
    fewest, most = max(FEWEST_HELD_OUT - len(held_out), 0), len(free) - max(FEWEST_TRAINING - len(train), 0)
    if fewest > most:
        already = f" The run in init_from trained on {seen.sum()} of them." if seen.any() else ""
        already += f" Its own validation and test splits reserve {reserved.sum()}." if reserved.any() else ""
        raise UserError(
            f"{dataset.name} has too few episodes to split: {len(usable)} are distinct and long enough for a clip, and "
            f"{FEWEST_TRAINING} are needed for training and {FEWEST_HELD_OUT} more to hold out.{already} Add episodes."
        )
    count = np.clip((places < fraction).sum(), fewest, most)
    ranked = free[np.argsort(places)]
    return Split(np.union1d(train, ranked[count:]), np.union1d(held_out, ranked[:count]))
