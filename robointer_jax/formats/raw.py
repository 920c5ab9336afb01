"""RoboInter's raw pickles. They are read by the rules with which the release makes its LMDB of them."""

import itertools
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pydantic

from robointer_jax.annotation import MAX_FRAMES, Annotation, Boxes, Clip, Contact, known, unknown
from robointer_jax.formats import released
from robointer_jax.formats.released import Corners, Frame, in_view, rows
from robointer_jax.formats.source import Source
from visuomotor.errors import UserError, first_fault
from visuomotor.pickles import load_plain
from visuomotor.storage import read_range

MAX_BYTES = 2**35


class _Language(pydantic.BaseModel):
    frames: int | None = pydantic.Field(default=None, ge=1, le=MAX_FRAMES)
    time_clip: released.Ranges | None = None
    instruction: str | None = None
    task_steps: list[str | None] | None = None
    action_steps: list[str | None] | None = None


class _Touch(pydantic.BaseModel):
    contact_frame: Frame
    contact_pt: released.Fingers | None = None
    contact_box: Corners | None = None


class _Path(pydantic.BaseModel):
    trace: Annotated[list[tuple[float, float] | None], pydantic.Field(max_length=MAX_FRAMES)] | None = None


class _Boxed(pydantic.BaseModel):
    box: Corners | None = pydantic.Field(default=None, validation_alias=pydantic.AliasChoices("gripper_box", "obj_box"))


class _Episode(pydantic.BaseModel):
    all_language: _Language | None = None
    all_gripper_box: dict[Frame, _Boxed] | None = None
    all_grounding_box: dict[Frame, _Boxed] | None = None
    all_contact_point: dict[tuple[Frame, Frame], _Touch] | None = None
    all_traj: _Path | None = None
    origin_shape: released.Size | None = None


def open_raw(file: Path) -> Source:
    """A pickle can only be read whole."""
    if (size := file.stat().st_size) > MAX_BYTES:
        raise UserError(f"{file} has {size:,} bytes, and the limit is {MAX_BYTES:,}. Give the release's LMDB.")
    if read_range(file, 0, 23) == b"version https://git-lfs":
        raise UserError(f"{file} is only a Git LFS pointer. Run `git lfs pull` there.")
    try:
        episodes = load_plain(file.read_bytes())
    except ValueError as error:
        raise UserError(f"{file} is refused: {error}. Give a raw pickle of RoboInter-Data.") from error
    if not isinstance(episodes, dict) or not all(isinstance(name, str) for name in episodes):
        raise UserError(f"{file} should map episodes' names to their annotations, as RoboInter-Data's pickles do.")
    names = sorted(episodes)
    return Source("pickle", len(names), lambda n: _annotation(names[n], episodes[names[n]]), names.__getitem__)


def _annotation(name: str, values: Any) -> Annotation:
    try:
        raw = _Episode.model_validate(values)
    except pydantic.ValidationError as error:
        raise ValueError(first_fault(error)) from error
    language, size = raw.all_language or _Language(), raw.origin_shape or released.UNKNOWN_SIZE
    trace, boxed = (raw.all_traj or _Path()).trace or [], [raw.all_grounding_box or {}, raw.all_gripper_box or {}]
    # The release takes an unstated length from the robot's log, which is not in the pickle.
    if not (length := language.frames or max([len(trace), *(frame + 1 for frame in itertools.chain(*boxed))])):
        raise ValueError("it has no frames")

    objects, grippers = (_boxes(some, length) for some in boxed)
    objects = released.checked_boxes(objects.clip(min=0), size, "all_grounding_box")
    grippers[((grippers <= 0) | (grippers >= size)).any((1, 2))] = np.nan
    path = np.r_[rows(trace, 2), unknown(length, 2)][:length]
    path[~(path > 0).all(1) | released.is_outside(path, size)] = np.nan
    contacts = []
    for (start, end), touch in sorted((raw.all_contact_point or {}).items()):
        if start > end or max(start, frame := touch.contact_frame) >= length:
            raise released.Fault("all_contact_point", start, f"it is no interaction within its {length} frames")
        given = touch.contact_pt, touch.contact_box or boxed[1].get(frame, _Boxed()).box
        points, box = (in_view(some and np.clip(some, 0, None).tolist(), size) for some in given)
        contacts.append(Contact(start, min(end, length - 1), frame, points, box))
    return Annotation(
        name,
        released.trajectory_of(name),
        size,
        objects,
        released.checked_boxes(grippers, size, "all_gripper_box"),
        (path / size).clip(0, 1),
        (language.instruction or "").strip(),
        _clips(language, objects),
        tuple(contacts),
    )


def _boxes(boxed: dict[int, _Boxed], length: int) -> Boxes:
    return rows([boxed[frame].box if frame in boxed else None for frame in range(length)], 2, 2)


def _clips(language: _Language, objects: Boxes) -> tuple[Clip, ...]:
    """The first starts with the episode, and the last ends with it."""
    ranges, last = [list(pair) for pair in language.time_clip or ()], len(objects) - 1
    if ranges:
        ranges[0][0], ranges[-1][1] = 0, last
    texts, skills = ([*(some or ()), *[None] * len(ranges)] for some in (language.task_steps, language.action_steps))
    clips = [
        Clip(start, end, (text or "").strip(), released.skill_of(skill), known(objects[min(end, last)]))
        for (start, end), text, skill in zip(ranges, texts, skills, strict=False)
    ]
    return released.without_overlaps(clips, len(objects))
