"""What an answer says. Its wrapping may vary, but it must be one answer of its task's kind and nothing else."""

import re

import numpy as np
import pydantic

from robointer_jax.annotation import Points
from robointer_jax.vqa.tasks import Kind, Task

MAX_CHARACTERS, _MOST_POINTS, _FARTHEST = 10_000, 100, 1e6
_FENCE = re.compile(r"```(?:json)?(.*)```", re.DOTALL)
_LETTER = re.compile(r"\(?([A-D])(?:[.):]\s.*|[.):]?)|\(?([a-d])[.)]?")
_Point = tuple[float, float]
_Coordinates = list[_Point] | tuple[float, float, float, float]
_JSON = pydantic.TypeAdapter(dict[str, _Coordinates] | _Coordinates, config={"strict": True})


def parse(task: Task, answer: str) -> str | Points | None:
    """None if it is empty or malformed."""
    if len(answer) > MAX_CHARACTERS or not (text := " ".join(answer.split())):
        return None
    if task.kind == Kind.TEXT:
        return text
    if task.kind == Kind.DECIDE:
        return word if (word := text.removesuffix(".").capitalize()) in ("Yes", "No") else None
    if task.kind == Kind.CHOICE:
        return (match[1] or match[2].upper()) if (match := _LETTER.fullmatch(text)) else None
    try:
        value = _JSON.validate_json(fenced[1] if (fenced := _FENCE.fullmatch(text)) else text)
    except pydantic.ValidationError:
        return None
    if isinstance(value, dict):  # A task without a key takes an answer's only one.
        value = value.get(task.key or "".join(value), [])
    points = np.reshape(value, (-1, 2)).astype(float)
    is_whole = 1 <= len(points) <= _MOST_POINTS if task.kind == Kind.TRACE else len(points) == 2
    is_ordered = task.kind != Kind.BOX or (is_whole and (points[0] <= points[1]).all())
    return points if is_whole and is_ordered and (np.abs(points) < _FARTHEST).all() else None
