"""The datasets of an executor or a world model, with their annotations where they have any."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from robointer_jax.annotated import Annotated, Seen
from robointer_jax.annotation import Annotation
from robointer_jax.formats.source import NoAnnotations
from robointer_jax.planner.config import AnnotatedConfig
from robointer_jax.plans import Plan
from robointer_jax.tables import Table
from visuomotor.data.clips import ClipSource
from visuomotor.data.dataset import Episode
from visuomotor.data.sources import Paths, identity, listed, open_sources
from visuomotor.data.splits import Split, split_episodes
from visuomotor.errors import UserError
from visuomotor.files import digest
from visuomotor.train.reopening import sources_of
from visuomotor.train.run_folder import Run


class Notes:
    """A source's annotations, by its episodes' numbers."""

    def __init__(self, annotated: Annotated) -> None:
        self.annotated = annotated
        self.table: Table = annotated.table(
            "", dict.fromkeys(("instruction", "subtask", "content"), pa.string()), _summary
        )
        self.episodes = self.table.rows["episode"].to_numpy()
        self._rows = dict(zip(self.episodes.tolist(), range(len(self.episodes)), strict=True))

    @functools.cached_property
    def marks(self) -> Table:
        """Which episodes have a `trace`, objects' `points`, and `masks` that those lie on."""
        return self.annotated.table("marks", dict.fromkeys(("trace", "points", "masks"), pa.bool_()), _marks)

    def plan(self, episode: int, step: int) -> Plan:
        annotation = self.annotation(episode)
        assert annotation
        return annotation.at(step)._asdict()

    def annotation(self, episode: int) -> Annotation | None:
        row = self._rows.get(episode)
        return None if row is None else self.annotated.read(self.table.rows["annotation"][row].as_py())

    def instruction(self, episode: int) -> str:
        return self.table.rows["instruction"][self._rows[episode]].as_py() if episode in self._rows else ""


def _summary(annotation: Annotation, episode: Episode) -> Iterator[dict[str, Any]]:
    arrays = annotation.object_boxes, annotation.gripper_boxes, annotation.path
    marks = [[np.asarray(value).tolist() for value in one] for one in (*annotation.clips, *annotation.contacts)]
    subtask = max((clip.subtask for clip in annotation.clips), key=len, default="")
    yield {
        "instruction": annotation.instruction,
        "subtask": subtask,
        "content": digest(*(x.tobytes() for x in arrays), marks),
    }


def _marks(annotation: Annotation, episode: Episode) -> Iterator[dict[str, Any]]:
    has = annotation.fields
    yield {"trace": "trace" in has, "points": bool(has & {"masks", "object_box"}), "masks": "masks" in has}


class Data(NamedTuple):
    sources: Sequence[ClipSource]
    notes: Sequence[Notes | None]

    @property
    def paths(self) -> list[Path]:
        """From which they are opened again."""
        pairs = zip(self.sources, self.notes, strict=True)
        return [notes.annotated.annotations.path if notes else source.dataset.path for source, notes in pairs]

    @property
    def contents(self) -> list[str]:
        return [one["content"] for one in identity(self.sources).values()]

    def fingerprints(self, config: AnnotatedConfig) -> list[str]:
        """Of the annotations, if they are read."""
        read = [notes for notes in self.notes if notes and config.reads_annotations]
        return [one.table.fingerprint + ("" if config.needs_annotations else one.marks.fingerprint) for one in read]

    def seen(self, seen: Seen) -> np.ndarray:
        """The ids of the episodes that a model may have trained on."""
        return np.unique(np.concatenate([seen.ids, *(seen.among(notes.table) for notes in self.notes if notes)]))

    def instruction(self, source: int, episode: int) -> str:
        """The dataset's own, or else the annotation's."""
        notes = self.notes[source]
        return self.sources[source].dataset[episode].instruction or (notes.instruction(episode) if notes else "")

    def splits(self, config: AnnotatedConfig, seen: np.ndarray) -> list[Split]:
        """Annotated episodes are split as a planner's are. None whose id is in `seen` is held out."""
        pairs, data = list(zip(self.sources, self.notes, strict=True)), config.data
        plain = [source for source, notes in pairs if not notes]
        usual = iter(split_episodes(plain, data.held_out_fraction, data.fold, seen) if plain else ())
        return [_by_trajectory(source, notes, config, seen) if notes else next(usual) for source, notes in pairs]


def _by_trajectory(source: ClipSource, notes: Notes, config: AnnotatedConfig, seen: np.ndarray) -> Split:
    """A form with a plan has no use for episodes without annotations."""
    ids, places = source.dataset.ids, notes.table.rows["place"].to_numpy()
    own = np.where(source.dataset.reserved, -1, ids / 2.0**64) + (np.nan if config.needs_annotations else 0)
    own[notes.episodes], own[source.clip_counts == 0] = places, np.nan
    own = np.where(own < 0, own, (own - config.data.fold * config.data.held_out_fraction) % 1)
    train, held_out = (np.flatnonzero(side(own, config.data.held_out_fraction)) for side in (np.greater_equal, np.less))
    if not len(train):
        raise UserError(f"No annotated episode of {notes.annotated.annotations.path} is left to train on.")
    return Split(train, held_out[~np.isin(ids[held_out], np.union1d(seen, ids[train]))])


def open_data(
    paths: Paths, config: AnnotatedConfig, recorded: Mapping[str, Any] | None = None, frames: int = 1
) -> Data:
    """A path is a dataset, or annotations that name one. A run that resumes gives its `recorded` identity."""
    return _opened(paths, config, lambda places: open_sources(places, config.data, frames, config.workers, recorded))


def reopen_data(run: Run, config: AnnotatedConfig, paths: Paths | None, frames: int = 1) -> Data:
    paths = paths or [one["path"] for one in run.record["data"]]
    data = _opened(paths, config, functools.partial(sources_of, run, config.data, frames))
    if data.fingerprints(config) != run.record["inputs"]["plans"]:
        raise UserError(f"The annotations have changed since {run.path} was trained. Give the old ones with --data.")
    return data


def _opened(paths: Paths, config: AnnotatedConfig, open_datasets: Callable[[Paths], Sequence[ClipSource]]) -> Data:
    found, places = dict[str, Notes](), []
    for path in listed(paths):
        try:
            annotated = Annotated(path, config.annotations, config.data)
        except NoAnnotations:
            if config.needs_annotations:
                raise
            places.append(path)
        else:
            found[annotated.dataset.fingerprint] = Notes(annotated)
            places.append(annotated.dataset.path)
    sources = open_datasets(places)
    notes = [found.get(source.dataset.fingerprint) for source in sources]
    return Data(list(map(_through_its_camera, sources, notes)), notes)


def _through_its_camera(source: ClipSource, notes: Notes | None) -> ClipSource:
    record = source.dataset.record
    record = dataclasses.replace(record, camera=notes.annotated.camera, other_camera=None) if notes else record
    stride = source.stride if source.frames > 1 else 1
    return dataclasses.replace(source, stride=stride, dataset=dataclasses.replace(source.dataset, record=record))
