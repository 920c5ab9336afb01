"""The folder that `annotate` and `record` write: a sheet for each episode, and a file for each object's masks."""

import dataclasses
import functools
import logging
from pathlib import Path
from typing import Any, TypeVar

import pydantic

from robointer_jax.annotation import Annotation
from robointer_jax.derive import annotation_of
from robointer_jax.formats.source import Source
from robointer_jax.masks import Masks, read_masks
from robointer_jax.sheet import VERSION, Marks, Sheet
from visuomotor.errors import Damaged, UserError, first_fault
from visuomotor.files import read_json, require_form, write_json, write_text
from visuomotor.storage import any_path, list_folder

log = logging.getLogger(__name__)

UNTRACKED = (
    "Objects that are clicked but not yet tracked, and so have no boxes or masks: {count:,}. To finish them, run: "
    "visuomotor annotate PATH --workdir {folder} --no-review"
)
DESCRIPTION = "annotations.json"
BESIDE_THE_SHARDS = "annotations"  # The folder's name in a recording.
Model = TypeVar("Model", bound=pydantic.BaseModel)


class _Description(pydantic.BaseModel):
    data: str | None = None
    camera: str | None = None


class _Stamped(pydantic.BaseModel):
    stamp: str


class _Heading(pydantic.BaseModel):
    """What a listing needs of a sheet."""

    name: str
    marks: Marks
    objects: dict[int, _Stamped] = {}


@dataclasses.dataclass(frozen=True)
class Folder:
    path: Path

    def description(self) -> dict[str, Any]:
        found = read_json(file := self.path / DESCRIPTION)
        if found.get("version") != VERSION:
            raise UserError(f"{file} has format version {found.get('version')}, not {VERSION}. Upgrade visuomotor.")
        require_form(found, _Description, file)
        return found

    def describe(self, data: str | None, camera: str, **more: Any) -> None:
        """Without `data`, the dataset is the folder above."""
        write_json(self.path / DESCRIPTION, {"version": VERSION, "data": data, "camera": camera} | more)

    def keys(self) -> list[str]:
        return [name.removesuffix(".json") for name in list_folder(self.path / "episodes")[0] if name.endswith(".json")]

    def read(self, key: str, model: type[Model]) -> Model:
        file = self.path / "episodes" / f"{key}.json"
        try:
            return model.model_validate_json(file.read_text(encoding="utf-8-sig", errors="replace"))
        except pydantic.ValidationError as error:
            raise Damaged(f"{file} is damaged: {first_fault(error)}. Restore it, or delete it.") from error

    def write(self, sheet: Sheet) -> None:
        write_text(self.path / "episodes" / f"{sheet.key}.json", sheet.model_dump_json())

    def masks_file(self, sheet: Sheet, thing: int, stamp: str = "") -> Path:
        """Named by its clicks, so that no kill can leave a sheet beside other masks than its own."""
        return self.path / "masks" / f"{sheet.key}-{thing}-{stamp or sheet.marks.stamp(thing)}.npz"

    def masks(self, sheet: Sheet) -> Masks:
        return Masks.joined([read_masks(self.masks_file(sheet, thing), sheet.length) for thing in sheet.tracked])

    def annotation(self, sheet: Sheet) -> Annotation:
        return annotation_of(sheet, functools.partial(self.masks, sheet))


def open_folder(path: Path) -> Source:
    """Without the episodes that were rejected. A damaged sheet fails when it is read."""
    folder, listed, untracked = Folder(path), [], 0
    description = folder.description()
    for key in folder.keys():  # noqa: SIM118
        try:
            heading = folder.read(key, _Heading)
        except Damaged:
            listed.append((key, key))
            continue
        if heading.marks.verdict != "rejected":
            listed.append((heading.name, key))
            untracked += len(heading.marks.untracked(heading.objects))
    if untracked:
        log.warning(UNTRACKED.format(count=untracked, folder=path))
    listed.sort()
    return Source(
        "visuomotor",
        len(listed),
        lambda number: folder.annotation(folder.read(listed[number][1], Sheet)),
        lambda number: listed[number][0],
        any_path(description["data"]) if description.get("data") else path.parent,
        str(description.get("camera") or ""),
    )
