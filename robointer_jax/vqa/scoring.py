"""Scores answers, strictly: one that is missing, empty or malformed is wrong, and their share is reported."""

import collections
import json
import math
from collections.abc import Container, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from robointer_jax import boxes
from robointer_jax.vqa import answers, metrics
from robointer_jax.vqa.reader import Item
from robointer_jax.vqa.tasks import TASKS, Kind
from visuomotor.errors import UserError
from visuomotor.files import parse_json

METRICS = ("accuracy", "iou", "rmse", "dtw", "bleu", "malformed", "questions")
_ENOUGH_OVERLAP = 0.1


def score_vqa(items: Iterable[Item], given: Mapping[str, str]) -> dict[str, dict[str, float]]:
    """A row for each task, then one for each kind of answer. `given` is by an item's `id`, or by `TASK:ID`."""
    found: dict[str, list[dict[str, float]]] = collections.defaultdict(list)
    owners, used = dict[str, str](), set[str]()
    for item in items:
        key = full if (full := f"{item.task.name}:{item.id}") in given else item.id
        if key in given and owners.setdefault(key, item.task.name) != item.task.name:
            raise UserError(f"Several tasks have a question {item.id}. Give each answer's `task` too.")
        used.add(key)
        scores = score(item, given.get(key, ""))
        for row in (item.task.name, f"all {item.task.kind}"):
            found[row].append(scores)
    require_asked(given, used)
    return {row: means(found[row]) for row in (*TASKS, *(f"all {kind}" for kind in Kind)) if row in found}


def require_asked(given: Iterable[str], asked: Container[str]) -> None:
    if strays := [key for key in given if key not in asked]:
        raise UserError(f"{len(strays):,} answers are to no question of this split, such as {strays[0]!r:.200}.")


def means(scores: Sequence[dict[str, float]]) -> dict[str, float]:
    """Each metric over the questions that have it."""
    values = {name: [one[name] for one in scores if name in one] for name in METRICS}
    return {name: float(np.mean(some)) for name, some in values.items() if some} | {"questions": len(scores)}


def score(item: Item, answer: str) -> dict[str, float]:
    said = answers.parse(item.task, answer)
    return compare(
        item.task.kind, said * item.pixels_per_unit if isinstance(said, np.ndarray) else said, item.truth, item.size
    )


def compare(kind: Kind, said: Any, truth: Any, size: tuple[int, int] | None) -> dict[str, float]:
    """In pixels. Each point of an answer that is missing is taken to be the image's diagonal away."""
    is_given = said is not None
    if kind == Kind.BOX:
        iou = (1.0 if np.array_equal(said, truth) else float(boxes.iou(said, truth))) if is_given else 0.0
        found = {"accuracy": float(iou > _ENOUGH_OVERLAP), "iou": iou}
    elif kind == Kind.POINTS:
        found = {"rmse": metrics.points_rmse(said if is_given else truth + size, truth)}
    elif kind == Kind.TRACE:
        found = {"dtw": metrics.dtw(said, truth) if is_given else len(truth) * math.hypot(*size or ())}
    elif kind == Kind.TEXT:
        found = {"bleu": 100 * metrics.bleu(said, truth) if is_given else 0.0}
    else:
        found = {"accuracy": float(said == truth)}
    return found | {"malformed": float(not is_given)}


def answer_rows(path: Path) -> list[tuple[str, dict[str, Any]]]:
    """Each with its place: JSON lines or a JSON list, of objects with an `id`, and an `answer` or `pred`."""
    data = path.read_text(encoding="utf-8-sig", errors="replace")
    if data.lstrip().startswith("["):
        rows = [
            (f"Item {n} of {path}", row) for n, row in enumerate(parse_json(f'{{"": {data}}}'.encode(), path)[""], 1)
        ]
    else:
        lines = ((f"Line {n} of {path}", line) for n, line in enumerate(data.split("\n"), 1) if line.strip())
        rows = [(place, parse_json(line.encode(), place)) for place, line in lines]
    for place, row in rows:
        if not (isinstance(row, dict) and "id" in row and {"answer", "pred"} & set(row)):
            raise UserError(f'{place} should be like {{"id": "...", "answer": "..."}}.')
    return rows


def read_answers(path: Path) -> dict[str, str]:
    given: dict[str, str] = {}
    for place, row in answer_rows(path):
        key, answer = str(row["id"]), row.get("answer", row.get("pred"))
        key = f"{row['task']}:{key}" if str(row.get("task")) in TASKS else key
        text = answer if isinstance(answer, str) else "" if answer is None else json.dumps(answer)
        if given.setdefault(key, text) != text:
            raise UserError(f"{place} answers {key:.200} a second time, and differently. Keep one.")
    if not given:
        raise UserError(f"{path} holds no answer.")
    return given
