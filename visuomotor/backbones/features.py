"""Pooled DINOv2 features of clips, clean and augmented: read from columns, or computed on the fly."""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import numpy as np
from jaxtyping import Float16, Int

from visuomotor.backbones.dinov2_import import load_dinov2
from visuomotor.backbones.extractor import FeatureExtractor
from visuomotor.config import FeatureConfig
from visuomotor.data import images
from visuomotor.data.clips import ClipSource, Picks, read_clips
from visuomotor.data.columns import Column
from visuomotor.data.dataset import Dataset

Features = Float16[np.ndarray, "clips frames cells channels"]


class ClipFeatures(Protocol):
    def clean(self, picks: Picks) -> Features: ...

    def augmented(self, picks: Picks, rng: np.random.Generator) -> Features: ...


def load_extractor(backbone: Path, config: FeatureConfig, dtype: str) -> FeatureExtractor:
    return FeatureExtractor(*load_dinov2(backbone), config.image_size, config.grid, dtype)


def open_features(
    sources: Sequence[ClipSource], extractor: FeatureExtractor, backbone: str, cached: bool, views: int, workers: int
) -> ClipFeatures:
    """Builds the missing columns: the clean one and `views` augmented ones. `backbone` is the model's fingerprint."""
    if not cached:
        return LiveFeatures(sources, extractor)
    columns = [[_column(source, extractor, backbone, view) for view in range(1 + views)] for source in sources]
    for source, own in zip(sources, columns, strict=True):
        for view, column in enumerate(own):
            title = f"Features of {source.dataset.name} ({f'augmented view {view}' if view else 'clean'})"
            column.build(functools.partial(_view_features, source.dataset, extractor, view), title, workers)
    return CachedFeatures(columns)


def features_at_hand(sources: Sequence[ClipSource], extractor: FeatureExtractor, backbone: str) -> ClipFeatures:
    """For reading a few clips' clean features: the columns if they are complete, and otherwise the backbone."""
    columns = [_column(source, extractor, backbone, view=0) for source in sources]
    if any(column.missing_parts() for column in columns):
        return LiveFeatures(sources, extractor)
    return CachedFeatures([[column] for column in columns])


def _column(source: ClipSource, extractor: FeatureExtractor, backbone: str, view: int) -> Column:
    recipe = {"backbone": backbone, "size": extractor.size, "grid": extractor.grid, "compute": extractor.dtype}
    recipe |= {"resize": images.RESIZE_METHOD, "camera": source.dataset.camera, "view": view}
    return Column(source, recipe, extractor.feature_shape, "float16")


def _view_features(
    dataset: Dataset,
    extractor: FeatureExtractor,
    view: int,
    episodes: Int[np.ndarray, " n"],
    steps: Int[np.ndarray, " n"],
) -> Float16[np.ndarray, "n cells channels"]:
    """View 0 is clean. Each other view has one augmentation for each episode, so a clip's frames share it."""
    frames = np.empty((len(steps), extractor.size, extractor.size, 3), np.uint8)
    for episode in np.unique(episodes):
        rows = np.flatnonzero(episodes == episode)
        augmentation = images.Augmentation.draw(np.random.default_rng([view, int(dataset.ids[episode])]))
        for row, frame in zip(rows, dataset[episode].read_frames(dataset.camera, steps[rows]), strict=True):
            frame = images.resize(frame, extractor.size)
            frames[row] = augmentation.apply(frame) if view else frame
    return extractor(frames)


@dataclasses.dataclass(frozen=True)
class CachedFeatures:
    columns: Sequence[Sequence[Column]]  # By source, then by view.

    def clean(self, picks: Picks) -> Features:
        return self._read(picks, np.zeros_like(picks.source))

    def augmented(self, picks: Picks, rng: np.random.Generator) -> Features:
        return self._read(picks, rng.integers(1, len(self.columns[0]), len(picks.source)))

    def _read(self, picks: Picks, views: Int[np.ndarray, " clips"]) -> Features:
        first = self.columns[0][0]
        features = np.empty((len(views), first.source.frames, *first.shape), np.float16)
        for source, view in set(zip(picks.source.tolist(), views.tolist(), strict=True)):
            chosen = (picks.source == source) & (views == view)
            features[chosen] = self.columns[source][view].read(picks.take(chosen))
        return features


@dataclasses.dataclass(frozen=True)
class LiveFeatures:
    """Needs no disk and draws a fresh augmentation for every clip, at the price of running the backbone each time."""

    sources: Sequence[ClipSource]
    extractor: FeatureExtractor

    def clean(self, picks: Picks) -> Features:
        """A frame that several clips share is computed once."""
        strides = np.array([source.stride for source in self.sources])[picks.source, None]
        steps = picks.start[:, None] + strides * np.arange(self.sources[0].frames)
        addresses = np.stack(np.broadcast_arrays(picks.source[:, None], picks.episode[:, None], steps), axis=-1)
        distinct, places = np.unique(addresses.reshape(-1, 3), axis=0, return_inverse=True)
        stills = [dataclasses.replace(source, frames=1) for source in self.sources]
        chunks = (Picks(*distinct[begin : begin + 512].T) for begin in range(0, len(distinct), 512))
        features = [self.extractor(read_clips(stills, chunk, self.extractor.size)[:, 0]) for chunk in chunks]
        return np.concatenate(features)[places.reshape(steps.shape)]

    def augmented(self, picks: Picks, rng: np.random.Generator) -> Features:
        clips = read_clips(self.sources, picks, self.extractor.size)
        for clip in clips:
            clip[:] = list(map(images.Augmentation.draw(rng).apply, clip))
        return self.extractor(clips)
