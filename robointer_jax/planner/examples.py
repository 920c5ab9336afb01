"""What a planner trains on: the questions of a VQA folder, and the plans of annotated frames."""

import functools
import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from robointer_jax import annotated, plans
from robointer_jax.annotation import Annotation
from robointer_jax.planner.config import PlannerConfig
from robointer_jax.tables import Table, cached_table, stamp
from robointer_jax.vqa.reader import is_vqa, read_vqa
from robointer_jax.vqa.writer import DESCRIPTION
from visuomotor.backbones.vlm_views import resize
from visuomotor.data import frames
from visuomotor.data.dataset import Episode
from visuomotor.data.images import Image, opened_image, read_image
from visuomotor.data.sources import Paths, listed
from visuomotor.errors import UserError
from visuomotor.files import read_json
from visuomotor.storage import any_path

log = logging.getLogger(__name__)

PLACEHOLDER = "<image>"
# All of an example's pictures are taken at one size.
_COLUMNS = dict.fromkeys(("name", "prompt", "answer"), pa.large_string())
_COLUMNS |= dict.fromkeys(("pictures", "height", "width", "length"), pa.int64())


class Examples(NamedTuple):
    name: str
    path: Path
    table: Table
    train: np.ndarray
    held_out: np.ndarray  # A VQA folder's own are not in its table.
    source: annotated.Annotated | None

    @property
    def val_fraction(self) -> float | None:
        """Of a folder of `visuomotor vqa`."""
        return read_json(file)["settings"]["val_fraction"] if (file := self.path / DESCRIPTION).exists() else None

    def images(self, row: dict[str, Any]) -> list[Image]:
        if self.source:
            episode = self.source.dataset[row["episode"]]
            found = frames.CACHE.read(episode, self.source.camera, [row["frame"]], neighbours=False)
        else:
            found = [read_image(self.path / name) for name in row["images"]]
        size = row["height"], row["width"]
        return [image if image.shape[:2] == size else resize(image, size) for image in found]


def interleaved(prompt: str, pictures: Sequence[Any]) -> list[Any]:
    """The text's parts, with a picture at each placeholder; or the pictures first, unless they have one each."""
    first, *rest = re.split(f"{PLACEHOLDER}\n?", prompt)
    if len(rest) != len(pictures):
        return [*pictures, "".join([first, *rest])]
    parts = [first, *(part for pair in zip(pictures, rest, strict=True) for part in pair)]
    return [part for part in parts if not isinstance(part, str) or part]


def question_of(row: dict[str, Any], pictures: Sequence[Any] | None = None) -> list[Any]:
    """Without `pictures`, with their sizes in their place."""
    pictures = [(row["height"], row["width"])] * row["pictures"] if pictures is None else pictures
    return [*pictures, row["prompt"]] if "frame" in row else interleaved(row["prompt"], pictures)


def open_examples(data: Paths, config: PlannerConfig, form: str, seen: annotated.Seen) -> list[Examples]:
    """No plan of an episode that the model has `seen` is held out."""
    paths, fraction = list(map(any_path, listed(data))), config.data.held_out_fraction
    if not paths:
        raise UserError("No data was given. Give a VQA folder, or annotations.")
    sets = [_questions(path, form) if is_vqa(path) else _plans(path, config, seen) for path in paths]
    for number, one in enumerate(sets):
        if not len(one.train):
            raise UserError(f"{one.path} has nothing to train on. Check it, plan.fields and data.held_out_fraction.")
        if twins := [other for other in sets[:number] if other.table.fingerprint == one.table.fingerprint]:
            raise UserError(f"{twins[0].path} and {one.path} hold the same examples. Give only one of them.")
        if one.source or not any(other.source for other in sets):
            continue
        if (own := one.val_fraction) is None:
            if not config.annotations.validation:
                log.warning(
                    f"If {one.path} asks about annotated episodes, list its held-out ones in annotations.validation."
                )
        elif own != fraction:
            raise UserError(
                f"{one.path} holds out {own:g} of its trajectories, and the plans {fraction:g}, so one would train on "
                f"what the other scores. Set --config.data.held_out_fraction={own:g}."
            )
    return sets


def _row(name: str, prompt: str, answer: str, pictures: int, size: Sequence[int]) -> dict[str, Any]:
    values = name, prompt, answer, pictures, *size, len(prompt.encode()) + len(answer.encode())
    return dict(zip(_COLUMNS, values, strict=True))


def _questions(path: Path, form: str) -> Examples:
    @functools.lru_cache(1024)
    def size_of(file: Path) -> tuple[int, int]:
        with opened_image(file) as image:
            return image.size

    def rows() -> Iterator[dict[str, Any]]:
        log.info(f"Reading the questions of {path}")
        for item in read_vqa(path, "train", form):
            size = item.size or (size_of(item.images[0]) if item.images else (0, 0))
            names = [str(file)[len(str(path)) :].lstrip("/") for file in item.images]
            yield _row(item.id, item.prompt, item.answer, len(names), size[::-1]) | {"images": names}

    recipe = [stamp(folder) for folder in sorted(path.glob("*/meta"))], form
    table = cached_table(recipe, _COLUMNS | {"images": pa.list_(pa.string())}, rows)
    return Examples(path.name, path, table, np.arange(len(table.rows)), np.arange(0), None)


def _plans(path: Path, config: PlannerConfig, seen: annotated.Seen) -> Examples:
    source = annotated.Annotated(path, config.annotations, config.data)
    size, nothing = source.dataset.cameras[source.camera], plans.written(plans.blank(config.plan), config.plan)

    def rows(annotation: Annotation, episode: Episode) -> Iterator[dict[str, Any]]:
        first, last = annotation.active or (0, len(annotation) - 1)
        prompt = plans.question(episode.instruction or annotation.instruction)
        for frame in range(first, min(last + 1, len(annotation)), config.every):
            if (answer := plans.written(annotation.at(frame)._asdict(), config.plan)) != nothing:
                yield _row(f"frame {frame} of {annotation.name}", prompt, answer, 1, size) | {"frame": frame}

    table = source.table([config.plan.names, config.plan.units, config.every], _COLUMNS | {"frame": pa.int64()}, rows)
    ids, trains = table.rows["id"].to_numpy(), table.rows["place"].to_numpy() >= config.data.held_out_fraction
    sides = np.flatnonzero(trains), np.flatnonzero(~np.isin(ids, np.union1d(seen.among(table), ids[trains])))
    return Examples(source.annotations.name, path, table, *sides, source)
