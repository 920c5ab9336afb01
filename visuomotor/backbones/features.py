"""Pooled DINOv2 features of clips, clean and augmented: read from columns, or computed on the fly."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Protocol

import numpy as np
from jaxtyping import Float16, Int

from visuomotor import hosts
from visuomotor.backbones.dinov2_import import load_dinov2
from visuomotor.backbones.extractor import FeatureExtractor
from visuomotor.config import FeatureConfig
from visuomotor.data import budget, images
from visuomotor.data.clips import ClipSource, Picks, read_clips, reads_from_bucket
from visuomotor.data.columns import Column, Compute, Parts
from visuomotor.data.dataset import Dataset
from visuomotor.data.frames import CACHE, read_rgb
from visuomotor.data.splits import Split
from visuomotor.storage import is_remote, list_folder, overlapped

Features = Float16[np.ndarray, "clips frames cells channels"]
Rows = slice | Int[np.ndarray, " rows"]
_FRAMES_PER_CALL = 128
_TIMED_FRAMES = 64


class ClipFeatures(Protocol):
    @property
    def is_remote(self) -> bool: ...

    def clean(self, picks: Picks) -> Features: ...

    def augmented(self, picks: Picks, rng: np.random.Generator, rows: Rows = slice(None)) -> Features:
        """Some rows of a batch. Every row is drawn for, so that none depends on which host reads it."""


def load_extractor(backbone: Path, config: FeatureConfig, dtype: str) -> FeatureExtractor:
    return FeatureExtractor(*load_dinov2(backbone), config.image_size, config.grid, dtype)


def build_features(
    sources: Sequence[ClipSource],
    splits: Sequence[Split],
    extractor: FeatureExtractor,
    backbone: str,
    views: int,
    workers: int,
) -> "CachedFeatures":
    """Builds the missing columns: the clean one and `views` augmented ones. `backbone` is the model's fingerprint."""
    columns = _columns(sources, splits, extractor, backbone, views)
    listing = functools.cache(lambda folder: set(list_folder(folder)[0]))
    every = [(view, column) for own in columns for view, column in enumerate(own)]
    missing = hosts.first(lambda: [column.missing_parts(listing(column.folder)) for _, column in every])
    if any(missing):
        hosts.first(lambda: _estimate([column for _, column in every], missing, extractor))
    for (view, column), parts, dealt in zip(
        every, missing, itertools.accumulate(map(len, missing), initial=0), strict=False
    ):
        dataset = column.parts.source.dataset
        title = f"Features of {dataset.name} ({f'augmented view {view}' if view else 'clean'})"
        column.build(
            functools.partial(view_features, dataset, extractor, view), title, workers, hosts.mine(parts, dealt)
        )
    hosts.barrier()
    return CachedFeatures(columns)


def features_at_hand(
    sources: Sequence[ClipSource], splits: Sequence[Split], extractor: FeatureExtractor, backbone: str
) -> ClipFeatures:
    """For reading a few clips' clean features: the columns if they are complete, and otherwise the backbone."""
    columns = _columns(sources, splits, extractor, backbone, views=0)
    return (
        LiveFeatures(sources, extractor) if any(own[0].missing_parts() for own in columns) else CachedFeatures(columns)
    )


def _columns(
    sources: Sequence[ClipSource], splits: Sequence[Split], extractor: FeatureExtractor, backbone: str, views: int
) -> list[list[Column]]:
    parts = [Parts(source, split.episodes) for source, split in zip(sources, splits, strict=True)]
    return [[feature_column(own, extractor, backbone, view) for view in range(1 + views)] for own in parts]


def feature_column(parts: Parts, extractor: FeatureExtractor, backbone: str, view: int = 0) -> Column:
    dataset = parts.source.dataset
    recipe = {"backbone": backbone, "size": extractor.size, "grid": extractor.grid, "compute": extractor.dtype}
    recipe |= {"resize": images.RESIZE_METHOD, "camera": dataset.camera, "view": view}
    unusual = {"other_camera": dataset.record.other_camera, "bgr_cameras": dataset.bgr_cameras}
    recipe |= {key: value for key, value in unusual.items() if value}
    return Column(parts, recipe, extractor.feature_shape, "float16")


def clean_features(column: Column, extractor: FeatureExtractor) -> Compute:
    """The features of a part's episodes: read from the clean column if it has that part, and otherwise computed."""
    present = set(range(len(column.parts.steps))) - set(column.missing_parts())

    def features(episodes: Int[np.ndarray, " episodes"]) -> Iterator[Float16[np.ndarray, "n cells channels"]]:
        part, dataset = int(column.parts.locate(episodes[:1], np.zeros(1, int))[0, 0]), column.parts.source.dataset
        return column.stream(part) if part in present else view_features(dataset, extractor, 0, episodes)

    return features


def _estimate(columns: Sequence[Column], parts: Sequence[list[int]], extractor: FeatureExtractor) -> None:
    jobs = list(zip(columns, parts, strict=True))
    frames = sum(int(column.parts.steps[missing].sum()) for column, missing in jobs)
    column, missing = max(jobs, key=lambda job: job[0].parts.steps[job[1]].sum())
    folder, size = column.folder.parent, frames * column.row.itemsize
    remedy = "train on a subset with --config.data.max_clips, or keep no features with --config.features.cached=False"
    budget.require_room(folder, size, frames, remedy)
    pixels = _view_frames(column.parts.source.dataset, extractor.size, 0, column.parts.members(missing[0]))
    extractor(first := next(pixels))
    sample = itertools.islice(itertools.chain(pixels, [first]), max(_TIMED_FRAMES, extractor.frames_at_once))
    budget.announce("Features", folder, size, frames, lambda: len(extractor(np.stack(list(sample)))))


def _view_frames(dataset: Dataset, size: int, view: int, episodes: Iterable[int]) -> Iterator[images.Image]:
    """View 0 is clean. Each other view has one augmentation for each episode, so a clip's frames share it."""
    for episode in map(dataset.__getitem__, episodes):
        augmentation = images.Augmentation.draw(np.random.default_rng([view, int(dataset.ids[episode.number])]))
        frames = read_rgb(episode, episode.camera, range(len(episode)), size)
        yield from map(augmentation.apply, frames) if view else frames


def view_features(
    dataset: Dataset, extractor: FeatureExtractor, view: int, episodes: Int[np.ndarray, " episodes"]
) -> Iterator[Float16[np.ndarray, "n cells channels"]]:
    frames = _view_frames(dataset, extractor.size, view, episodes)
    while some := list(itertools.islice(frames, _FRAMES_PER_CALL)):
        yield extractor(np.stack(some))


@dataclasses.dataclass(frozen=True)
class CachedFeatures:
    columns: Sequence[Sequence[Column]]  # By source, then by view.

    @property
    def is_remote(self) -> bool:
        return is_remote(self.columns[0][0].folder)

    def clean(self, picks: Picks) -> Features:
        return self._read(picks, np.zeros_like(picks.source))

    def augmented(self, picks: Picks, rng: np.random.Generator, rows: Rows = slice(None)) -> Features:
        return self._read(picks.take(rows), rng.integers(1, len(self.columns[0]), len(picks.source))[rows])

    def _read(self, picks: Picks, views: Int[np.ndarray, " clips"]) -> Features:
        first = self.columns[0][0]
        features = np.empty((len(views), first.parts.source.frames, *first.shape), np.float16)
        places = np.empty((2, len(views)), int)
        for source in set(picks.source.tolist()):
            chosen = picks.source == source
            places[:, chosen] = self.columns[source][0].parts.locate(picks.episode[chosen], picks.start[chosen])

        def read(clip: np.ndarray, source: int, view: int, part: int, row: int) -> None:
            clip[:] = self.columns[source][view].read(part, row)

        overlapped(read, features, picks.source.tolist(), views.tolist(), *places.tolist(), remote=self.is_remote)
        return features


@dataclasses.dataclass(frozen=True)
class LiveFeatures:
    """Needs no disk and draws a fresh augmentation for every clip, at the price of running the backbone each time."""

    sources: Sequence[ClipSource]
    extractor: FeatureExtractor
    alter: Callable[[images.Image, int, int], images.Image] | None = None  # Of a frame, its episode's id and its step.

    @property
    def is_remote(self) -> bool:
        return reads_from_bucket(self.sources)

    def clean(self, picks: Picks) -> Features:
        """A frame that several clips share is computed once."""
        strides = np.array([source.stride for source in self.sources])[picks.source, None]
        steps = picks.start[:, None] + strides * np.arange(self.sources[0].frames)
        addresses = np.stack(np.broadcast_arrays(picks.source[:, None], picks.episode[:, None], steps), axis=-1)
        distinct, places = np.unique(addresses.reshape(-1, 3), axis=0, return_inverse=True)
        features = [
            self.extractor(self._frames(distinct[begin : begin + 512])) for begin in range(0, len(distinct), 512)
        ]
        return np.concatenate(features)[places.reshape(steps.shape)]

    def augmented(self, picks: Picks, rng: np.random.Generator, rows: Rows = slice(None)) -> Features:
        clips = read_clips(self.sources, picks.take(rows), self.extractor.size)
        draws = np.array([images.Augmentation.draw(rng) for _ in picks.source])[rows]
        for clip, draw in zip(clips, draws.tolist(), strict=True):
            clip[:] = list(map(images.Augmentation(*draw).apply, clip))
        return self.extractor(clips)

    def _frames(self, addresses: Int[np.ndarray, "frames 3"]) -> np.ndarray:
        """At sorted (source, episode, step), an episode at a time."""

        def read(own: Int[np.ndarray, "steps 3"]) -> list[images.Image]:
            episode = self.sources[own[0, 0]].dataset[own[0, 1]]
            steps, identity = own[:, 2].tolist(), int(episode.dataset.ids[episode.number])
            frames = CACHE.read(episode, episode.camera, steps, self.extractor.size, neighbours=False)
            return list(map(self.alter, frames, itertools.repeat(identity), steps)) if self.alter else frames

        episodes = np.split(addresses, np.flatnonzero(np.diff(addresses[:, :2], axis=0).any(1)) + 1)
        return np.stack(list(itertools.chain(*overlapped(read, episodes, remote=self.is_remote))))
