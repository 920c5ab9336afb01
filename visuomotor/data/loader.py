"""Grain pipelines. An element is a whole batch, made from its number alone, so resuming needs no loader state."""

import os
from collections.abc import Callable, Sequence
from typing import TypeVar

import grain
import numpy as np

from visuomotor.data.clips import ClipSource, read_clips
from visuomotor.data.dataset import Dataset
from visuomotor.data.sampling import ClipPool, ClipSampler
from visuomotor.errors import UserError

T = TypeVar("T")
_MOST_DEFAULT_WORKERS = 16


def worker_count(workers: int) -> int:
    """`workers`, or for 0 one for each core that this process may use."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return workers or min(cores, _MOST_DEFAULT_WORKERS)


def prefetched(make: Callable[[int], T], numbers: range, workers: int = 0) -> grain.IterDataset[T]:
    """`make(n)` for each number in order, computed ahead on threads. Reading and decoding release the GIL."""
    threads = worker_count(workers)
    options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=threads + 2)
    return grain.MapDataset.range(numbers.start, numbers.stop).map(make).to_iter_dataset(options)


def clip_batches(
    dataset: Dataset,
    batch_size: int,
    *,
    size: int = 224,
    frames: int = 5,
    stride: int = 3,
    seed: int = 0,
    start: int = 0,
    episodes: Sequence[int] | None = None,
    workers: int = 0,
) -> grain.IterDataset[dict[str, np.ndarray]]:
    """Endless shuffled batches of clips, from batch number `start` on.

    A batch has `frames` (uint8 [batch, frames, size, size, 3]), `actions` (float32 [batch, stride * (frames - 1), dim],
    as stored), and each clip's `episode` and `start`. `episodes` defaults to those outside validation and test splits.
    """
    source = ClipSource(dataset, stride, frames)
    chosen = np.flatnonzero(~dataset.reserved) if episodes is None else np.array([dataset[n].number for n in episodes])
    pool = ClipPool(0, source, chosen.astype(int))
    if not len(pool) or min(batch_size, size) < 1 or min(seed, start) < 0:
        raise UserError(
            f"Batches need a positive batch_size and size, a seed and start of 0 or more, and a chosen episode with at "
            f"least {source.span + 1} steps."
        )
    sampler = ClipSampler([pool], batch_size, seed)

    def batch(n: int) -> dict[str, np.ndarray]:
        picks = sampler(n)
        clips = read_clips([source], picks, size, exact=False)
        return {"frames": clips, "actions": source.actions(picks), "episode": picks.episode, "start": picks.start}

    return prefetched(batch, range(start, 2**40), workers)
