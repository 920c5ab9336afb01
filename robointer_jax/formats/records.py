"""RoboInter's record for each frame, which its LMDB and its LeRobot columns both hold. Here they are columns."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any

import numpy as np
import pydantic
from jaxtyping import Float

from robointer_jax.annotation import TRACE_POINTS, Annotation, Clip, Contact, known, unknown
from robointer_jax.formats import released
from robointer_jax.formats.released import NAMES, Corners, Fault, Point, checked_boxes, in_view, rows
from visuomotor.errors import first_fault

Columns = Mapping[str, Sequence[Any]]

PAST = -1  # As a contact frame.
TEXTS = ("instruction_add", "substask", "primitive_skill", "segmentation")  # The other cells are JSON.


def _list(item: Any, *lengths: int) -> Any:
    def check(values: list[Any]) -> list[Any]:
        if len(values) not in lengths:
            raise ValueError(f"it has {len(values)} items, not {lengths[-1]}")
        return values

    return Annotated[list[item], pydantic.AfterValidator(check)]


_KINDS: dict[str, Any] = {
    "origin_shape": released.Size,
    "time_clip": released.Ranges,
    **dict.fromkeys(TEXTS[:3], str),
    **dict.fromkeys(("object_box", "placement_proposal", "gripper_box"), Corners),
    "trace": Annotated[list[Point], pydantic.Field(min_length=TRACE_POINTS, max_length=TRACE_POINTS)],
    "contact_frame": Annotated[int, pydantic.Field(ge=PAST)],
    "state_affordance": _list(pydantic.FiniteFloat, 0, 6),
    "affordance_box": _list(Point, 0, 2),
    "contact_points": released.Fingers,
    "grasp_pose": _list(Point, 0, 6),  # Only in the demo's LMDB.
}
_ADAPTERS = {field: pydantic.TypeAdapter(kind | None) for field, kind in _KINDS.items()}
FIELDS = tuple(_KINDS)


def from_records(name: str, length: int, columns: Columns, is_json: bool = False) -> Annotation:
    """A column may be absent. Raises Fault."""
    values = {field: _parsed(field, columns.get(field, [None] * length), is_json) for field in FIELDS}
    size = _first(values["origin_shape"]) or released.UNKNOWN_SIZE
    objects, grippers, placements = (
        checked_boxes(rows(values[field], 2, 2), size, field)
        for field in ("object_box", "gripper_box", "placement_proposal")
    )
    # A frame between clips carries the first clip's labels, so only a clip's own frames are read.
    clips = [
        clip._replace(
            subtask=(_first(values["substask"][own]) or "").strip(),
            skill=released.skill_of(_first(values["primitive_skill"][own])),
            placement=known(placements[own][np.isnan(placements[own, 0, 0]).argmin()]),
        )
        for clip in released.without_overlaps(itertools.starmap(Clip, _first(values["time_clip"]) or ()), length)
        for own in [slice(clip.start, clip.end + 1)]
    ]
    return Annotation(
        name,
        released.trajectory_of(name),
        size,
        objects,
        grippers,
        _path(rows(values["trace"], TRACE_POINTS, 2), size),
        (_first(values["instruction_add"]) or "").strip(),
        tuple(clips),
        tuple(_contacts(values, size)),
    )


def _parsed(field: str, cells: Sequence[Any], is_json: bool) -> list[Any]:
    """Most cells repeat the one before."""
    validator, is_json = _ADAPTERS[field].validator, is_json and field not in TEXTS
    values, last, value = [], None, None
    for frame, cell in enumerate(cells):
        if cell is not last and not (isinstance(cell, str) and isinstance(last, str) and cell == last):
            try:
                if is_json and isinstance(cell, str):
                    value = validator.validate_json(cell.strip() or "null")
                else:
                    value = validator.validate_python(cell)
            except pydantic.ValidationError as error:
                shown = f"{cell!r:.80} is malformed" if isinstance(cell, str) else "it is malformed"
                raise Fault(field, frame, f"{shown} ({first_fault(error, skipped=9)})") from error
            last = cell
        values.append(value)
    return values


def _first(values: Sequence[Any]) -> Any:
    return next(filter(None, values), None)


def _path(traces: Float[np.ndarray, "frames 10 2"], size: tuple[int, int]) -> Float[np.ndarray, "frames 2"]:
    """One point outside the image voids ten traces, so a frame's point may survive only in an earlier frame's."""
    for frame in np.flatnonzero(released.is_outside(traces, size).any(1))[:1]:
        raise Fault("trace", frame, f"it leaves its origin_shape of {size[0]} x {size[1]}")
    path = unknown(len(traces), 2)
    for ahead in range(min(TRACE_POINTS, len(traces))):
        np.copyto(path[ahead:], traces[: len(traces) - ahead, ahead], where=np.isnan(path[ahead:]))
    return (path / size).clip(0, 1)


def _contacts(values: Columns, size: tuple[int, int]) -> Iterator[Contact]:
    frames, start = values["contact_frame"], 0
    runs = [(frame, len(list(same))) for frame, same in itertools.groupby(frames)]
    for (frame, count), (after, count_after) in itertools.pairwise([*runs, (None, 0)]):
        if frame not in (None, PAST):
            if not start + count - 1 <= frame < len(frames):
                raise Fault("contact_frame", start + count - 1, f"{frame} is past, or beyond its {len(frames)} frames")
            points, box, pose, key_points = (
                _first(values[field][start : start + count])
                for field in ("contact_points", "affordance_box", "state_affordance", "grasp_pose")
            )
            end, pose = start + count - 1 + count_after * (after == PAST), np.array(pose) if pose else None
            yield Contact(start, end, frame, in_view(points, size), in_view(box, size), pose, in_view(key_points, size))
        start += count


def to_records(annotation: Annotation) -> dict[str, list[Any]]:
    """The release's 14 columns, in whole pixels."""
    steps, size = list(map(annotation.at, range(len(annotation)))), annotation.size
    is_past = [step.contact_frame is None and bool(annotation.contact_at(frame)) for frame, step in enumerate(steps)]

    def cell(field: str, value: Any, past: bool) -> Any:
        if past and field in ("contact_frame", "contact_points", "affordance_box", "grasp_pose"):
            return PAST if field == "contact_frame" else []
        if not isinstance(value, np.ndarray):
            return None if value == "" else value
        return (value.round(5) if field == "grasp_pose" else (value * size).round().astype(int)).tolist()

    columns = {
        name: [cell(field, getattr(step, field, None), past) for step, past in zip(steps, is_past, strict=True)]
        for field, name in NAMES.items()
    }
    ranges = [[clip.start, clip.end] for clip in annotation.clips] or None
    return {"time_clip": [ranges] * len(steps)} | columns | {"origin_shape": [list(size)] * len(steps)}
