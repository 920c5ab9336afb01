"""Every task's questions about a set of annotations, one episode at a time."""

import contextlib
import dataclasses
import random
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from robointer_jax.annotation import Annotation, Clip, Grade, unknown
from robointer_jax.opening import Annotations
from robointer_jax.settings import Asking
from robointer_jax.vqa import geometric, planning
from robointer_jax.vqa.question import Panel, Question, Sighting, Subject, Unaskable
from robointer_jax.vqa.tasks import TASKS, Task
from visuomotor.files import digest

TRAIN, VAL = SPLITS = ("train", "val")
GENERATORS = geometric.GENERATORS | planning.GENERATORS
_SURVEYED = 500  # Episodes, for wrong options.
_DRAWS = 3  # For each question that is wanted.


class Asked(NamedTuple):
    number: int
    annotation: Annotation
    split: str
    questions: list[tuple[Task, int, Question]]  # Each with its number within the task.


def split_of(annotation: Annotation, val_fraction: float) -> str:
    """By a hash of the trajectory, so that its cameras agree, and no other episode moves it."""
    return VAL if place_of(annotation) < val_fraction else TRAIN


def place_of(annotation: Annotation) -> float:
    """It is held out under any larger fraction."""
    return -1.0 if annotation.held_out else int(digest(annotation.trajectory)[:12], 16) / 16**12


def ask(annotations: Annotations, settings: Asking, filmed: bool) -> Iterator[Asked]:
    """With `filmed`, only of the episodes whose frames are at hand."""
    others = _survey(annotations, settings, filmed)
    for number, annotation in annotations.numbered(range(len(annotations)), filmed):
        split, rng = split_of(annotation, settings.val_fraction), random.Random(f"{settings.seed}/{annotation.name}")
        subject = Subject(number, _graded(annotation, settings), *others[split], rng)
        questions = [(task, *one) for task in TASKS.values() for one in enumerate(_distinct(subject, task, settings))]
        yield Asked(number, annotation, split, questions)


def _distinct(subject: Subject, task: Task, settings: Asking) -> Iterator[Question]:
    """No two show the same frames of the episode."""
    seen: set[Any] = set()
    for _ in range(_DRAWS * settings.per_episode):
        try:
            question = GENERATORS[task.name](subject)
        except Unaskable:
            continue
        own = (panel.frame for picture in question.pictures for panel in picture if panel.episode == subject.number)
        if (frames := frozenset(own)) not in seen:
            seen.add(frames)
            yield question
            if len(seen) == settings.per_episode:
                return


def _survey(annotations: Annotations, settings: Asking, filmed: bool) -> dict[str, tuple[list[Sighting], list[str]]]:
    """The clips of a sample of episodes. Each split has its own, so that no held-out frame is trained on."""
    order = np.random.default_rng(settings.seed).permutation(len(annotations))
    found = {split: (list[Sighting](), list[str]()) for split in SPLITS}
    for _, (number, whole) in zip(
        range(_SURVEYED), annotations.numbered(map(int, order), filmed, quiet=True), strict=False
    ):
        annotation = _graded(whole, settings)
        sightings, routes = found[split_of(annotation, settings.val_fraction)]
        subject, drawn = Subject(number, annotation, (), (), random.Random(f"{settings.seed}/{number}")), []
        for _ in range(_DRAWS * settings.per_episode):
            with contextlib.suppress(Unaskable):
                drawn.append(geometric.named_route(subject)[2])
        routes += drawn[: settings.per_episode]
        sightings += [
            Sighting(Panel(number, (clip.start + clip.end) // 2), annotation.instruction, clip.subtask, clip.skill)
            for clip in annotation.clips or [Clip(0, len(annotation) - 1)]
        ]
    return found


def _graded(annotation: Annotation, settings: Asking) -> Annotation:
    """Without the fields whose grade is too low."""
    if settings.grade == "any":
        return annotation

    def kept(field: str, value: Any, blank: Any = None) -> Any:
        return value if annotation.grades.get(field) == Grade.PRIMARY else blank

    return dataclasses.replace(
        annotation,
        instruction=kept("instruction", annotation.instruction, ""),
        object_boxes=kept("object_box", annotation.object_boxes, unknown(len(annotation), 2, 2)),
        gripper_boxes=kept("gripper_box", annotation.gripper_boxes, unknown(len(annotation), 2, 2)),
        path=kept("trace", annotation.path, unknown(len(annotation), 2)),
        clips=tuple(
            Clip(start, end, kept("subtask", subtask, ""), kept("skill", skill), kept("placement", placement), done)
            for start, end, subtask, skill, placement, done in annotation.clips
        ),
        contacts=tuple(
            contact._replace(
                points=kept("contact_points", contact.points),
                key_points=kept("contact_points", contact.key_points),
                box=kept("affordance_box", contact.box),
            )
            for contact in kept("contact_frame", annotation.contacts, ())
        ),
    )
