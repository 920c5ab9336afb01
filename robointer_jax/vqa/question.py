"""A question before it is written, and what its generators draw on."""

import dataclasses
import functools
import random
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from jaxtyping import Bool

from robointer_jax.annotation import Annotation, Clip, Points, Skill
from robointer_jax.drawing import Colour
from robointer_jax.vqa.tasks import LETTERS

T = TypeVar("T")

_ATTEMPTS = 40


class Mark(NamedTuple):
    shape: str  # A function of drawing.py.
    points: Points
    colour: Colour | None = None


class Panel(NamedTuple):
    episode: int
    frame: int
    marks: tuple[Mark, ...] = ()


Picture = tuple[Panel, ...]  # One panel, or four lettered ones.


class Question(NamedTuple):
    pictures: Sequence[Picture]
    text: str
    answer: str | Points
    start: Points | None = None  # A point to give after the text.


class Sighting(NamedTuple):
    """A clip of some episode, from which wrong options are taken."""

    panel: Panel
    instruction: str
    subtask: str
    skill: Skill | None


class Unaskable(Exception):
    """This episode, or this draw from it, gives no question of the task."""


@dataclasses.dataclass
class Subject:
    """An episode that questions are asked about."""

    number: int
    annotation: Annotation
    others: Sequence[Sighting]  # From the same side of the split.
    routes: Sequence[str]  # Their subtasks, each as often as a drawn path is its. One that hardly moves never is.
    rng: random.Random

    def pick(self, options: Sequence[T]) -> T:
        if not len(options):
            raise Unaskable
        return options[self.rng.randrange(len(options))]

    def picture(self, frame: int, *marks: Mark) -> Picture:
        return (Panel(self.number, frame, marks),)

    @functools.cached_property
    def moving(self) -> Bool[np.ndarray, " frames"]:
        """Frames outside the idle ranges."""
        first, last = self.annotation.active or (0, len(self.annotation))
        return ((frames := np.arange(len(self.annotation))) >= first) & (frames <= last)

    def frame_in(self, first: int, last: int, usable: Bool[np.ndarray, " frames"] | bool = True) -> int:
        """Any frame from `first` to `last` that is usable and not idle."""
        return first + self.pick(np.flatnonzero((self.moving & usable)[first : max(last + 1, first)]).tolist())

    def aim(self, frame: int) -> str:
        """What the robot is doing in a frame, as a sentence."""
        clip = self.annotation.clip_at(frame)
        return f"The robot's task is: {sentence((clip and clip.subtask) or self.goal)}"

    @property
    def goal(self) -> str:
        if not self.annotation.instruction:
            raise Unaskable
        return self.annotation.instruction

    @functools.cached_property
    def spans(self) -> Sequence[Clip]:
        """The clips, or the whole episode as one."""
        return self.annotation.clips or [Clip(0, len(self.annotation) - 1)]

    @functools.cached_property
    def stated(self) -> Sequence[Clip]:
        """The spans whose end is where `aim` is reached. The goal says that only of the last."""
        return [clip for clip in self.spans if clip.finished and (clip.subtask or clip is self.spans[-1])]

    def wrong(self, draw: Callable[[], T | None], is_apart: Callable[[T, T], Any], right: T, count: int = 3) -> list[T]:
        """Options that are apart from the right one and from each other."""
        chosen = [right]
        for _ in range(_ATTEMPTS):
            if (option := draw()) is not None and all(is_apart(option, other) for other in chosen):
                chosen.append(option)
                if len(chosen) > count:
                    return chosen[1:]
        raise Unaskable

    def shuffled(self, right: T, wrong: Iterable[T]) -> tuple[list[T], str]:
        """The options, and the right one's letter."""
        options = list(wrong)
        options.insert(place := self.rng.randrange(len(options) + 1), right)
        return options, LETTERS[place]

    def choose_text(self, pictures: Sequence[Picture], text: str, right: str, wrong: Iterable[str]) -> Question:
        options, letter = self.shuffled(right, wrong)
        listed = "".join(f"\n{name}. {option}" for name, option in zip(LETTERS, options, strict=True))
        return Question(pictures, f"{text}{listed}\nAnswer with one letter.", letter)

    def choose_panel(self, text: str, right: Panel, wrong: Iterable[Panel]) -> Question:
        panels, letter = self.shuffled(right, wrong)
        return Question([tuple(panels)], f"{text} Answer with one letter: A, B, C or D.", letter)


def decide(pictures: Sequence[Picture], text: str, is_so: bool) -> Question:
    return Question(pictures, f"{text} Answer Yes or No.", "Yes" if is_so else "No")


def sentence(text: str) -> str:
    return f"{text.rstrip('. ')}."


def differ(first: str, second: str) -> bool:
    return sentence(first).casefold() != sentence(second).casefold()
