"""Questions about places and paths in one frame.

A wrong option is the right one moved or turned, so nothing but the scene tells them apart.
"""

import functools
import math
from collections.abc import Callable

import numpy as np

from robointer_jax import boxes
from robointer_jax.annotation import TRACE_POINTS, Box, Boxes, Contact, Points
from robointer_jax.vqa.question import Mark, Question, Subject, Unaskable, decide, differ

_PURPLE, _ORANGE = (170, 60, 255), (255, 140, 0)
_ARROWS = {"red": (255, 30, 30), "green": (0, 220, 0), "blue": (40, 110, 255), "yellow": (255, 230, 0)}
_SHORTEST_PATH, _ARROW, _FORKS_APART = 0.08, 0.15, 0.08  # In the image's shorter side.
_UNSURE = 3  # Frames before a contact in which the gripper may seem to touch.
_HOLDING = 10  # Frames after it in which it surely still does.
_AS_BOX = "as its top left and bottom right corners"


def _has_area(some: Boxes) -> np.ndarray:
    return boxes.area(some) > 0


def _asking(subject: Subject, frame: int, text: str, answer: Points | None, start: Points | None = None) -> Question:
    if answer is None:
        raise Unaskable
    return Question([subject.picture(frame)], f"{subject.aim(frame)} {text}", answer, start)


def _before_contact(subject: Subject) -> tuple[Contact, int]:
    contact = subject.pick(subject.annotation.contacts)
    return contact, subject.frame_in(contact.start, min(contact.frame, contact.end))


def current_box(subject: Subject) -> Question:
    frame = subject.frame_in(0, len(subject.annotation), _has_area(subject.annotation.object_boxes))
    return _asking(
        subject,
        frame,
        f"Give the box of the object that it works on, {_AS_BOX}.",
        subject.annotation.object_boxes[frame],
    )


def contact_box(subject: Subject) -> Question:
    contact, frame = _before_contact(subject)
    return _asking(
        subject, frame, f"Give the box that the gripper will fill when it meets the object, {_AS_BOX}.", contact.box
    )


def contact_points(subject: Subject) -> Question:
    contact, frame = _before_contact(subject)
    fingers = contact.points if contact.points is not None and len(contact.points) == 2 else None
    return _asking(subject, frame, "Give the two points at which its fingers will meet the object.", fingers)


def final_box(subject: Subject) -> Question:
    clip = subject.pick([clip for clip in subject.stated if clip.placement is not None])
    frame = subject.frame_in(clip.start, clip.end - 1)
    return _asking(subject, frame, f"Give the box of the object once that is done, {_AS_BOX}.", clip.placement)


def gripper_box(subject: Subject) -> Question:
    frame = subject.frame_in(0, len(subject.annotation), _has_area(subject.annotation.gripper_boxes))
    text = f"Give the box of the robot's gripper, {_AS_BOX}."
    return Question([subject.picture(frame)], text, subject.annotation.gripper_boxes[frame])


def _route(subject: Subject, share: float = 0.5) -> tuple[int, Points]:
    """A frame within the first `share` of a clip, and the gripper's path from there to the clip's end."""
    clip, path = subject.pick(subject.stated), subject.annotation.path
    frame = subject.frame_in(clip.start, clip.start + int(share * (clip.end - clip.start)), ~np.isnan(path[:, 0]))
    points = path[(frame + np.arange(TRACE_POINTS) * (clip.end - frame) / (TRACE_POINTS - 1)).round().astype(int)]
    if frame == clip.end or np.isnan(points).any():
        raise Unaskable
    return frame, points


def trace(subject: Subject, gives_start: bool) -> Question:
    frame, points = _route(subject)
    text = f"Give {TRACE_POINTS} points of the gripper's path from now until that is done."
    return _asking(subject, frame, text + " It starts at" * gives_start, points, points[:1] if gives_start else None)


def _square(subject: Subject) -> np.ndarray:
    """Turns fractions into units of the image's shorter side."""
    return np.divide(subject.annotation.size, min(subject.annotation.size))


def _turned(subject: Subject, points: Points, about: np.ndarray, angle: float) -> Points:
    cos, sin = math.cos(angle), math.sin(angle)
    return about + ((points - about) * (square := _square(subject))) @ [[cos, sin], [-sin, cos]] / square


def _elsewhere(subject: Subject, points: Points) -> Points:
    """Anywhere within the image."""
    low, high = points.min(0), points.max(0)
    return points - low + [subject.rng.random(), subject.rng.random()] * (1 - high + low)


def _quarter_turns(subject: Subject, points: Points) -> list[Points]:
    """About their first point. All must lie in the image, or a wrong one would give itself away."""
    turns = [_turned(subject, points, points[0], quarter * math.pi / 2) for quarter in (1, 2, 3)]
    if not boxes.in_image(np.array([points, *turns])).all():
        raise Unaskable
    subject.rng.shuffle(turns)
    return turns


def _visible_route(subject: Subject, share: float = 0.5) -> tuple[int, Points]:
    frame, points = _route(subject, share)
    if math.hypot(*(points[-1] - points[0]) * _square(subject)) < _SHORTEST_PATH:
        raise Unaskable
    return frame, points


def _choose_mark(subject: Subject, frame: int, text: str, marks: list[Mark]) -> Question:
    right, *wrong = (subject.picture(frame, mark)[0] for mark in marks)
    return subject.choose_panel(f"{subject.aim(frame)} {text}", right, wrong)


def _barely_overlap(first: Box, second: Box) -> bool:
    """For boxes of one size."""
    (width, height), (dx, dy) = (first[1] - first[0]).tolist(), np.abs(first[0] - second[0]).tolist()
    return max(width - dx, 0) * max(height - dy, 0) < 0.15 * width * height


def grounding_choice(subject: Subject) -> Question:
    frame = subject.frame_in(0, len(subject.annotation), _has_area(subject.annotation.object_boxes))
    right = subject.annotation.object_boxes[frame]
    wrong = subject.wrong(lambda: _elsewhere(subject, right), _barely_overlap, right)
    text = "In which picture is the purple box around the object that it works on?"
    return _choose_mark(subject, frame, text, [Mark("box", box, _PURPLE) for box in (right, *wrong)])


def grasp_choice(subject: Subject) -> Question:
    contact, frame = _before_contact(subject)
    if (right := contact.key_points) is None:
        right = _fork_of(contact)
    square = _square(subject)
    wrong = subject.wrong(
        lambda: _elsewhere(subject, right), lambda a, b: math.hypot(*(a[0] - b[0]) * square) > _FORKS_APART, right
    )
    text = "In which picture does the orange fork show how it will take hold of the object?"
    return _choose_mark(subject, frame, text, [Mark("fork", fork, _ORANGE) for fork in (right, *wrong)])


def _fork_of(contact: Contact) -> Points:
    """The release has no key points. Fingers then run from the contact points to the middle of the gripper's box."""
    if contact.box is None or contact.points is None or len(contact.points) != 2:
        raise Unaskable
    back = contact.box.mean(0) - (centre := contact.points.mean(0))
    return np.array([centre, centre + back, *(contact.points + back), *contact.points])


def contact_decision(subject: Subject) -> Question:
    """Both answers can be drawn for the same task, so its text does not tell."""
    contact = subject.pick(subject.annotation.contacts)
    clip = next((clip for clip in subject.spans if clip.start <= contact.frame <= clip.end), None)
    first, last = max(contact.start, clip.start if clip else 0), min(contact.end, clip.end if clip else contact.frame)
    before = subject.frame_in(first, contact.frame - 1 - _UNSURE)
    after = subject.frame_in(contact.frame, min(contact.frame + _HOLDING, last))
    frame = subject.pick([before, after])
    return decide(
        [subject.picture(frame)], f"{subject.aim(contact.frame)} Has the gripper met the object yet?", frame == after
    )


def trace_choice(subject: Subject) -> Question:
    frame, points = _visible_route(subject)
    routes = [Mark("route", route) for route in (points, *_quarter_turns(subject, points))]
    return _choose_mark(subject, frame, "Which picture shows the gripper's path, from green to red?", routes)


def direction_choice(subject: Subject) -> Question:
    frame, points = _visible_route(subject)
    moves = (points - points[0]) * _square(subject)
    heading = moves[(np.hypot(*moves.T) >= _SHORTEST_PATH).argmax()]
    right = np.array([points[0], points[0] + _ARROW * heading / math.hypot(*heading) / _square(subject)])
    arrows, colours = [right, *_quarter_turns(subject, right)], subject.rng.sample(list(_ARROWS), 4)
    marks = [Mark("arrow", ends, _ARROWS[name]) for name, ends in sorted(zip(colours, arrows, strict=True))]
    text = f"{subject.aim(frame)} Along which arrow does the gripper move next?"
    return subject.choose_text([subject.picture(frame, *marks)], text, colours[0], colours[1:])


def named_route(subject: Subject) -> tuple[int, Points, str]:
    frame, points = _visible_route(subject, share=0.25)
    if not (subtask := (clip := subject.annotation.clip_at(frame)) and clip.subtask):
        raise Unaskable
    return frame, points, subtask


def trace_meaning(subject: Subject) -> Question:
    frame, points, right = named_route(subject)
    wrong = subject.wrong(lambda: subject.pick(subject.routes), differ, right)
    text = "The gripper follows the drawn path from green to red. What is the robot doing?"
    return subject.choose_text([subject.picture(frame, Mark("route", points))], text, right, wrong)


GENERATORS: dict[str, Callable[[Subject], Question]] = {
    "current_box_qa": current_box,
    "contact_box_qa": contact_box,
    "contact_point_qa": contact_points,
    "final_box_qa": final_box,
    "gripper_det_qa": gripper_box,
    "grounding_choice": grounding_choice,
    "grasppose_choice": grasp_choice,
    "contact_decide": contact_decision,
    "traj_choice": trace_choice,
    "traj_direction_choice": direction_choice,
    "trajlang_choice": trace_meaning,
    "traj_qa": functools.partial(trace, gives_start=True),
    "traj_qa_wo_init_pos": functools.partial(trace, gives_start=False),
}
