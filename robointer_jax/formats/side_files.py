"""The files that go with RoboInter's annotations: masks, the quality sheet, idle ranges and the validation list."""

import dataclasses
import functools
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import pydantic

from robointer_jax.annotation import Annotation
from robointer_jax.formats import released
from robointer_jax.masks import read_masks
from visuomotor.errors import UserError
from visuomotor.files import read_json
from visuomotor.storage import PathLike, any_path, list_files

_RANGE = pydantic.TypeAdapter(tuple[released.Frame, released.Frame, int] | tuple[released.Frame, released.Frame])
_NAMES = pydantic.TypeAdapter(list[str] | dict[str, Any])


class SideFiles(NamedTuple):
    masks: Mapping[str, Path]
    quality: Mapping[str, Any]
    idle: Mapping[str, Any]
    validation: frozenset[str]  # Trajectories.

    def added_to(self, annotation: Annotation) -> Annotation:
        """Raises Fault."""
        name, changes = annotation.name, dict[str, Any]()
        if not isinstance(entry := self.quality.get(name) or {}, dict):
            raise released.Fault("its entry in the quality sheet", None, "it should be a JSON object")
        if entry:
            changes["grades"] = {**annotation.grades, **released.grades_of(entry, "Q_")}
        if moving := self.idle.get(name) or entry.get("range_nop"):
            changes["active"] = _active(moving, len(annotation))
        if name in self.masks:
            changes["read_masks"] = functools.partial(read_masks, self.masks[name], len(annotation))
        if annotation.trajectory in self.validation or name in self.validation:
            changes["held_out"] = True
        return dataclasses.replace(annotation, **changes)


def read_side_files(
    masks: PathLike | None, quality: PathLike | None, idle: PathLike | None, validation: PathLike | None
) -> SideFiles:
    return SideFiles(
        _mask_files(any_path(masks)) if masks else {},
        read_json(any_path(quality)) if quality else {},
        read_json(any_path(idle)) if idle else {},
        _trajectories(any_path(validation)) if validation else frozenset(),
    )


def _mask_files(folder: Path) -> dict[str, Path]:
    """At any depth, by episode's name."""
    files: dict[str, Path] = {}
    for name in (name for name in list_files(folder) if name.endswith(".npz")):
        if (other := files.setdefault(PurePosixPath(name).stem, folder / name)) != folder / name:
            raise UserError(f"{other} and {folder / name} are masks of the same episode. Remove one.")
    if not files:
        raise UserError(f"{folder} holds no .npz file. Give the folder of masks, unpacked.")
    return files


def _trajectories(file: Path) -> frozenset[str]:
    try:
        names = _NAMES.validate_json(file.read_text(encoding="utf-8-sig", errors="replace"))
    except pydantic.ValidationError as error:
        raise UserError(f"{file} should be a JSON list of episodes' names.") from error
    return frozenset(released.trajectory_of(name.strip().removesuffix(".mp4")) for name in names)


def _active(value: Any, length: int) -> tuple[int, int]:
    try:
        first, last, *_ = _RANGE.validate_python(value)
    except pydantic.ValidationError:
        first = last = length
    if not first <= last < length:
        raise released.Fault("range_nop", None, f"{value!r:.60} is not [first, last, count] within its {length} frames")
    return first, last
