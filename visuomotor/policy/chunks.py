"""The chunk of normalised actions that begins at each step, masked where it runs past its episode."""

import threading
from collections.abc import Sequence

import cachetools
import numpy as np
from jaxtyping import Bool, Float32

from visuomotor.data.clips import ClipSource, Picks
from visuomotor.data.normalization import ActionRange
from visuomotor.data.sampling import ClipPool
from visuomotor.policy.robot import widened

_CACHE_BYTES = 2**28


def action_width(sources: Sequence[ClipSource]) -> int:
    """The widest robot's. Video alone still gives the networks one dimension, always masked."""
    return max(1, *(len(source.dataset.dimension_mask) for source in sources))


class Chunks:
    """Safe to call from any thread."""

    def __init__(self, sources: Sequence[ClipSource], scales: Sequence[ActionRange], horizon: int) -> None:
        self.sources, self.scales, self.horizon, self.width = sources, scales, horizon, action_width(sources)
        cache: cachetools.LRUCache = cachetools.LRUCache(_CACHE_BYTES, lambda actions: actions.nbytes)
        self._episode = cachetools.cached(cache, lock=threading.Lock())(self._read)

    def __call__(
        self, picks: Picks
    ) -> tuple[Float32[np.ndarray, "picks horizon width"], Bool[np.ndarray, "picks horizon width"]]:
        """Masked actions are 0."""
        rows = zip(*(column.tolist() for column in picks), strict=True)
        chunks = np.array([self._episode(source, number)[step : step + self.horizon] for source, number, step in rows])
        return np.nan_to_num(chunks), ~np.isnan(chunks)

    def mean(self, source: int, episodes: np.ndarray) -> Float32[np.ndarray, " width"]:
        """The mean action in a sample of some episodes."""
        actions, mask = self(ClipPool(source, self.sources[source], episodes).spread(4096))
        return actions.sum((0, 1)) / np.maximum(mask.sum((0, 1)), 1)

    def _read(self, source: int, number: int) -> Float32[np.ndarray, "steps+horizon width"]:
        """With NaN for what is masked."""
        episode = self.sources[source].dataset[number]
        mask = episode.action_mask & (np.arange(len(episode)) < self.sources[source].windows.stop[number])[:, None]
        actions = widened(self.scales[source].normalize(episode.standard_actions), self.width)
        masked = np.where(widened(mask, self.width), actions, np.nan).astype(np.float32)
        return np.pad(masked, [(0, self.horizon), (0, 0)], constant_values=np.nan)
