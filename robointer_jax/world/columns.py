"""What a world model's training reads, as columns: latents, the text's states and the controls' points."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jaxtyping import Float16, Int

from robointer_jax.control import POINTS, Controls, controls_of
from robointer_jax.sources import Notes
from visuomotor.backbones.codec import Codec, Latents
from visuomotor.data import images
from visuomotor.data.clips import ClipSource, Picks, read_clips
from visuomotor.data.columns import Column, Parts
from visuomotor.data.filling import filled
from visuomotor.files import digest
from visuomotor.storage import is_remote, overlapped

Episodes = Int[np.ndarray, " episodes"]
MOST_POINTS = 4 * POINTS  # Of a frame's objects together. Any more are thinned evenly.
_PIXELS_AT_ONCE, _ONCE = 2**22, 2**40


class LatentColumn:
    """The latents of a source's clips that start at a multiple of `every`.

    A VAE of single frames has a row for each frame. One that compresses time has a row for each clip.
    """

    def __init__(self, source: ClipSource, episodes: Episodes, every: int, codec: Codec, size: int) -> None:
        shape, dataset, self._source = codec.shape, source.dataset, source
        self._is_whole = not shape.groups and source.frames > 1
        encoded = source if self._is_whole else dataclasses.replace(source, frames=1)
        every = every if self._is_whole or source.frames == 1 else math.gcd(every, source.stride)
        # In rows, by which a clip's lie side by side.
        layout = dataclasses.replace(source, stride=1 if source is encoded else max(source.stride // every, 1))
        recipe = {"vae": codec.fingerprint, "compute": codec.dtype, "size": size, "resize": images.RESIZE_METHOD}
        recipe |= {"camera": dataset.camera, "other": dataset.record.other_camera, "bgr": dataset.bgr_cameras}
        recipe |= {"window_stride": source.stride} if self._is_whole else {}
        row = (encoded.frames - 1) // shape.pace + 1, size // shape.side, size // shape.side, shape.channels

        def compute(picks: Picks) -> np.ndarray:
            latents = np.zeros((len(picks.start), *row), np.float16)
            if (fits := picks.start + encoded.span < dataset.lengths[picks.episode]).any():
                latents[fits] = codec.encode(read_clips([encoded], picks.take(fits), size))
            return latents

        at_once = jax.local_device_count() * int(np.clip(_PIXELS_AT_ONCE // (encoded.frames * size**2), 1, 32))
        self.column = filled(
            Column(Parts(layout, episodes, every), recipe, row, "float16"), "Latents", compute, at_once
        )

    def __call__(self, picks: Picks) -> Latents:
        column, source = self.column, self._source
        if self._is_whole:
            return column.at(picks.episode, picks.start)
        last = (source.dataset.lengths[picks.episode] - 1) // column.parts.every * column.parts.every
        if source.frames > 1 and (picks.start + source.span <= last).all():
            return np.stack(_clips(column, picks))[:, :, 0]
        steps = np.minimum(picks.start[:, None] + source.stride * np.arange(source.frames), last[:, None])
        return column.at(picks.episode.repeat(source.frames), steps.ravel()).reshape(*steps.shape, *column.shape[1:])


def _clips(column: Column, picks: Picks) -> Sequence[np.ndarray]:
    """One read for each."""
    places = column.parts.locate(picks.episode, picks.start).tolist()
    return overlapped(column.read, *places, remote=is_remote(column.folder))


class ControlColumn:
    """Each step's gripper and objects' points, since finding those on the masks takes far longer than a clip's read."""

    def __init__(self, source: ClipSource, episodes: Episodes, notes: Notes, frames: int) -> None:
        """A clip's controls are those of every step from its first to `frames` frames later."""

        @functools.lru_cache(2)
        def rows(episode: int) -> np.ndarray:
            found = np.full((source.dataset.lengths[episode], 1 + MOST_POINTS, 2), np.nan, np.float32)
            if annotation := notes.annotation(episode):
                points, path = (part[: len(found)] for part in thinned(controls_of(annotation)))
                found[: len(path), : 1 + points.shape[1]] = np.hstack([path[:, None], points])
            return found

        def compute(picks: Picks) -> np.ndarray:
            return np.stack(
                [rows(episode)[step] for _, episode, step in zip(*map(np.ndarray.tolist, picks), strict=True)]
            )

        parts = Parts(ClipSource(source.dataset, 1, frames * source.stride + 1), episodes)
        column = Column(parts, {"controls": digest(notes.annotated.recipe)}, (1 + MOST_POINTS, 2), "float32")
        self.column = filled(column, "Controls", compute, at_once=1024)

    def __call__(self, picks: Picks) -> list[Controls]:
        return [Controls(rows[:, 1:], rows[:, 0]) for rows in _clips(self.column, picks)]


def thinned(controls: Controls) -> Controls:
    count = controls.points.shape[1]
    kept = np.arange(min(count, MOST_POINTS)) * count // max(min(count, MOST_POINTS), 1)
    return controls._replace(points=controls.points[:, kept])


def text_column(
    source: ClipSource,
    episodes: Episodes,
    instruction: Callable[[int], str],
    states: Callable[[Sequence[str]], Float16[np.ndarray, "texts tokens width"]],
    recipe: dict[str, str],
    shape: tuple[int, int],
) -> Column:
    """A row for each episode, so that a large text encoder leaves the devices before training begins."""
    parts = Parts(ClipSource(source.dataset, 1, 1), episodes, _ONCE)
    recipe = recipe | {"instructions": digest(list(map(instruction, episodes.tolist())))}
    column = Column(parts, recipe, shape, "float16")
    return filled(column, "Instructions", lambda picks: states(list(map(instruction, picks.episode.tolist()))))
