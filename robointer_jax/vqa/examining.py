"""`visuomotor score`: any benchmark's rows, from a file of answers that a model may first write."""

import functools
import itertools
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from robointer_jax.vqa import others, scoring
from robointer_jax.vqa.coordinates import ORIGIN
from robointer_jax.vqa.reader import is_vqa, read_vqa
from visuomotor.data.images import Image, read_image
from visuomotor.errors import UserError
from visuomotor.files import write_text
from visuomotor.progress import progress

Asked = tuple[dict[str, str], str, Callable[[], list[Image]]]  # What names a question, its prompt and its pictures.


def examine(folder: Path, file: Path, split: str, form: str, model: str) -> dict[str, dict[str, float]]:
    if model:
        form = _answer(folder, file, split, form, model)
    written = {row["form"] for _, row in scoring.answer_rows(file) if isinstance(row.get("form"), str)}
    if len(forms := written | ({form} - {""})) > 1:
        raise UserError(f"The coordinates in {file} cannot be both {' and '.join(sorted(forms))}. Leave --form out.")
    form, given = next(iter(forms), ORIGIN), scoring.read_answers(file)
    if is_vqa(folder):
        return scoring.score_vqa(read_vqa(folder, split or "val", form), given)
    return others.score_benchmark(others.read_benchmark(folder, split, form), given)


def _questions(folder: Path, split: str, form: str) -> Iterator[Asked]:
    if not is_vqa(folder):
        return (({"id": one.id}, one.prompt, one.images) for one in others.read_benchmark(folder, split, form))
    return (
        ({"id": item.id, "task": item.task.name}, item.prompt, functools.partial(list, map(read_image, item.images)))
        for item in read_vqa(folder, split or "val", form)
    )


def _answer(folder: Path, file: Path, split: str, form: str, name: str) -> str:
    """Adds the answers that the file lacks, and returns their form."""
    from robointer_jax.planner.examples import interleaved
    from robointer_jax.planner.inference import AT_ONCE, Planner
    from robointer_jax.planner.model import open_model

    model = open_model(name)
    mark = {"model": model.fingerprint, "form": form or model.habits.form, "questions": f"{folder.name}/{split}"}
    rows: list[dict[str, Any]] = [row for _, row in scoring.answer_rows(file)] if file.exists() else []
    if any(row | mark != row for row in rows):
        raise UserError(f"{file} holds the answers of another model, or to other questions. Choose a new file.")
    done, asked = (
        {(row["id"], row.get("task")) for row in rows},
        functools.partial(_questions, folder, split, mark["form"]),
    )
    left = (one for one in asked() if (one[0]["id"], one[0].get("task")) not in done)
    planner = functools.cache(lambda: Planner(model))
    with progress("Answering", sum(1 for _ in asked()), "questions", len(rows)) as advance:
        while some := list(itertools.islice(left, AT_ONCE)):
            texts = planner().answers([interleaved(prompt, pictures()) for _, prompt, pictures in some])
            rows += [names | {"answer": text} | mark for (names, _, _), text in zip(some, texts, strict=True)]
            write_text(file, "".join(json.dumps(row) + "\n" for row in rows))
            advance(len(some))
    return mark["form"]
