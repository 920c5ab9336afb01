"""Which clips are in batch n: a pure function of the seed, the data and n, at a cost that does not grow with n."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Int, UInt64

from visuomotor.data.clips import ClipSource, Picks

_FEISTEL_ROUNDS = 6


def scramble(values: UInt64[np.ndarray, " n"]) -> UInt64[np.ndarray, " n"]:
    """The SplitMix64 hash."""
    values = values + 0x9E3779B97F4A7C15
    values = (values ^ values >> 30) * 0xBF58476D1CE4E5B9
    values = (values ^ values >> 27) * 0x94D049BB133111EB
    return values ^ values >> 31


def shuffled(positions: Int[np.ndarray, " n"], size: int, *seeds: int) -> Int[np.ndarray, " n"]:
    """Entries of an endless stream whose every epoch is a fresh permutation of range(size).

    A Feistel network, so no permutation is stored. Grain's `index_shuffle` takes one index a call, and milliseconds
    for each when `size` is small.
    """
    epochs, values = (part.astype(np.uint64) for part in np.divmod(positions, size))
    keys = scramble(epochs ^ np.random.SeedSequence(seeds).generate_state(1, np.uint64))
    half = max(2, ((size - 1).bit_length() + 1) // 2)
    mask, pending = (1 << half) - 1, np.ones(len(values), bool)
    while pending.any():  # Values that land past the end go round again.
        left, right, key = values[pending] >> half, values[pending] & mask, keys[pending]
        for _ in range(_FEISTEL_ROUNDS):
            key = scramble(key)
            left, right = right, left ^ scramble(right ^ key) & mask
        values[pending] = left << half | right
        pending = values >= size
    return values.astype(np.int64)


class ClipPool:
    """Every clip of some episodes of one source, numbered."""

    def __init__(self, number: int, source: ClipSource, episodes: Int[np.ndarray, " episodes"]) -> None:
        self.number, self.episodes = number, episodes
        self._first_steps = source.windows.first[episodes]
        self._starts = np.concatenate([[0], np.cumsum(source.clip_counts[episodes])])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def pick(self, clips: Int[np.ndarray, " n"]) -> Picks:
        within = np.searchsorted(self._starts, clips, side="right") - 1
        return Picks(
            np.full(len(clips), self.number),
            self.episodes[within],
            self._first_steps[within] + clips - self._starts[within],
        )

    def spread(self, most: int) -> Picks:
        """All the clips, or about `most` of them evenly spaced, among them some of the first three episodes."""
        count = min(most, len(self))
        return self.pick(np.union1d(np.arange(count) * len(self) // count, self._starts[:-1][:3]))


class ClipSampler:
    """Every block of `sum(counts)` draws has exactly `counts` from each source, in a fresh order.

    Each source yields all its clips once before any repeats. With `one_source`, a draw is a whole batch.
    """

    def __init__(
        self, pools: Sequence[ClipPool], counts: Sequence[int], batch_size: int, seed: int, one_source: bool = False
    ) -> None:
        self.pools, self.batch_size, self.seed, self.one_source = pools, batch_size, seed, one_source
        self._counts = np.array(counts)

    def __call__(self, n: int) -> Picks:
        rows = np.arange(self.batch_size)
        if self.one_source:
            source, turn = self._turns(np.array([n]))
            sources, positions = np.full(self.batch_size, source[0]), turn[0] * self.batch_size + rows
        else:
            sources, positions = self._turns(n * self.batch_size + rows)
        columns = np.empty((3, self.batch_size), np.int64)
        for number in np.unique(sources).tolist():
            pool, chosen = self.pools[number], sources == number
            columns[:, chosen] = pool.pick(shuffled(positions[chosen], len(pool), self.seed, number, self.one_source))
        return Picks(*columns)

    def _turns(self, draws: Int[np.ndarray, " n"]) -> tuple[Int[np.ndarray, " n"], Int[np.ndarray, " n"]]:
        """Each draw's source, and that source's count of draws, which is unique to the draw."""
        if len(self.pools) == 1:
            return np.zeros_like(draws), draws
        ends = np.cumsum(self._counts)
        slots = shuffled(draws, int(ends[-1]), self.seed)
        sources = np.searchsorted(ends, slots, side="right")
        counts = self._counts[sources]
        return sources, draws // ends[-1] * counts + slots - (ends[sources] - counts)


def clip_pools(sources: Sequence[ClipSource], episodes: Sequence[Int[np.ndarray, " episodes"]]) -> list[ClipPool]:
    return [ClipPool(number, source, episodes[number]) for number, source in enumerate(sources)]
