"""Questions about an episode's steps, most of which show eight frames of what has happened so far."""

import functools
from collections.abc import Callable

from robointer_jax.annotation import Clip
from robointer_jax.vqa.question import Panel, Picture, Question, Subject, Unaskable, decide, differ, sentence

FRAMES = 8
_MOST_STEPS_AHEAD = 5
_EARLY = 0.3  # The share of a clip within which it is surely not finished.


def _so_far(subject: Subject, last: int, first: int = 0) -> list[Picture]:
    least, most = subject.annotation.active or (first, last)
    first, last = (min(max(frame, least), most) for frame in (first, last))
    return [subject.picture(first + round(step * (last - first) / (FRAMES - 1))) for step in range(FRAMES)]


def _step(subject: Subject, least: int = 0, field: str = "subtask", finished: bool = False) -> tuple[int, Clip]:
    """One of the clips that have this field, from the number `least` on. It may have to be `finished`."""
    clips = enumerate(subject.annotation.clips)
    return subject.pick(
        [(n, clip) for n, clip in clips if n >= least and getattr(clip, field) and clip.finished >= finished]
    )


def _aim(subject: Subject) -> str:
    return f"The robot's goal is: {sentence(subject.goal)}"


def _steps(clips: tuple[Clip, ...]) -> str:
    if not all(clip.subtask for clip in clips):
        raise Unaskable
    return " ".join(f"{number}. {sentence(clip.subtask)}" for number, clip in enumerate(clips, 1))


def _other_subtasks(subject: Subject, right: str, count: int = 3) -> list[str]:
    """About half are the episode's own, which the goal alone does not rule out."""

    def draw() -> str | None:
        return subject.pick(subject.pick([subject.annotation.clips, subject.others])).subtask or None  # type: ignore[attr-defined]

    return subject.wrong(draw, differ, right, count)


def selection(subject: Subject, field: str, is_past: bool) -> Question:
    _, clip = _step(subject, field=field, finished=is_past)
    if field == "subtask":
        what, right, wrong = "step", clip.subtask, _other_subtasks(subject, clip.subtask)
    else:  # Skills that the data lacks would give themselves away.
        what, right = "skill", str(clip.skill)
        wrong = subject.wrong(lambda: subject.pick(subject.others).skill, differ, right)
    if is_past:
        return subject.choose_text(
            _so_far(subject, clip.end), f"Which {what} has the robot just finished?", right, wrong
        )
    if len(subject.annotation.clips) == 1:  # The goal would be the answer.
        raise Unaskable
    return subject.choose_text(_so_far(subject, clip.start), f"{_aim(subject)} Which {what} comes next?", right, wrong)


def scene(subject: Subject) -> Question:
    goal, clip = subject.goal, subject.pick(subject.spans)
    right = Panel(subject.number, (clip.start + clip.end) // 2), goal

    def draw() -> tuple[Panel, str] | None:
        return (other.panel, other.instruction) if (other := subject.pick(subject.others)).instruction else None

    wrong = subject.wrong(draw, lambda first, second: differ(first[1], second[1]), right)
    return subject.choose_panel(
        f"{_aim(subject)} Which picture shows it working on that?", right[0], [one[0] for one in wrong]
    )


def stage(subject: Subject) -> Question:
    """The wrong pictures are of the episode's other steps, and of other episodes where it has too few."""
    _, clip = _step(subject)

    def sighted(one: Clip) -> tuple[Panel, str]:
        return Panel(subject.number, (one.start + one.end) // 2), one.subtask

    own = [sighted(one) for one in subject.annotation.clips if one.subtask]
    subject.rng.shuffle(own)

    def draw() -> tuple[Panel, str] | None:
        if own:
            return own.pop()
        return (other.panel, other.subtask) if (other := subject.pick(subject.others)).subtask else None

    wrong = subject.wrong(draw, lambda first, second: differ(first[1], second[1]), sighted(clip))
    text = f"Which picture shows this step under way: {sentence(clip.subtask)}"
    return subject.choose_panel(text, sighted(clip)[0], [one[0] for one in wrong])


def success(subject: Subject, is_so: bool) -> Question:
    _, clip = _step(subject, finished=True)
    if clip.end - clip.start < 2:
        raise Unaskable
    last = clip.end if is_so else clip.start + int(subject.rng.uniform(0.5, 1) * _EARLY * (clip.end - clip.start))
    text = f"The step is: {sentence(clip.subtask)} Has the robot finished it?"
    return decide(_so_far(subject, last, clip.start), text, is_so)


def can_do(subject: Subject, is_so: bool) -> Question:
    _, clip = _step(subject)
    step = clip.subtask if is_so else _other_subtasks(subject, clip.subtask, 1)[0]
    return decide(_so_far(subject, clip.start), f"The step is: {sentence(step)} Is that the one to take now?", is_so)


def next_step(subject: Subject, with_context: bool) -> Question:
    number, clip = _step(subject, int(with_context))
    done = f" These steps are done: {_steps(subject.annotation.clips[:number])}" if with_context else ""
    return Question(_so_far(subject, clip.start), f"{_aim(subject)}{done} What is its next step?", clip.subtask)


def remaining_steps(subject: Subject) -> Question:
    number, clip = _step(subject)
    text = f"{_aim(subject)} List the steps that remain, {_MOST_STEPS_AHEAD} at the most."
    return Question(_so_far(subject, clip.start), text, _steps(subject.annotation.clips[number:][:_MOST_STEPS_AHEAD]))


def affordance(subject: Subject) -> Question:
    _, clip = _step(subject)
    return Question(_so_far(subject, clip.start), "Which step can the robot take now?", clip.subtask)


def prediction(subject: Subject) -> Question:
    number, clip = _step(subject, 1)
    if not (before := subject.annotation.clips[number - 1]).subtask:
        raise Unaskable
    text = f"The robot is about to do this: {sentence(before.subtask)} Which step will follow it?"
    return Question(_so_far(subject, before.start), text, clip.subtask)


def description(subject: Subject) -> Question:
    _, clip = _step(subject, finished=True)
    return Question(_so_far(subject, clip.end), "Which step has the robot just finished?", clip.subtask)


GENERATORS: dict[str, Callable[[Subject], Question]] = {
    "Scene_Understanding": scene,
    "Past_Multi_task_Selection": functools.partial(selection, field="subtask", is_past=True),
    "Future_Multi_task_Selection": functools.partial(selection, field="subtask", is_past=False),
    "Past_Primitive_Selection": functools.partial(selection, field="skill", is_past=True),
    "Future_Primitive_Selection": functools.partial(selection, field="skill", is_past=False),
    "Temporal_Understanding": stage,
    "Success_Positive_Task": functools.partial(success, is_so=True),
    "Success_Negative_Task": functools.partial(success, is_so=False),
    "Discriminative_Affordance_Positive_Task": functools.partial(can_do, is_so=True),
    "Discriminative_Affordance_Negative_Task": functools.partial(can_do, is_so=False),
    "Planning_Task": functools.partial(next_step, with_context=False),
    "Planning_with_Context_Task": functools.partial(next_step, with_context=True),
    "Planning_Remaining_Steps_Task": remaining_steps,
    "Generative_Affordance_Task": affordance,
    "Future_Prediction_Task": prediction,
    "Past_Description_Task": description,
}
