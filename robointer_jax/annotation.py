"""The intermediate representations of one episode, as one camera saw it.

Coordinates are x then y, in fractions of the image from its top left. A box is its top left and bottom right corners.
In an array with a row for each frame, NaN means unknown. Ranges of frames include their end.
"""

import dataclasses
import enum
import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from robointer_jax.masks import Masks

MAX_FRAMES = 100_000
TRACE_POINTS = 10
KEY_POINTS = ("centre", "approach", "left_root", "right_root", "left_tip", "right_tip")

Box = Float[np.ndarray, "2 2"]
Boxes = Float[np.ndarray, "frames 2 2"]
Points = Float[np.ndarray, "points 2"]


class Skill(enum.StrEnum):
    TRANSFER = "transfer"
    PICK = "pick"
    PLACE = "place"
    PRESS = "press"
    PUSH = "push"
    PULL = "pull"
    TWIST = "twist"
    POUR = "pour"
    FOLD = "fold"
    SLIDE = "slide"
    INSERT = "insert"
    SHAKE = "shake"
    STRIKE = "strike"
    THROW = "throw"
    OTHER = "other"

    @property
    def verb(self) -> str:
        """With which its subtasks begin."""
        return {"pick": "pick up", "other": "manipulate"}.get(self, self.value)


class Grade(enum.StrEnum):
    PRIMARY = "Primary"
    SECONDARY = "Secondary"  # May have small errors.


class Clip(NamedTuple):
    start: int
    end: int
    subtask: str = ""
    skill: Skill | None = None
    placement: Box | None = None  # The object's box when the clip ends.
    finished: bool = True  # Otherwise the attempt failed, or the episode ends during it.


class Contact(NamedTuple):
    """An interaction from `start` to `end`, and the gripper at the `frame` in which it meets the object."""

    start: int
    end: int
    frame: int
    points: Points | None = None
    box: Box | None = None
    pose: Float[np.ndarray, " 6"] | None = None  # Position, then roll, pitch and yaw, in the robot's own frame.
    key_points: Float[np.ndarray, "6 2"] | None = None  # In the order of KEY_POINTS.


class Step(NamedTuple):
    """What holds at one frame. The last four describe the contact that lies ahead, and are None once it is past."""

    instruction: str
    subtask: str
    skill: Skill | None
    object_box: Box | None
    placement: Box | None
    gripper_box: Box | None
    trace: Points | None
    contact_frame: int | None
    contact_points: Points | None
    affordance_box: Box | None
    grasp_pose: Float[np.ndarray, " 6"] | None


FIELDS = (*Step._fields, "masks")


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Annotation:
    name: str
    trajectory: str  # Shared by the episodes that show one motion from different cameras.
    size: tuple[int, int]  # Width and height of the frames that were annotated.
    object_boxes: Boxes  # Of the object that is being worked on.
    gripper_boxes: Boxes
    path: Float[np.ndarray, "frames 2"]  # Of the point between the fingertips.
    instruction: str = ""
    clips: tuple[Clip, ...] = ()  # In order, without overlaps.
    contacts: tuple[Contact, ...] = ()
    active: tuple[int, int] | None = None  # The first and last frames in which the robot moves.
    grades: Mapping[str, Grade] = dataclasses.field(default_factory=dict)  # By a name in FIELDS.
    model_labelled: frozenset[str] = frozenset()  # Those of FIELDS that are known to be a model's work.
    held_out: bool = False  # Whether its dataset reserves it for validation.
    film_id: str | None = None  # A hash of its frames, if it was made from them.
    read_masks: Callable[[], Masks] | None = None

    def __len__(self) -> int:
        return len(self.path)

    def __repr__(self) -> str:
        return f"Annotation({self.name!r}, {len(self)} frames, {len(self.clips)} clips, {len(self.contacts)} contacts)"

    @functools.cached_property
    def masks(self) -> Masks | None:
        return self.read_masks() if self.read_masks else None

    def clip_at(self, frame: int) -> Clip | None:
        return next((clip for clip in self.clips if clip.start <= frame <= clip.end), None)

    def contact_at(self, frame: int) -> Contact | None:
        """The interaction that is under way, before or after its contact."""
        return next((contact for contact in self.contacts if contact.start <= frame <= contact.end), None)

    def trace(self, frame: int) -> Points | None:
        """The gripper in this frame and the next nine. The last frame repeats."""
        return known(self.path.take(range(frame, frame + TRACE_POINTS), axis=0, mode="clip"))

    def at(self, frame: int) -> Step:
        if not 0 <= frame < len(self):
            raise IndexError(f"{self.name} has {len(self)} frames, so there is no frame {frame}.")
        clip, contact = self.clip_at(frame) or Clip(frame, frame), self.contact_at(frame)
        ahead = contact if contact and frame <= contact.frame else None
        return Step(
            self.instruction,
            clip.subtask,
            clip.skill,
            known(self.object_boxes[frame]),
            clip.placement,
            known(self.gripper_boxes[frame]),
            self.trace(frame),
            *((ahead.frame, ahead.points, ahead.box, ahead.pose) if ahead else (None, None, None, None)),
        )

    @property
    def fields(self) -> frozenset[str]:
        """Those of FIELDS that it has in some frame."""
        has = {
            "instruction": self.instruction,
            "subtask": any(clip.subtask for clip in self.clips),
            "skill": any(clip.skill for clip in self.clips),
            "object_box": np.isfinite(self.object_boxes).any(),
            "placement": any(clip.placement is not None for clip in self.clips),
            "gripper_box": np.isfinite(self.gripper_boxes).any(),
            "trace": np.isfinite(self.path).any(),
            "contact_frame": self.contacts,
            "contact_points": any(contact.points is not None for contact in self.contacts),
            "affordance_box": any(contact.box is not None for contact in self.contacts),
            "grasp_pose": any(contact.pose is not None for contact in self.contacts),
            "masks": self.read_masks,
        }
        return frozenset(field for field in FIELDS if has[field])


def known(values: Float[np.ndarray, "*shape"]) -> Float[np.ndarray, "*shape"] | None:
    return None if np.isnan(values).any() else values


def unknown(*shape: int) -> Float[np.ndarray, "..."]:
    return np.full(shape, np.nan)
