"""Clips, contacts and the span of motion, proposed from the robot's log."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from robointer_jax.annotation import Skill
from robointer_jax.sheet import MAX_OBJECTS, Cut

Opening = Float[np.ndarray, " frames"]

_TRAVEL = 0.15  # Of the gripper's range. Less is noise, or a change of grip.
_SLOWED = 0.7  # Of its fastest closing.
_AT_ONCE = 2  # A gripper that shuts within this many frames of the start makes a fist, and grasps nothing.
_STILL = 0.001  # Metres.
# Of the time for which an object is held, the shares that are still its pick and already its place.
_LIFTING, _LOWERING = 0.2, 0.25
_WITHDRAWING = 0.25  # Of the time from a release to the next contact.


class Grasp(NamedTuple):
    contact: int
    release: int | None


def grasps(opening: Opening) -> Iterator[Grasp]:
    falls, start = -np.diff(opening, prepend=opening[0]), 0
    while (closing := _first(np.maximum.accumulate(opening[start:]) - opening[start:] > _TRAVEL, start)) is not None:
        opened = _first(opening[closing:] - np.minimum.accumulate(opening[closing:]) > _TRAVEL, closing)
        began, end = closing, len(opening) if opened is None else opened
        while falls[began - 1] > 0.005:
            began -= 1
        # Fingers that meet something slow down only a frame later.
        last_fast = int(np.flatnonzero(falls[closing:end] >= _SLOWED * falls[closing:end].max())[-1])
        contact = closing + max(last_fast - 1, 0)
        if began > _AT_ONCE:
            held = opening[contact:end]
            release = contact + int(np.flatnonzero(held <= held.min() + _TRAVEL / 4)[-1])
            yield Grasp(contact, None if opened is None else release)
        start = end
        if opened is None:
            return


def propose_clips(opening: Opening | None, length: int) -> tuple[Cut, ...]:
    """A pick, a transfer and a place for each grasp, each with its own object. Without a grasp, one clip."""
    found = [] if opening is None else list(grasps(opening))[:MAX_OBJECTS]
    cuts, start = [], 0
    for thing, (contact, release) in enumerate(found, 1):
        let_go = length - 1 if release is None else release
        last = let_go + int(_WITHDRAWING * (found[thing].contact - let_go)) if thing < len(found) else length - 1
        lifted, lowering = contact + int(_LIFTING * (let_go - contact)), let_go - int(_LOWERING * (let_go - contact))
        for skill, end in (Skill.PICK, lifted), (Skill.TRANSFER, lowering if release else last), (Skill.PLACE, last):
            if start <= end:
                touch = contact if start <= contact <= end else None
                cuts.append(Cut(start=start, end=end, skill=skill, object=thing, contact=touch))
                start = end + 1
    return tuple(cuts) or (Cut(start=0, end=length - 1),)


def active_range(positions: Float[np.ndarray, "frames 3"], opening: Opening | None) -> tuple[int, int] | None:
    """From the last frame before anything has moved to the first in which all has come to rest."""
    state = np.c_[positions / _STILL, np.zeros(len(positions)) if opening is None else opening / 0.02]
    left, unfinished = (np.flatnonzero(np.abs(state - end).max(1) > 1) for end in state[[0, -1]])
    if not (len(left) and len(unfinished)):
        return None
    first, last = sorted((int(left[0]) - 1, int(unfinished[-1]) + 1))
    return first, last


def _first(flags: np.ndarray, offset: int) -> int | None:
    return offset + int(flags.argmax()) if flags.any() else None
