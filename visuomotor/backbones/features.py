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
    model = {"backbone": backbone, "size": extractor.size, "grid": extractor.grid}
    model |= {"resize": images.RESIZE_METHOD, "compute": extractor.dtype}

    def column(source: ClipSource, view: int) -> Column:
        dataset = source.dataset
        result = Column(source, model | {"camera": dataset.camera, "view": view}, extractor.feature_shape, "float16")
        title = f"Features of {dataset.name} ({f'augmented view {view}' if view else 'clean'})"
        result.build(functools.partial(_view_features, dataset, extractor, view), title, workers)
        return result

    return CachedFeatures([[column(source, view) for view in range(1 + views)] for source in sources])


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
        chunks = (picks.take(slice(start, start + 64)) for start in range(0, len(picks.source), 64))
        return np.concatenate([self.extractor(read_clips(self.sources, part, self.extractor.size)) for part in chunks])

    def augmented(self, picks: Picks, rng: np.random.Generator) -> Features:
        clips = read_clips(self.sources, picks, self.extractor.size)
        for clip in clips:
            clip[:] = list(map(images.Augmentation.draw(rng).apply, clip))
        return self.extractor(clips)
