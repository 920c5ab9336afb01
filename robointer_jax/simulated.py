"""Exact annotations of Meta-World's demonstrations, which `visuomotor record` writes beside its shards."""

from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Bool, Float

from robointer_jax.annotation import Skill
from robointer_jax.boxes import box_of
from robointer_jax.camera import Camera, with_angles
from robointer_jax.formats.folder import BESIDE_THE_SHARDS, Folder
from robointer_jax.masks import Masks, write_masks
from robointer_jax.sheet import GRIPPER, Cut, Hand, Marks, Sheet, Track
from visuomotor.files import write_json
from visuomotor.sim import truth as simulator
from visuomotor.sim.metaworld import Demonstration

_LIFTED = 0.02  # Metres by which an object has moved when its pick ends.
_LASTING = 10  # Frames.
# Which of the simulator's objects a task is about, where that is not its first.
_OBJECTS = {"reach": None, "reach-wall": None, "coffee-button": 1}

# Tasks that carry an object: what it is, where it goes, and the skill and the subtask that follow.
_CARRYING = {
    "assembly": ("ring", "peg", Skill.INSERT, "insert the peg into the ring"),
    "basketball": ("ball", "hoop", Skill.PLACE, "place the ball in the hoop"),
    "bin-picking": ("cube", "other bin", Skill.PLACE, "place the cube in the other bin"),
    "box-close": ("lid", "box", Skill.PLACE, "place the lid on the box"),
    "hammer": ("hammer", "nail", Skill.STRIKE, "strike the nail with the hammer"),
    "hand-insert": ("block", "hole", Skill.INSERT, "insert the block into the hole"),
    "peg-insert-side": ("peg", "hole", Skill.INSERT, "insert the peg into the hole"),
    "pick-out-of-hole": ("block", "goal", Skill.PLACE, "place the block at the goal"),
    "pick-place": ("puck", "goal", Skill.PLACE, "place the puck at the goal"),
    "pick-place-wall": ("puck", "goal behind the wall", Skill.PLACE, "place the puck at the goal"),
    "shelf-place": ("block", "shelf", Skill.PLACE, "place the block on the shelf"),
    "stick-pull": ("stick", "thermos", Skill.PULL, "pull the thermos with the stick"),
    "stick-push": ("stick", "thermos", Skill.PUSH, "push the thermos with the stick"),
}
# The other tasks are one skill each, which is their subtask's first word.
_SINGLE = {
    "button-press": "press the button from the front",
    "button-press-topdown": "press the button from above",
    "button-press-topdown-wall": "press the button behind the wall from above",
    "button-press-wall": "press the button behind the wall from the front",
    "coffee-button": "press the button on the coffee machine",
    "coffee-pull": "pull the mug away from the coffee machine",
    "coffee-push": "push the mug under the coffee machine",
    "dial-turn": "twist the dial half way round",
    "disassemble": "pull the ring off the peg",
    "door-close": "push the door shut",
    "door-lock": "twist the lock shut",
    "door-open": "pull the door open",
    "door-unlock": "twist the lock open",
    "drawer-close": "push the drawer shut",
    "drawer-open": "pull the drawer open",
    "faucet-close": "twist the faucet shut",
    "faucet-open": "twist the faucet open",
    "handle-press": "press the handle down from the front",
    "handle-press-side": "press the handle down from the side",
    "handle-pull": "pull the handle up from the front",
    "handle-pull-side": "pull the handle up from the side",
    "lever-pull": "pull the lever up",
    "peg-unplug-side": "pull the peg out of its socket",
    "plate-slide": "slide the plate forward into the goal",
    "plate-slide-back": "slide the plate back out of the goal",
    "plate-slide-back-side": "slide the plate sideways out of the goal",
    "plate-slide-side": "slide the plate sideways into the goal",
    "push": "push the puck to the goal",
    "push-back": "pull the block back to the goal",
    "push-wall": "push the puck round the wall to the goal",
    "reach": "reach the goal",
    "reach-wall": "reach the goal behind the wall",
    "soccer": "push the ball into the goal",
    "sweep": "slide the block to the side of the table",
    "sweep-into": "slide the block into the hole",
    "window-close": "slide the window shut",
    "window-open": "slide the window open",
}


def tasks_with_objects(carried: bool = False) -> list[str]:
    """Those of Meta-World's tasks that have an object, or only those that carry it."""
    return sorted(task for task in [*_CARRYING, *([] if carried else _SINGLE)] if _OBJECTS.get(task, 0) is not None)


def write_exact(dataset: Path, number: int, demonstration: Demonstration) -> None:
    """Adds an episode to the annotations in a dataset's version folder."""
    folder, truth = Folder(dataset / BESIDE_THE_SHARDS), demonstration.truth
    assert truth
    size = truth.segments.shape[2], truth.segments.shape[1]
    cameras = [Camera.from_pixels(*view, size) for view in zip(truth.intrinsics, truth.camera_pose, strict=True)]
    roots, tips = truth.fingers[:, :, 0], truth.fingers[:, :, 1]
    key_points = np.concatenate([tips.mean(1, keepdims=True), roots.mean(1, keepdims=True), roots, tips], axis=1)

    thing = _OBJECTS.get(demonstration.task, 0)
    *clips, last = _clips(demonstration.task, truth, thing, solved := demonstration.steps["success"])
    marks = Marks(
        instruction=demonstration.steps["language_instruction"],
        clips=(*clips, last.changed(finished=solved.any())),
        verdict="accepted",
    )
    masks = {} if thing is None else {1: Masks.of_one(truth.segments == thing)}
    sheet = Sheet(
        name=f"episode_{number:06d}",
        trajectory=demonstration.trajectory,
        exact=True,
        size=size,
        length=len(cameras),
        marks=marks,
        poses=with_angles(truth.hand_pose),
        hand=Hand(
            stamp=marks.stamp(GRIPPER),
            boxes=np.array(list(map(box_of, truth.segments == simulator.GRIPPER))),
            key_points=np.array(list(map(Camera.project, cameras, key_points))),
        ),
        objects={place: Track(stamp=marks.stamp(place), boxes=one.boxes()[0]) for place, one in masks.items()},
    )
    for place, one in masks.items():
        write_masks(folder.masks_file(sheet, place), one)
    folder.write(sheet)
    if number == 0:
        folder.describe(None, "image")
        if np.ptp(truth.camera_pose, axis=0).max() == 0:  # It does not ride on the hand.
            write_json(folder.path / "camera.json", cameras[0].as_json(size))


def grasp_frame(touches: Bool[np.ndarray, "frames 3"], places: Float[np.ndarray, "frames 3"]) -> int | None:
    """When both fingers first take a hold that lasts and moves the object. It may lapse for two frames at a time."""
    held = np.flatnonzero(touches[:, :2].all(1))
    holds = np.split(held, np.flatnonzero(np.diff(held) > 3) + 1)
    return next((int(hold[0]) for hold in holds if len(hold) >= _LASTING and _moved(places[hold]).any()), None)


def _clips(
    task: str, truth: simulator.Truth, thing: int | None, solved: Bool[np.ndarray, " frames"]
) -> tuple[Cut, ...]:
    last, grasp, contact = len(solved) - 1, None, None
    if thing is not None:
        grasp = grasp_frame(truth.touches[:, thing], truth.places[:, thing])
        contact = _first(truth.touches[:, thing].any(1)) if grasp is None else grasp
    if task not in _CARRYING:
        text = _SINGLE.get(task, task.replace("-", " "))
        skill = next((skill for skill in Skill if text.startswith(skill)), Skill.OTHER)
        return (
            Cut(start=0, end=last, subtask=text, skill=skill, object=None if thing is None else 1, contact=contact),
        )

    name, goal, *ending = _CARRYING[task]
    phases = [(Skill.PICK, f"pick up the {name}"), (Skill.TRANSFER, f"transfer the {name} to the {goal}"), ending]
    starts = [0]
    if grasp is not None and (lifted := _first(_moved(truth.places[grasp:, thing]))):
        starts.append(grasp + lifted)
        starts += [arrived] if (arrived := _first(solved) or 0) > starts[-1] else []
    return tuple(
        Cut(start=start, end=after - 1, subtask=text, skill=Skill(skill), contact=None if start else contact)
        for start, after, (skill, text) in zip(starts, [*starts[1:], last + 1], phases, strict=False)
    )


def _moved(places: Float[np.ndarray, "frames 3"]) -> Bool[np.ndarray, " frames"]:
    return np.linalg.norm(places - places[0], axis=1) > _LIFTED


def _first(flags: Bool[Any, " frames"]) -> int | None:
    return int(flags.argmax()) if flags.any() else None
