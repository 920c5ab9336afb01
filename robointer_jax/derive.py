"""An annotation from its sheet: the placement, the affordance and the grasp follow from clips, contacts and tracks."""

from collections.abc import Callable, Iterator

import numpy as np
from jaxtyping import Float

from robointer_jax import boxes
from robointer_jax.annotation import FIELDS, KEY_POINTS, Annotation, Boxes, Clip, Contact, Grade, known, unknown
from robointer_jax.masks import Masks
from robointer_jax.sheet import GRIPPER, Cut, Sheet

KeyPoints = Float[np.ndarray, "frames 6 2"]

_LEAST_OVERLAP = 0.1  # Of the smaller box, below which the gripper has missed the object.
_MOST_ELONGATED = 3  # A longer object need not be held near its middle.
_TRACKED = frozenset({"masks", "object_box", "placement"})


def annotation_of(sheet: Sheet, read_masks: Callable[[], Masks] | None = None) -> Annotation:
    marks, tracked, object_boxes = sheet.marks, sheet.tracked, unknown(sheet.length, 2, 2)
    for cut in marks.clips:
        if cut.object in tracked:
            object_boxes[cut.start : cut.end + 1] = tracked[cut.object].boxes[cut.start : cut.end + 1]
    key_points, gripper_boxes = _gripper(sheet, object_boxes)
    is_drafted = any(cut.model_labelled and cut.subtask for cut in marks.clips)
    return Annotation(
        sheet.name,
        sheet.trajectory,
        sheet.size,
        object_boxes,
        gripper_boxes,
        key_points[:, 0],
        marks.instruction,
        tuple(_clip(cut, object_boxes) for cut in marks.clips),
        tuple(_contacts(sheet, key_points, gripper_boxes)),
        sheet.active,
        dict.fromkeys(FIELDS, Grade.PRIMARY if marks.verdict == "accepted" else Grade.SECONDARY),
        (_TRACKED if tracked and not sheet.exact else frozenset()) | ({"subtask"} if is_drafted else set()),
        sheet.held_out,
        sheet.film_id,
        read_masks if tracked else None,
    )


def _clip(cut: Cut, object_boxes: Boxes) -> Clip:
    placement = known(object_boxes[cut.end]) if cut.finished else None
    return Clip(cut.start, cut.end, cut.subtask, cut.skill, placement, cut.finished)


def _gripper(sheet: Sheet, object_boxes: Boxes) -> tuple[KeyPoints, Boxes]:
    """Points outside the image are unknown, and a box is cut to it."""
    if not (hand := sheet.hand) or hand.stamp != sheet.marks.stamp(GRIPPER):
        return unknown(sheet.length, len(KEY_POINTS), 2), unknown(sheet.length, 2, 2)
    contacts = [cut.contact for cut in sheet.marks.clips if cut.contact is not None and hand.snaps]
    shift = position_fix(hand.key_points[contacts, 0], hand.boxes[contacts], object_boxes[contacts], sheet.size)
    points, cut_boxes = hand.key_points + shift, (hand.boxes + shift).clip(0, 1)
    points[~boxes.in_image(points)], cut_boxes[~(boxes.area(cut_boxes) > 0)] = np.nan, np.nan
    return points, cut_boxes


def position_fix(
    tool_points: Float[np.ndarray, "contacts 2"], grippers: Boxes, objects: Boxes, size: tuple[int, int]
) -> Float[np.ndarray, " 2"]:
    """The shift that puts the gripper on the object at the first contact that can be judged, if it misses there."""
    for point, gripper, thing in zip(tool_points, grippers, objects, strict=True):
        sides = boxes.sides(thing) * size
        if known(np.r_[point, gripper.ravel(), sides]) is not None and sides.max() <= _MOST_ELONGATED * sides.min():
            misses = boxes.overlap(gripper, thing) < _LEAST_OVERLAP * min(boxes.area(gripper), boxes.area(thing))
            return (thing.mean(0) - point) * misses
    return np.zeros(2)


def _contacts(sheet: Sheet, key_points: KeyPoints, gripper_boxes: Boxes) -> Iterator[Contact]:
    """An interaction runs from its contact's clip through the adjoining clips that keep to its object."""
    cuts = sheet.marks.clips
    for number, cut in enumerate(cuts):
        if (frame := cut.contact) is None:
            continue
        end = cut.end
        for later in cuts[number + 1 :]:
            if (later.start, later.object, later.contact) != (end + 1, cut.object, None):
                break
            end = later.end
        points, pose = key_points[frame], None if sheet.poses is None else known(sheet.poses[frame])
        yield Contact(cut.start, end, frame, known(points[-2:]), known(gripper_boxes[frame]), pose, known(points))
