"""Clips: evenly spaced frames of one episode, with the actions between the first and the last."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float32, Int, UInt8

from visuomotor.data import images
from visuomotor.data.dataset import Dataset
from visuomotor.errors import UserError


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

    def __post_init__(self) -> None:
        if self.stride < 1 or self.frames < 1:
            raise UserError(f"A clip needs a stride and frames of at least 1, not {self.stride} and {self.frames}.")
        if (longest := int(self.dataset.lengths.max())) <= self.span:
            fits = (longest - 1) // max(self.frames - 1, 1)
            remedy = f"Set --config.data.stride={fits} or less." if fits > 0 else "No stride fits; use longer episodes."
            raise UserError(
                f"The episodes of {self.dataset.name} are too short: a clip of {self.frames} frames at stride "
                f"{self.stride} needs {self.span + 1} steps, and the longest episode has {longest}. {remedy}"
            )

    @property
    def span(self) -> int:
        """Steps from the first frame to the last, which is the length of the action chunk."""
        return self.stride * (self.frames - 1)

    @property
    def clip_counts(self) -> Int[np.ndarray, " episodes"]:
        return np.maximum(self.dataset.lengths - self.span, 0)

    def actions(self, picks: Picks) -> Float32[np.ndarray, "clips span dim"]:
        steps = (self.dataset.first_steps[picks.episode] + picks.start)[:, None] + np.arange(self.span)
        return self.dataset.actions(steps.ravel()).reshape(*steps.shape, self.dataset.action_dim)


def read_clips(
    sources: Sequence[ClipSource], picks: Picks, size: int, exact: bool = True
) -> UInt8[np.ndarray, "clips frames size size 3"]:
    """Exact clips equal `images.resize` of the stored frames, bit for bit. Others are shrunk as they are decoded."""
    clips = np.empty((len(picks.source), sources[0].frames, size, size, 3), np.uint8)
    for clip, number, episode, start in zip(clips, *picks, strict=True):
        source = sources[number]
        steps = range(start, start + source.span + 1, source.stride)
        frames = source.dataset[episode].read_frames(source.dataset.camera, steps, 0 if exact else size)
        for position, frame in enumerate(frames):
            images.resize(frame, size, out=clip[position])
    return clips
