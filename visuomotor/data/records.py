"""Which record describes a dataset: a built-in one, found by name and schema, under the user's own settings."""

import dataclasses
import difflib
from collections.abc import Mapping
from typing import Any

from visuomotor.config import SourceConfig
from visuomotor.data import convention
from visuomotor.data.catalog import ALIASES, RECORDS, SUFFIXES
from visuomotor.data.dataset import NO_ACTION, Dataset
from visuomotor.data.discovery import Found
from visuomotor.data.frames import short_name
from visuomotor.data.selectors import parse_selectors, split_names
from visuomotor.errors import UserError
from visuomotor.files import read_json

AS_STORED = "none"


def identify(found: Found) -> str:
    """The name of the built-in record that a dataset's folder or dataset_info.json suggests, or ''."""
    if found.format != "rlds":
        return ""
    info = found.path / "dataset_info.json"
    candidates = _candidates(found.name) or (_candidates(str(read_json(info).get("name"))) if info.exists() else ())
    if len(candidates) > 1:
        from visuomotor.data.formats.rlds_schema import read_schema

        cameras = read_schema(found.path / "features.json").cameras
        candidates = tuple(name for name in candidates if f"observation/{RECORDS[name].camera}" in cameras)
    return candidates[0] if candidates else ""


def _candidates(name: str) -> tuple[str, ...]:
    for suffix in SUFFIXES:
        name = name.removesuffix(suffix)
    return ALIASES.get(name, (name,) if name in RECORDS else ())


def describe(dataset: Dataset, suggested: str, own: Mapping[str, Any], base: SourceConfig | None = None) -> Dataset:
    """The dataset under its record. `own` are the keys that the user set, and `base` replaces the built-in record."""
    if base is None:
        dataset, base = _built_in(dataset, own.get("like") or suggested, asked_for=bool(own.get("like")))
    implied: dict[str, Any] = {"rate_hz": base.rate_hz or dataset.record.rate_hz}
    if "camera" in own:
        implied["other_camera"] = None
    if "action" in own and not any(
        part in own for part in convention.PARTS
    ):  # Fields that the user chose are taken as stored.
        implied |= dict.fromkeys(
            (*convention.PARTS, "motion", "rotation_form", "gripper_form", "skip_first", "idle_below")
        )
    if "bgr_cameras" in own:
        implied["pixels"] = "raw"
    described = dataclasses.replace(dataset, record=dataclasses.replace(base, **implied | dict(own)))
    if fault := _misfit(described):
        raise UserError(
            f"The settings for {dataset.name}, under --config.{dataset.config_key}, do not fit it: {fault}."
        )
    return described


def _built_in(dataset: Dataset, name: str, asked_for: bool) -> tuple[Dataset, SourceConfig]:
    if name in ("", AS_STORED):
        return dataset, SourceConfig()
    if name not in RECORDS:
        close = difflib.get_close_matches(name, RECORDS, n=3, cutoff=0.3) or list(RECORDS)
        raise UserError(f"No built-in record is named '{name}'. The nearest are: {', '.join(close)}.")
    # A copy may have dropped what is not trained on.
    record, kept = RECORDS[name], dataset.camera_names
    record = dataclasses.replace(
        record,
        like=name,
        other_camera=record.other_camera if record.other_camera in kept else None,
        wrist_camera=record.wrist_camera if record.wrist_camera in kept else None,
        bgr_cameras=",".join(camera for camera in split_names(record.bgr_cameras) if camera in kept) or None,
        text=record.text if record.text in dataset.index.names("text") else None,
    )
    if not asked_for and (fault := _misfit(dataclasses.replace(dataset, record=record))):
        note = f"It is named like the source {name}, but {fault}. It is read as stored."
        return dataclasses.replace(dataset, notes=[*dataset.notes, note]), SourceConfig()
    return dataset, record


def _misfit(dataset: Dataset) -> str:
    """Why its record does not fit a dataset, or ''."""
    record, cameras = dataset.record, dataset.camera_names
    chosen = [record.camera, record.other_camera, record.wrist_camera, *split_names(record.bgr_cameras)]
    named = [("camera", name if name in cameras else short_name(name), cameras) for name in chosen if name]
    named += [("text", record.text or "", dataset.index.names("text"))]
    named += [("episode flag", record.keep_if or "", dataset.index.names("episode"))]
    for kind, name, present in named:
        if name and name not in present:
            return f"it has no {kind} named '{name}'. The candidates are: {', '.join(present) or 'none'}"
    try:
        parse_selectors(None if record.action == NO_ACTION else record.action, dataset.fields)
        parse_selectors(None if record.state == NO_ACTION else record.state, dataset.fields)
        convention.check_widths(record, dataset.layout_widths)
    except ValueError as error:
        return f"{error}. Its fields are: {', '.join(f'{name}[{width}]' for name, width in dataset.fields.items())}"
    return ""
