"""Clips: evenly spaced frames of one episode, with the actions between the first and the last."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float32, Int, UInt8

from visuomotor.data import frames as reading
from visuomotor.data.dataset import Dataset
from visuomotor.data.usable import Windows, usable_windows
from visuomotor.errors import UserError
from visuomotor.storage import is_remote, overlapped


class Picks(NamedTuple):
    """Which clips: each one's source, episode and first step."""

    source: Int[np.ndarray, " clips"]
    episode: Int[np.ndarray, " clips"]
    start: Int[np.ndarray, " clips"]

    def take(self, which: slice | np.ndarray) -> "Picks":
        return Picks(*(column[which] for column in self))


@dataclasses.dataclass(frozen=True)
class ClipSource:
    """A dataset cut into clips. A clip never runs past its episode, so nothing is padded."""

    dataset: Dataset
    stride: int = 3
    frames: int = 5
    weight: float = 1.0  # In its mixture.

    def __post_init__(self) -> None:
        if self.stride < 1 or self.frames < 1:
            raise UserError(f"A clip needs a stride and frames of at least 1, not {self.stride} and {self.frames}.")

    @property
    def span(self) -> int:
        """Steps from the first frame to the last, which is the length of the action chunk."""
        return self.stride * (self.frames - 1)

    @property
    def pitch(self) -> int:
        """Steps between neighbouring rows of a column. A pair of frames shares the columns of a five-frame clip."""
        return self.stride // 4 if self.frames == 2 and self.stride % 4 == 0 else self.stride

    @functools.cached_property
    def windows(self) -> Windows:
        return usable_windows(self.dataset)

    @functools.cached_property
    def clip_counts(self) -> Int[np.ndarray, " episodes"]:
        return np.maximum(self.windows.lengths - self.span, 0)

    def why_empty(self) -> str:
        """Why there is no clip, or '' if there is one."""
        name, longest = self.dataset.name, int(self.windows.lengths.max())
        if longest > self.span:
            return ""
        if not longest:
            return f"No episode of {name} is left to train on."
        fits = (longest - 1) // max(self.frames - 1, 1)
        remedy = f"Set --config.data.stride={fits} or less." if fits > 0 else "No stride fits; use longer episodes."
        return (
            f"The episodes of {name} are too short: a clip of {self.frames} frames at stride {self.stride} needs "
            f"{self.span + 1} steps, and the longest episode has {longest}. {remedy}"
        )

    def actions(self, picks: Picks, standard: bool = True) -> Float32[np.ndarray, "clips span dim"]:
        dataset = self.dataset
        if standard and dataset.layout:
            whole = {number: dataset[number].standard_actions for number in set(picks.episode.tolist())}
            return np.stack([whole[number][start : start + self.span] for _, number, start in zip(*picks, strict=True)])
        starts = (dataset.first_steps[picks.episode] + picks.start).tolist()
        return np.stack([dataset.read_columns(dataset.action_selectors, start, start + self.span) for start in starts])


def read_clips(
    sources: Sequence[ClipSource],
    picks: Picks,
    size: int,
    exact: bool = True,
    cache: reading.FrameCache = reading.CACHE,
    recurring: bool = False,
) -> UInt8[np.ndarray, "clips frames size size 3"]:
    """Exact clips equal `images.resize` of the stored frames, bit for bit. Others are shrunk as they are decoded.

    `recurring` says that the same frames will be asked for again, as in training.
    """
    clips = np.empty((len(picks.source), sources[0].frames, size, size, 3), np.uint8)
    datasets = [source.dataset for source in sources]
    # Decoding more than was asked for pays only if it is still in the cache when its turn comes.
    filmed = sum(int(dataset.first_steps[-1]) for dataset in datasets if reading.is_video(dataset, dataset.camera))
    all_fit = filmed * size * size * 3 <= cache.capacity
    # Keeping images pays for its memory only if a fair share of the reads finds them.
    keeps = recurring and sum(int(one.first_steps[-1]) for one in datasets) * size * size * 3 <= 4 * cache.capacity

    def read(clip: np.ndarray, number: int, episode_number: int, start: int) -> None:
        source, episode = sources[number], datasets[number][episode_number]
        steps, camera = range(start, start + source.span + 1, source.stride), episode.camera
        if keeps or reading.is_video(source.dataset, camera):
            np.stack(cache.read(episode, camera, steps, size, all_fit, exact, images_too=True), out=clip)
        else:
            list(reading.read_rgb(episode, camera, steps, size, exact, out=clip))

    overlapped(read, clips, *(column.tolist() for column in picks), remote=reads_from_bucket(sources))
    return clips


def reads_from_bucket(sources: Sequence[ClipSource]) -> bool:
    return any(is_remote(source.dataset.path) or is_remote(source.dataset.shards.folder) for source in sources)
