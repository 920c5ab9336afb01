"""What RoboInter's releases share: their names for things, and their pixels."""

import functools
import itertools
import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any

import numpy as np
import pydantic
from jaxtyping import Float

from robointer_jax.annotation import MAX_FRAMES, Boxes, Clip, Grade, Skill, unknown

log = logging.getLogger(__name__)

# Each of our fields, under its name in the release.
NAMES = {
    "instruction": "instruction_add",
    "subtask": "substask",
    "skill": "primitive_skill",
    "masks": "segmentation",
    "object_box": "object_box",
    "placement": "placement_proposal",
    "trace": "trace",
    "gripper_box": "gripper_box",
    "contact_frame": "contact_frame",
    "grasp_pose": "state_affordance",
    "affordance_box": "affordance_box",
    "contact_points": "contact_points",
}
UNKNOWN_SIZE = 224, 224
MARGIN = 9  # Pixels by which the release lets a point lie outside the image.
_SPELLINGS = {"move with object": "transfer", "pick up": "pick", "strick": "strike", "others": "other"}
_SPELLINGS |= {"manipulate": "other"}
_VIEW = re.compile(r"(.+)_exterior_image_\d_left|(RH20T.+)_[^_]+")

Point = tuple[pydantic.FiniteFloat, pydantic.FiniteFloat]
Corners = tuple[Point, Point]
Fingers = Point | Annotated[list[Point], pydantic.Field(max_length=8)]
Frame = Annotated[int, pydantic.Field(ge=0, lt=MAX_FRAMES)]
Ranges = Annotated[list[tuple[Frame, Frame]], pydantic.Field(max_length=MAX_FRAMES)]
Size = tuple[pydantic.PositiveInt, pydantic.PositiveInt]


class Fault(ValueError):
    """In one field of an episode, which the caller names."""

    def __init__(self, field: str, frame: int | None, cause: str) -> None:
        super().__init__(f"{field}{'' if frame is None else f' at frame {frame}'}: {cause}")


def trajectory_of(name: str) -> str:
    """DROID's names end in one of two cameras, and RH20T's in a camera's serial number."""
    return match[1] or match[2] if (match := _VIEW.fullmatch(name)) else name


def skill_of(text: str | None) -> Skill | None:
    """The release's spellings are only partly known, so another one is announced, and the rest is still read."""
    name = " ".join((text or "").lower().replace("_", " ").split())
    return _skill_named(_SPELLINGS.get(name, name)) if name else None


@functools.lru_cache(256)
def _skill_named(name: str) -> Skill | None:
    if name in set(Skill):
        return Skill(name)
    log.warning(f"{name!r:.80} is none of the 15 skills. Its clips are read without a skill.")
    return None


def grades_of(values: Mapping[str, Any], prefix: str) -> dict[str, Grade]:
    """From the keys that are a prefix and a field's name in the release."""
    texts = {field: str(values.get(prefix + name) or "").strip() for field, name in NAMES.items()}
    for field, text in texts.items():
        if text and text.capitalize() not in set(Grade):
            raise Fault(prefix + NAMES[field], None, f"{text!r:.40} is neither Primary nor Secondary")
    return {field: Grade(text.capitalize()) for field, text in texts.items() if text}


def rows(values: Sequence[Any], *shape: int) -> Float[np.ndarray, "frames ..."]:
    """With NaN for a frame whose value is None or empty."""
    array, given = unknown(len(values), *shape), [frame for frame, value in enumerate(values) if value]
    numbers: Iterable[Any] = (values[frame] for frame in given)
    for _ in shape:  # NumPy converts nested lists several times more slowly.
        numbers = itertools.chain.from_iterable(numbers)
    array[given] = np.fromiter(numbers, float).reshape(-1, *shape)
    return array


def checked_boxes(pixels: Boxes, size: tuple[int, int], field: str) -> Boxes:
    """As fractions."""
    is_faulty = is_outside(pixels, size).any(-1) | (pixels[:, 0] > pixels[:, 1]).any(-1)
    for frame in np.flatnonzero(is_faulty)[:1]:
        cause = f"{pixels[frame].tolist()} is no box within its origin_shape of {size[0]} x {size[1]}"
        raise Fault(field, frame, cause)
    return (pixels / size).clip(0, 1)


def is_outside(pixels: Float[np.ndarray, "... 2"], size: tuple[int, int]) -> Any:
    return ((pixels < -MARGIN) | (pixels > np.add(size, MARGIN))).any(-1)


def in_view(pixels: Any, size: tuple[int, int]) -> Float[np.ndarray, "points 2"] | None:
    """The gripper's points at a contact, as fractions. The release keeps them even if the camera cannot see it."""
    if not pixels or is_outside(points := np.reshape(pixels, (-1, 2)), size).any():
        return None
    return (points / size).clip(0, 1)


def without_overlaps(clips: Iterable[Clip], length: int) -> tuple[Clip, ...]:
    """A frame that two clips claim goes to the later one. A clip that is left with none is dropped."""
    kept, free = [], length
    for clip in reversed(list(clips)):
        if clip.start > clip.end or clip.start >= length:
            raise Fault("time_clip", clip.start, f"[{clip.start}, {clip.end}] is no range of its {length} frames")
        if clip.start < free:
            kept.append(clip._replace(end=min(clip.end, free - 1)))
            free = clip.start
    return tuple(reversed(kept))
