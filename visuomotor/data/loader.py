"""Grain pipelines. An element is a whole batch, made from its number alone, so resuming needs no loader state."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import grain
import numpy as np

from visuomotor.data.clips import ClipSource, read_clips, reads_from_bucket
from visuomotor.data.dataset import Dataset
from visuomotor.data.frames import CACHE_BYTES, FrameCache
from visuomotor.data.sampling import ClipPool, ClipSampler
from visuomotor.errors import UserError
from visuomotor.storage import REQUESTS_IN_FLIGHT
from visuomotor.workers import worker_count

T = TypeVar("T")


def prefetched(make: Callable[[int], T], numbers: range, workers: int = 0) -> grain.IterDataset[T]:
    """`make(n)` for each number in order, computed ahead on threads. Reading and decoding release the GIL."""
    threads = worker_count(workers)
    options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=threads + 2)
    return grain.MapDataset.range(numbers.start, numbers.stop).map(make).to_iter_dataset(options)


def batches_at_once(workers: int, batch_size: int, remote: bool) -> int:
    """From a bucket, enough batches are under way to keep its requests in flight."""
    return max(worker_count(workers), 2 * REQUESTS_IN_FLIGHT // batch_size * remote)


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
    standard: bool = False,
    workers: int = 0,
    cache_bytes: int = CACHE_BYTES,
) -> grain.IterDataset[dict[str, np.ndarray]]:
    """Endless shuffled batches of clips, from batch number `start` on.

    A batch has `frames` (uint8 [batch, frames, size, size, 3]), `actions` (float32 [batch, stride * (frames - 1), dim])
    and each clip's `episode` and `start`. Actions are as stored, or with `standard` in the standard convention, beside
    an `action_mask`. `episodes` defaults to those outside validation and test splits. `cache_bytes` bounds the decoded
    frames that are kept.
    """
    source = ClipSource(dataset, stride, frames)
    if fault := source.why_empty():
        raise UserError(fault)
    chosen = np.flatnonzero(~dataset.reserved) if episodes is None else np.array([dataset[n].number for n in episodes])
    pool = ClipPool(0, source, chosen.astype(int))
    if not len(pool) or min(batch_size, size) < 1 or min(seed, start, cache_bytes) < 0:
        raise UserError(
            f"Batches need a positive batch_size and size, a seed, start and cache_bytes of 0 or more, and a chosen "
            f"episode with at least {source.span + 1} steps."
        )
    sampler, cache = ClipSampler([pool], [1], batch_size, seed), FrameCache(cache_bytes)

    def batch(n: int) -> dict[str, np.ndarray]:
        picks = sampler(n)
        clips = read_clips([source], picks, size, exact=False, cache=cache, recurring=True)
        actions = source.actions(picks, standard)
        mask = {"action_mask": np.broadcast_to(dataset.dimension_mask, actions.shape)} if standard else {}
        return {"frames": clips, "actions": actions, "episode": picks.episode, "start": picks.start} | mask

    return prefetched(batch, range(start, 2**40), batches_at_once(workers, batch_size, reads_from_bucket([source])))
