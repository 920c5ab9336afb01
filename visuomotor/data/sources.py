"""Opens the datasets that a run names, under its data settings."""

import dataclasses
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from visuomotor.config import DataConfig
from visuomotor.data.clips import ClipSource
from visuomotor.data.dataset import Dataset
from visuomotor.data.formats import open_dataset
from visuomotor.errors import UserError
from visuomotor.files import PathLike

Paths = PathLike | Sequence[PathLike]


def open_sources(paths: Paths, config: DataConfig, frames: int) -> list[ClipSource]:
    datasets = _open_named(paths)
    if unknown := [name for name in config.sources if name not in datasets]:
        given = ", ".join(datasets)
        raise UserError(f"data.sources has settings for '{unknown[0]}', but the datasets given are: {given}.")
    return [_source(dataset, config, frames, several=len(datasets) > 1) for dataset in datasets.values()]


def reopen_sources(paths: Paths, recorded: Mapping[str, Any], frames: int) -> list[ClipSource]:
    """The sources whose `identity` was recorded, wherever they lie now."""
    datasets = list(_open_named(paths).values())
    expected, found = [source["content"] for source in recorded.values()], list(map(_content, datasets))
    if found != expected:
        raise UserError(f"This is not the data that the run was split on: it had {expected}, and this is {found}.")
    return [
        ClipSource(dataset.choose(source["camera"], ",".join(source["action"])), source["stride"], frames)
        for dataset, source in zip(datasets, recorded.values(), strict=True)
    ]


def _open_named(paths: Paths) -> dict[str, Dataset]:
    """Datasets under distinct names that can stand in a dotted key."""
    datasets: dict[str, Dataset] = {}
    for dataset in map(open_dataset, [paths] if isinstance(paths, str | os.PathLike) else paths):
        if twins := [other for other in datasets.values() if other.fingerprint == dataset.fingerprint]:
            raise UserError(f"{twins[0].path} and {dataset.path} hold the same episodes. Give only one of them.")
        name = re.sub(r"[^\w-]", "_", dataset.name)
        while name in datasets:
            name += f"_{len(datasets) + 1}"
        datasets[name] = dataclasses.replace(dataset, name=name)
    if not datasets:
        raise UserError("No dataset was given. Give at least one path.")
    return datasets


def _content(dataset: Dataset) -> str:
    return f"{len(dataset)} episodes, {dataset.fingerprint}"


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
            "content": _content(source.dataset),
            "camera": source.dataset.camera,
            "action": source.dataset.action_fields,
            "stride": source.stride,
        }
        for number, source in enumerate(sources)
    }
