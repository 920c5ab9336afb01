"""Opens the datasets that a run names, under its data settings."""

import dataclasses
import logging
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from visuomotor.config import DataConfig, SourceChoices, SourceConfig
from visuomotor.data import records
from visuomotor.data.catalog import MIXTURES, NEVER_CORRECTED
from visuomotor.data.clips import ClipSource
from visuomotor.data.dataset import Dataset
from visuomotor.data.discovery import Found, find_datasets, held_out_split
from visuomotor.data.opening import open_found, warned
from visuomotor.errors import NotDownloaded, UserError
from visuomotor.settings import stated
from visuomotor.storage import PathLike

log = logging.getLogger(__name__)

Paths = PathLike | Sequence[PathLike]


class Candidate(NamedTuple):
    found: Found  # Its name is distinct, and can stand in a dotted key.
    built_in: str  # The record that its name suggests.
    in_root: bool  # Whether it was found among others, and not named by the user.

    def look_up(self, table: Mapping[str, Any], default: Any) -> Any:
        return table.get(self.found.name, table.get(self.built_in, default))


def open_sources(
    paths: Paths, config: DataConfig, frames: int, workers: int = 0, recorded: Mapping[str, Any] | None = None
) -> list[ClipSource]:
    """A run that resumes gives its `recorded` identity, and keeps the records that it began with."""
    sources: list[ClipSource] = []
    for candidate, weight, dataset in open_mixture(paths, config, workers, recorded):
        warned(dataset)
        if twins := [other.dataset for other in sources if other.dataset.fingerprint == dataset.fingerprint]:
            raise UserError(f"{twins[0].path} and {dataset.path} hold the same episodes. Give only one of them.")
        source = ClipSource(dataset, stride_of(dataset, config), frames, weight)
        if fault := source.why_empty() if dataset.camera_names else f"{dataset.path} has no camera.":
            _leave_out(candidate, fault)
        else:
            _ = dataset.action, dataset.bgr_cameras  # Raises now if either is ambiguous.
            sources.append(source)
    if not sources:
        raise UserError("None of the datasets has a clip to train on.")
    return sources


def open_mixture(
    paths: Paths, config: DataConfig, workers: int = 0, recorded: Mapping[str, Any] | None = None
) -> Iterator[tuple[Candidate, float, Dataset]]:
    """Each dataset of the mixture, with its weight and under its record. One that was `recorded` keeps that record."""
    bases = {source["content"]: SourceConfig(**source["record"]) for source in (recorded or {}).values()}
    candidates = find_candidates(paths, config)
    for candidate, weight in zip(candidates, _weights(candidates, config), strict=True):
        if not weight:
            continue
        try:
            dataset = open_found(candidate.found, config.skip_damaged, workers)
        except NotDownloaded as error:
            _leave_out(candidate, str(error))
            continue
        own = stated(candidate.look_up(config.sources, SourceConfig()))
        key = f"data.sources.{dataset.name}" if own or len(candidates) > 1 else "data"
        dataset, base = dataclasses.replace(dataset, config_key=key), bases.get(_content(dataset))
        shared = stated(config, SourceChoices)
        shared |= {"pixels": "raw"} if config.pixels and candidate.built_in in NEVER_CORRECTED else {}
        yield candidate, weight, records.describe(dataset, candidate.built_in, shared | own, base)


def _leave_out(candidate: Candidate, fault: str) -> None:
    if not candidate.in_root:
        raise UserError(fault)
    log.warning(f"{fault} It is left out.")


def listed(paths: Paths) -> Sequence[PathLike]:
    return [paths] if isinstance(paths, str | os.PathLike) else paths


def find_candidates(paths: Paths, config: DataConfig) -> list[Candidate]:
    candidates: dict[str, Candidate] = {}
    for found in map(find_datasets, listed(paths)):
        for one in found:
            name = re.sub(r"[^\w-]", "_", one.name)
            while name in candidates:
                name += f"_{len(candidates) + 1}"
            like = config.sources.get(name, SourceConfig()).like
            candidates[name] = Candidate(one._replace(name=name), like or records.identify(one), len(found) > 1)
    if not candidates:
        raise UserError("No dataset was given. Give at least one path.")
    return list(candidates.values())


def _weights(candidates: Sequence[Candidate], config: DataConfig) -> list[float]:
    """A mixture picks from a root folder. A dataset given by its own path is used unless its weight is 0."""
    if config.mixture and config.mixture not in MIXTURES:
        raise UserError(f"data.mixture is '{config.mixture}'. The named mixtures are: {', '.join(MIXTURES)}.")
    named = MIXTURES.get(config.mixture, {})
    known = {name for candidate in candidates for name in (candidate.found.name, candidate.built_in)}
    for key, names in (("data.sources", config.sources), ("data.weights", config.weights)):
        if unknown := [name for name in names if name not in known and name not in named]:
            raise UserError(f"{key} has settings for '{unknown[0]}', but the datasets given are: {_names(candidates)}.")
    if absent := [name for name in named if name not in known and config.weights.get(name) != 0]:
        log.warning(f"{len(absent)} of the {len(named)} sources of {config.mixture} are missing: {', '.join(absent)}.")
    picks = bool(named or any(config.weights.values()))

    def unless_named(one: Candidate) -> float:
        is_held_out = len(candidates) > 1 and held_out_split(one.found.root.name)
        if is_held_out and one.found.name not in config.weights:
            log.warning(f"{one.found.root} is named like a held-out split, so it is not trained on.")
        return float(not (is_held_out or (one.in_root and picks)))

    weights = [one.look_up(config.weights, named.get(one.built_in) or unless_named(one)) for one in candidates]
    if not any(weights):
        raise UserError(f"The mixture has none of these datasets: {_names(candidates)}. Check data.mixture and --data.")
    if unused := [candidate for candidate, weight in zip(candidates, weights, strict=True) if not weight]:
        log.warning(f"Not in the mixture: {_names(unused)}. --config.data.weights.NAME=1 adds one.")
    return weights


def _names(candidates: Sequence[Candidate]) -> str:
    return ", ".join(candidate.found.name for candidate in candidates)


def stride_of(dataset: Dataset, config: DataConfig) -> int:
    if not config.stride_seconds:
        return config.stride
    if not dataset.record.rate_hz:
        key = f"--config.{dataset.config_key}.rate_hz"
        raise UserError(f"data.stride_seconds needs the step rate of {dataset.name}. Set {key}.")
    return max(1, round(config.stride_seconds * dataset.record.rate_hz))


def reopen_sources(
    paths: Paths, recorded: Mapping[str, Any], names: Collection[str], config: DataConfig, frames: int
) -> list[ClipSource]:
    """The sources whose `identity` was recorded, wherever they lie now. In a root folder they go by their `names`."""
    candidates = [one for one in find_candidates(paths, config) if not one.in_root or one.found.name in names]
    datasets = [open_found(candidate.found, config.skip_damaged, workers=0) for candidate in candidates]
    expected, found = [source["content"] for source in recorded.values()], list(map(_content, datasets))
    if found != expected:
        raise UserError(f"This is not the data that the run was split on: it had {expected}, and this is {found}.")
    return [
        ClipSource(
            dataclasses.replace(dataset, record=SourceConfig(**source["record"])),
            source["stride"],
            frames,
            source["weight"],
        )
        for dataset, source in zip(datasets, recorded.values(), strict=True)
    ]


def _content(dataset: Dataset) -> str:
    return f"{len(dataset)} episodes, {dataset.fingerprint}"


def identity(sources: Sequence[ClipSource]) -> dict[str, Any]:
    """What a run depends on in its sources, wherever they lie."""

    def record(dataset: Dataset) -> dict[str, Any]:
        pixels: Any = ("raw" if dataset.bgr_cameras else "preprocessed") if dataset.record.bgr_cameras else ""
        return stated(dataclasses.replace(dataset.record, camera=dataset.camera, action=dataset.action, pixels=pixels))

    return {
        f"source_{number}": {
            "content": _content(source.dataset),
            "record": record(source.dataset),
            "stride": source.stride,
            "weight": source.weight,
        }
        for number, source in enumerate(sources)
    }
