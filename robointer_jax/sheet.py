"""The stored form of one episode's annotation: what was marked, and what was measured. derive.py makes the rest."""

import itertools
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

import numpy as np
import pydantic

from robointer_jax.annotation import KEY_POINTS, MAX_FRAMES, Skill
from visuomotor.files import digest

VERSION = 1
GRIPPER = 0  # As what was clicked. Objects count from 1.
MAX_OBJECTS, MAX_CLIPS, MAX_CLICKS, MAX_TEXT = 99, 1000, 1000, 2000


def as_json(values: np.ndarray) -> list[Any]:
    """With null for NaN."""
    return np.where(np.isnan(values), None, values.astype(float).round(5)).tolist()  # type: ignore[call-overload]


def _as_array(values: Any) -> np.ndarray:
    try:
        return np.asarray(values, float)
    except TypeError as error:
        raise ValueError("it should be an array of numbers") from error


Array = Annotated[np.ndarray, pydantic.PlainValidator(_as_array), pydantic.PlainSerializer(as_json)]
Frame = Annotated[int, pydantic.Field(ge=0, lt=MAX_FRAMES)]
Fraction = Annotated[float, pydantic.Field(ge=0, le=1)]
Text = Annotated[str, pydantic.StringConstraints(strip_whitespace=True, max_length=MAX_TEXT)]
Verdict = Literal["open", "accepted", "rejected"]


class Record(pydantic.BaseModel, frozen=True, extra="forbid"):
    def changed(self, **values: Any) -> Self:
        return type(self)(**dict(self) | values)


class Click(Record, frozen=True):
    frame: Frame
    x: Fraction
    y: Fraction
    object: int = pydantic.Field(default=1, ge=GRIPPER, le=MAX_OBJECTS)
    inside: bool = True  # Otherwise the point is no part of the object.


class Cut(Record, frozen=True):
    start: Frame
    end: Frame
    subtask: Text = ""
    skill: Skill | None = None
    object: int | None = pydantic.Field(default=1, ge=1, le=MAX_OBJECTS)
    contact: Frame | None = None
    finished: bool = True
    model_labelled: bool = False  # Whether the subtask is as a model drafted it.


class Marks(Record, frozen=True):
    """All that a reviewer can change."""

    instruction: Text = ""
    clips: tuple[Cut, ...] = pydantic.Field(default=(), max_length=MAX_CLIPS)
    clicks: tuple[Click, ...] = pydantic.Field(default=(), max_length=MAX_CLICKS)
    verdict: Verdict = "open"

    @pydantic.model_validator(mode="after")
    def _ordered(self) -> Self:
        for clip in self.clips:
            if not clip.start <= (clip.start if clip.contact is None else clip.contact) <= clip.end:
                raise ValueError(f"the clip from frame {clip.start} to {clip.end} is empty or lacks its contact frame")
        for before, after in itertools.pairwise(self.clips):
            if after.start <= before.end:
                raise ValueError(f"the clip at frame {after.start} begins before the previous one ends")
        inside = {(click.object, click.frame) for click in self.clicks if click.inside}
        for click in self.clicks:
            if not click.inside and (click.object == GRIPPER or (click.object, click.frame) not in inside):
                raise ValueError(f"a click beside an object needs one on it in the same frame, {click.frame}")
        return self

    def clicks_on(self, thing: int) -> list[Click]:
        return [click for click in self.clicks if click.object == thing]

    def stamp(self, thing: int) -> str:
        """Changes with the clicks on an object, or on the gripper."""
        return digest([[click.frame, click.x, click.y, click.inside] for click in self.clicks_on(thing)])

    def untracked(self, tracks: Mapping[int, Any]) -> dict[int, str]:
        """The stamp of each object whose track, if any, follows other clicks. The last one clicked comes first."""
        clicked = dict.fromkeys(click.object for click in reversed(self.clicks) if click.object != GRIPPER)
        return {n: self.stamp(n) for n in clicked if n not in tracks or tracks[n].stamp != self.stamp(n)}


class Track(Record, frozen=True):
    stamp: str  # Of the clicks that it followed.
    boxes: Array  # [frames, 2, 2]


class Hand(Track, frozen=True):
    key_points: Array  # [frames, 6, 2], which may lie outside the image.
    recipe: str = ""  # A digest of the camera and the gripper that were projected.
    snaps: bool = False  # Whether to move it onto the object, if it misses at contact.


class Sheet(Record, frozen=True):
    version: int = VERSION
    name: str
    trajectory: str
    film_id: str | None = pydantic.Field(default=None, pattern="^[0-9a-f]{16}$")
    held_out: bool = False
    exact: bool = False  # From a simulator.
    size: tuple[pydantic.PositiveInt, pydantic.PositiveInt]
    length: int = pydantic.Field(ge=1, le=MAX_FRAMES)
    revision: int = 0  # Counts a reviewer's changes to `marks`.
    marks: Marks
    active: tuple[Frame, Frame] | None = None
    lag: int = 0  # Frames by which the video is behind the robot's log.
    poses: Array | None = None  # [frames, 6]
    hand: Hand | None = None
    objects: dict[int, Track] = {}

    @pydantic.model_validator(mode="after")
    def _within_the_episode(self) -> Self:
        frames = [*(clip.end for clip in self.marks.clips), *(click.frame for click in self.marks.clicks)]
        if (last := max([*frames, *(self.active or ())], default=0)) >= self.length:
            raise ValueError(f"frame {last} is marked, and the episode has {self.length} frames")
        rows = [(track.boxes, (2, 2)) for track in (*self.objects.values(), self.hand) if track]
        rows += [(self.hand.key_points, (len(KEY_POINTS), 2))] if self.hand else []
        for values, shape in [*rows, *([] if self.poses is None else [(self.poses, (6,))])]:
            if values.shape != (self.length, *shape):
                raise ValueError(f"an array has the shape {values.shape}, not {(self.length, *shape)}")
        return self

    @property
    def key(self) -> str:
        """Names its files."""
        return self.film_id or self.name

    @property
    def tracked(self) -> dict[int, Track]:
        """The objects whose tracks follow their present clicks."""
        return {n: track for n, track in sorted(self.objects.items()) if track.stamp == self.marks.stamp(n)}
