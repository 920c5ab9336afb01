"""Reads questions in RoboInter-VQA's layout: the release's, or our own."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import pydantic

from robointer_jax.annotation import Points
from robointer_jax.vqa import answers
from robointer_jax.vqa.coordinates import FORMS, LLAVA, ORIGIN, SMART_RESIZE
from robointer_jax.vqa.tasks import GENERATION, PLANNING, TASKS, UNDERSTANDING, Task
from robointer_jax.vqa.writer import DESCRIPTION, VERSION
from visuomotor.data.images import smart_size
from visuomotor.errors import UserError, first_fault
from visuomotor.files import read_json
from visuomotor.storage import PathLike, any_path, list_files

_TASK = re.compile("|".join(sorted(TASKS, key=len, reverse=True)))
_UNLISTED = ("traj_direction_choice_with_traj", "trajlang_sub_choice")  # The release's scripts also name these.


class _Turn(pydantic.BaseModel):
    value: str


class _Record(pydantic.BaseModel, coerce_numbers_to_str=True):
    id: str
    conversations: tuple[_Turn, _Turn]
    images: str | list[str] = pydantic.Field(default=[], validation_alias=pydantic.AliasChoices("images", "image"))
    h: pydantic.PositiveInt | None = None
    w: pydantic.PositiveInt | None = None
    new_h: pydantic.PositiveInt | None = None
    new_w: pydantic.PositiveInt | None = None


class Item(NamedTuple):
    id: str
    task: Task
    prompt: str  # With <image> where each picture goes.
    answer: str
    images: list[Path]
    truth: str | Points  # Coordinates are in the original image's pixels.
    size: tuple[int, int] | None  # That image's width and height, for an answer of coordinates.
    pixels_per_unit: tuple[float, float]  # Of the form that the prompt and the answer are in.


def has_split(folder: Path, split: str) -> bool:
    return any((folder / group / "meta" / split).is_dir() for group in (GENERATION, UNDERSTANDING, PLANNING))


def is_vqa(folder: Path) -> bool:
    return has_split(folder, "train") or has_split(folder, "val")


def read_vqa(path: PathLike, split: str = "val", form: str = ORIGIN) -> Iterator[Item]:
    """A split of a folder that has Generation, Understanding or Task_planning. One file is held at a time."""
    folder = any_path(path)
    if form not in FORMS or split not in ("train", "val"):
        raise UserError(f"The split must be train or val, and the form one of: {', '.join(FORMS)}.")
    if (folder / DESCRIPTION).exists() and (version := read_json(folder / DESCRIPTION).get("version")) != VERSION:
        raise UserError(f"{folder / DESCRIPTION} has format version {version}, not {VERSION}. Upgrade visuomotor.")
    files = [
        (group, folder / group / "meta" / split / name)
        for group in (GENERATION, UNDERSTANDING, PLANNING)
        for name in list_files(folder / group / "meta" / split)
        if name.endswith(".json") and (group != GENERATION or f"{form}_format" in name.split("/"))
    ]
    if not files:
        raise UserError(f"{folder} has no {split} questions, such as Generation/meta/{split}/{form}_format/*.json.")
    return (item for group, file in files for item in _items(folder, group, file, form))


def _items(folder: Path, group: str, file: Path, form: str) -> Iterator[Item]:
    if file.stem.endswith(_UNLISTED):
        return
    try:
        records = pydantic.TypeAdapter(list[_Record]).validate_json(
            file.read_text(encoding="utf-8-sig", errors="replace")
        )
    except pydantic.ValidationError as error:
        raise UserError(f"{file} is not a whole list of questions: {first_fault(error)}. Restore it.") from error
    for record in records:
        try:
            yield _item(folder, group, record, _task_in(record.id if group == PLANNING else file.stem), form)
        except ValueError as error:
            raise UserError(f"In {file}, the question {record.id:.200} {error}. Restore the file.") from error


def _task_in(text: str) -> Task:
    if not (names := _TASK.findall(text)):
        raise ValueError("names none of the 29 tasks")
    return TASKS[names[-1]]


def _item(folder: Path, group: str, record: _Record, task: Task, form: str) -> Item:
    prompt, answer = (turn.value for turn in record.conversations)
    if (truth := answers.parse(task, answer)) is None:
        raise ValueError(f"has a malformed answer, {answer!r:.80}")
    size, scale = None, (1.0, 1.0)
    if not isinstance(truth, str):
        if not (record.w and record.h):
            raise ValueError("lacks its image's size, h and w")
        size, resized = (record.w, record.h), (record.new_w, record.new_h)
        sides: Any = {ORIGIN: size, LLAVA: (1, 1), SMART_RESIZE: resized if all(resized) else smart_size(*size)}[form]
        truth = truth * (scale := (size[0] / sides[0], size[1] / sides[1]))
    names = [record.images] if isinstance(record.images, str) else record.images
    if any(name.startswith("/") or ".." in name.split("/") for name in names):
        raise ValueError("names a picture outside its folder")
    images = [folder / name if name.startswith(f"{group}/") else folder / group / name for name in names]
    return Item(record.id, task, prompt, answer, images, truth, size, scale)
