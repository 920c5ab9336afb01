"""Which episodes train and which are held out."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int, UInt64

from visuomotor.data.clips import ClipSource
from visuomotor.data.sampling import scramble
from visuomotor.errors import UserError

log = logging.getLogger(__name__)

FEWEST_TRAINING = 2  # Transport needs a donor and a recipient.
FEWEST_HELD_OUT = 3  # Readers are fitted on two thirds and scored on the rest.
_HELD_OUT_IN_A_SUBSET = 100


class Split(NamedTuple):
    train: Int[np.ndarray, " train"]
    held_out: Int[np.ndarray, " held_out"]

    @property
    def episodes(self) -> Int[np.ndarray, " episodes"]:
        return np.sort(np.concatenate(self))


def split_episodes(
    sources: Sequence[ClipSource], fraction: float, fold: int, trained_before: Sequence[int] | np.ndarray = ()
) -> list[Split]:
    """Holds out each dataset's own validation splits and about `fraction` of its other episodes.

    An episode's content hash places it on a circle, and fold k holds out the k-th arc of length `fraction`. So folds
    do not overlap until they wrap round, and adding data moves no episode. Where that leaves a side with too few
    episodes, the arc's end moves; a source too small for that only trains, if another can be scored. Of identical
    episodes one is used, outside the validation splits if it can be. Those in `trained_before` are never held out.
    """
    ids = np.concatenate([source.dataset.ids for source in sources])
    is_first = np.zeros(len(ids), bool)
    order = np.argsort(
        np.concatenate([2 * n + source.dataset.reserved for n, source in enumerate(sources)]), kind="stable"
    )
    is_first[order[np.unique(ids[order], return_index=True)[1]]] = True
    is_seen = np.isin(ids, np.array(trained_before, np.uint64))
    ends = np.cumsum([len(source.dataset) for source in sources])[:-1]

    splits, faults = [], []
    for source, distinct, seen in zip(sources, np.split(is_first, ends), np.split(is_seen, ends), strict=True):
        name, usable = source.dataset.name, np.flatnonzero(distinct & (source.clip_counts > 0))
        if repeats := (~distinct).sum():
            log.warning(f"{name}: {repeats:,} episodes repeat earlier ones and are left out.")
        if short := (distinct & (source.clip_counts == 0) & (source.windows.lengths > 0)).sum():
            log.warning(f"{name}: {short:,} episodes are shorter than a clip and are left out.")
        split, fault = _split(source, usable, seen[usable], fraction, fold)
        if fault and not len(split.train) and len(sources) > 1:
            raise UserError(f"{fault} Leave it out with --config.data.weights.{name}=0.")
        splits.append(split)
        faults += [fault] if fault else []
    if len(faults) == len(sources):
        raise UserError(f"{faults[0]} Add episodes.")
    for fault in faults:
        log.warning(f"{fault} It is trained on, and not scored.")
    return splits


def _split(
    source: ClipSource, usable: Int[np.ndarray, " n"], seen: np.ndarray, fraction: float, fold: int
) -> tuple[Split, str]:
    """The split, and why nothing is held out if that is so."""
    dataset = source.dataset
    reserved = dataset.reserved[usable]
    train, held_out, free = usable[seen & ~reserved], usable[reserved & ~seen], usable[~seen & ~reserved]
    fewest, most = max(FEWEST_HELD_OUT - len(held_out), 0), len(free) - max(FEWEST_TRAINING - len(train), 0)
    if fewest > most:
        already = f" The run in init_from, or the tokenizer, trained on {seen.sum()} of them." if seen.any() else ""
        already += f" Its own validation and test splits reserve {reserved.sum()}." if reserved.any() else ""
        return Split(usable[~reserved], usable[:0]), (
            f"{dataset.name} has too few episodes to split: {len(usable)} are distinct and long enough for a clip, and "
            f"{FEWEST_TRAINING} are needed for training and {FEWEST_HELD_OUT} more to hold out.{already}"
        )
    hashes = dataset.index["place" if "place" in dataset.index else "id"]
    places = (hashes[free] / 2.0**64 - fold * fraction) % 1
    count = np.clip((places < fraction).sum(), fewest, most)
    ranked = free[np.argsort(places)]
    return Split(np.sort(np.r_[train, ranked[count:]]), np.sort(np.r_[held_out, ranked[:count]])), ""


def subset(
    sources: Sequence[ClipSource], splits: Sequence[Split], shares: Float[np.ndarray, " sources"], clips: int, seed: int
) -> list[Split]:
    """About `clips` training clips, in whole episodes, so that columns shrink in step. A larger subset holds a smaller.

    Each source gives clips in proportion to its share, until it has no more. Its held-out episodes are thinned alike.
    """
    sizes = np.array([source.clip_counts[split.train].sum() for source, split in zip(sources, splits, strict=True)])
    if clips >= sizes.sum():
        return list(splits)
    levels = np.sort(np.r_[0, sizes / shares])
    quotas = np.minimum(sizes, shares * np.interp(clips, np.minimum(sizes, levels[:, None] * shares).sum(1), levels))

    def thinned(source: ClipSource, episodes: Int[np.ndarray, " n"], fraction: float, fewest: int) -> np.ndarray:
        salt: UInt64[np.ndarray, " 1"] = scramble(np.array([seed], np.uint64))
        ranked = episodes[np.argsort(scramble(source.dataset.ids[episodes] ^ salt))]
        totals = np.cumsum(source.clip_counts[ranked])
        return np.sort(ranked[: max(np.searchsorted(totals, fraction * totals[-1:].sum() - 0.5) + 1, fewest)])

    return [
        Split(
            thinned(source, train, fraction, FEWEST_TRAINING),
            thinned(source, held_out, fraction, _HELD_OUT_IN_A_SUBSET),
        )
        for source, (train, held_out), fraction in zip(sources, splits, quotas / sizes, strict=True)
    ]
