"""Writes questions in the layout of RoboInter-VQA's release."""

import collections
import contextlib
import dataclasses
import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any

from robointer_jax.opening import Annotations
from robointer_jax.outputs import claim_output, forget_receipts
from robointer_jax.settings import Asking
from robointer_jax.vqa import generating
from robointer_jax.vqa.coordinates import FORMS, ORIGIN, Space
from robointer_jax.vqa.pictures import Painter, Sitting, file_name
from robointer_jax.vqa.question import Picture, Question
from robointer_jax.vqa.tasks import GENERATION, PLANNING, TASKS, Kind, Task
from visuomotor.data.images import smart_size
from visuomotor.errors import UserError
from visuomotor.files import write_json
from visuomotor.progress import progress
from visuomotor.settings import validate
from visuomotor.storage import PathLike, local_path
from visuomotor.workers import in_order, worker_count

VERSION = 1
DESCRIPTION = "vqa.json"
_SHAPES = {Kind.BOX: "[[x1, y1], [x2, y2]]", Kind.POINTS: "[[x1, y1], [x2, y2]]", Kind.TRACE: "[[x1, y1], ...]"}
_PLACEHOLDER = re.compile("<(image|video)>")


def write_vqa(annotations: Annotations, path: PathLike, images: bool = True, **settings: Any) -> dict[str, Any]:
    """Fills a new folder, and returns what its vqa.json says. `settings` are the command's options."""
    asking, folder = validate(Asking, settings), local_path(path)
    if (folder / DESCRIPTION).exists():
        raise UserError(f"{folder} holds questions already. Choose a new folder.")
    painter, source = Painter(annotations, folder) if images else None, re.sub(r"[^\w-]+", "_", annotations.name)
    counts, labelled = {split: collections.Counter[str]() for split in generating.SPLITS}, set[str]()

    def listed(lists: _Lists, asked: generating.Asked) -> Sitting:
        """Writes an episode's records, and returns the pictures that they name."""
        files: dict[str, Picture] = {}
        for task, count, question in asked.questions:
            within = f"{task.folder}/image/{asked.split}/{source}/{asked.number // 1000:03d}"
            names = [f"{within}/{file_name(asked.number, picture)}" for picture in question.pictures]
            files.update(zip(names, question.pictures, strict=True))
            identity = {"id": f"{source}/{asked.annotation.name}/{task.name}/{count}"}
            for form in FORMS if task.folder == GENERATION else (ORIGIN,):
                record = _record(task, question, form, asked.annotation.size, names)
                lists.add(_list_name(task, asked.split, source, form), identity | record)
            counts[asked.split][task.name] += 1
        labelled.update(asked.annotation.model_labelled)
        return Sitting(asked.number, asked.annotation, files)

    with claim_output(folder, "vqa"):
        for stale in folder.glob("*/meta"):
            shutil.rmtree(stale)
        with (
            _Lists(folder) as lists,
            progress("Asking", len(annotations), "episodes") as advance,
            ThreadPoolExecutor(worker_count(0)) as pool,
        ):
            sittings = (listed(lists, asked) for asked in generating.ask(annotations, asking, filmed=images))
            for _ in in_order(pool, painter.write, sittings) if painter else sittings:
                advance()
        if not any(counts.values()):
            raise UserError(
                f"No question can be asked about {annotations.path}. `visuomotor annotations` shows what it has."
            )
        questions = {task: {split: counts[split][task] for split in counts} for task in TASKS}
        description = {"version": VERSION, "source": source, "images": images, "settings": dataclasses.asdict(asking)}
        description |= {"model_labelled": sorted(labelled), "questions": questions}
        write_json(folder / DESCRIPTION, description)
        forget_receipts(folder)
    return description


def _list_name(task: Task, split: str, source: str, form: str) -> str:
    within = f"{task.folder}/meta/{split}" + (f"/{source}" if split == generating.TRAIN else "")
    if task.folder == PLANNING:
        return f"{within}{f'/{task.kind}' * (split == generating.VAL)}/task_planning.json"
    return (
        f"{within}/{form}_format/{source}_{task.name}.json"
        if task.folder == GENERATION
        else f"{within}/{task.name}.json"
    )


def _record(task: Task, question: Question, form: str, size: tuple[int, int], images: list[str]) -> dict[str, Any]:
    """Trainers put a picture at each placeholder, so none may come from the data's text."""
    text, answer = _PLACEHOLDER.sub(r"(\1)", question.text), question.answer
    if isinstance(answer, str):
        answer = truth = _PLACEHOLDER.sub(r"(\1)", answer)
    else:
        space = Space.of(form, size)
        text += "" if question.start is None else f" {space.written(question.start)[1:-1]}."
        units = "fractions of the image" if space.decimals else "pixels"
        text += f' Answer as {{"{task.key}": {_SHAPES[task.kind]}}}, in {units}.'
        truth = space.written(answer, task.kind == Kind.BOX)
        answer = f'{{"{task.key}": {truth}}}'
    width, height = (2 * side if len(question.pictures[0]) > 1 else side for side in size)
    new_width, new_height = smart_size(width, height)
    return {
        "task": task.name,
        "conversations": [
            {"from": "human", "value": "<image>\n" * len(images) + text},
            {"from": "gpt", "value": answer},
        ],
        "images": images if task.folder == PLANNING else images[0],
        "gt": truth,
        "h": height,
        "w": width,
        "new_h": new_height,
        "new_w": new_width,
    }


class _Lists(contextlib.ExitStack):
    """JSON lists that grow a record at a time. One that is cut short is no valid JSON, so it cannot pass for whole."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder, self._files = folder, dict[str, IO[str]]()

    def add(self, name: str, record: dict[str, Any]) -> None:
        if is_first := name not in self._files:
            (self._folder / name).parent.mkdir(parents=True, exist_ok=True)
            self._files[name] = self.enter_context((self._folder / name).open("w", encoding="utf-8"))
            self.push(lambda failure, *_: None if failure else self._files[name].write("\n]\n") < 0)
        self._files[name].write(("[\n" if is_first else ",\n") + json.dumps(record))
