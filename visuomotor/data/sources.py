"""Opens the datasets that a run names, under its data settings."""

import os
from collections.abc import Sequence
from typing import Any

from visuomotor.config import DataConfig
from visuomotor.data.clips import ClipSource
from visuomotor.data.dataset import Dataset
from visuomotor.data.formats import open_dataset
from visuomotor.errors import UserError
from visuomotor.files import PathLike

Paths = PathLike | Sequence[PathLike]


def open_sources(paths: Paths, config: DataConfig, frames: int) -> list[ClipSource]:
    datasets = [open_dataset(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    names = [dataset.name for dataset in datasets]
    if not datasets:
        raise UserError("No dataset was given. Give at least one path.")
    if unknown := [name for name in config.sources if name not in names]:
        raise UserError(
            f"data.sources has settings for '{unknown[0]}', but the datasets given are: {', '.join(names)}."
        )
    for number, dataset in enumerate(datasets):
        if twins := [other for other in datasets[:number] if other.fingerprint == dataset.fingerprint]:
            raise UserError(f"{twins[0].path} and {dataset.path} hold the same episodes. Give only one of them.")
    return [_source(dataset, config, frames, several=len(datasets) > 1) for dataset in datasets]


def _source(dataset: Dataset, config: DataConfig, frames: int, several: bool) -> ClipSource:
    settings, stride = config.for_source(dataset.name), config.stride
    key = f"data.sources.{dataset.name}" if several else "data"
    dataset = dataset.choose(settings.camera, settings.action, key)
    _ = dataset.camera, dataset.action_fields  # Raises now if either is ambiguous.
    if config.stride_seconds:
        if not settings.rate_hz:
            raise UserError(f"data.stride_seconds needs the step rate of {dataset.name}. Set --config.{key}.rate_hz.")
        stride = max(1, round(config.stride_seconds * settings.rate_hz))
    return ClipSource(dataset, stride, frames)


def identity(sources: Sequence[ClipSource]) -> dict[str, Any]:
    """What a run depends on in its sources, wherever they lie."""
    return {
        f"source_{number}": {
            "content": f"{len(source.dataset)} episodes, {source.dataset.fingerprint}",
            "camera": source.dataset.camera,
            "action": source.dataset.action_fields,
            "stride": source.stride,
        }
        for number, source in enumerate(sources)
    }
