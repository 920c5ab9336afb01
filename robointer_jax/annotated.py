"""Annotations as training reads them: paired with their episodes, and split by trajectory."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import pyarrow as pa

from robointer_jax.annotation import Annotation
from robointer_jax.opening import open_annotations
from robointer_jax.planner.config import AnnotationConfig
from robointer_jax.tables import Table, cached_table, stamp
from robointer_jax.vqa.generating import place_of
from visuomotor.config import DataConfig
from visuomotor.data.dataset import Episode
from visuomotor.progress import progress
from visuomotor.storage import PathLike, any_path

# `place` is that of `place_of`, and `id` the episode's.
COLUMNS = {"annotation": pa.int64(), "episode": pa.int64(), "id": pa.uint64(), "place": pa.float64()}
_REMEMBERED = 1024


class Annotated:
    def __init__(self, path: PathLike, config: AnnotationConfig, data: DataConfig) -> None:
        side_files = {"idle": config.idle or None, "validation": config.validation or None}
        self.annotations = annotations = open_annotations(
            path, data=config.frames or None, camera=data.camera, skip_damaged=data.skip_damaged, **side_files
        )
        self.dataset, self.camera = annotations.footage.dataset, annotations.footage.camera
        files = [annotations.path, *map(any_path, filter(None, side_files.values()))]
        self._recipe = list(map(stamp, files)), self.dataset.fingerprint, self.camera, data.skip_damaged
        self.read: Callable[[int], Annotation] = functools.lru_cache(_REMEMBERED)(annotations.__getitem__)

    def table(
        self, settings: Any, columns: dict[str, Any], rows: Callable[[Annotation, Episode], Iterator[dict[str, Any]]]
    ) -> Table:
        """The `rows` of each episode that has its frames, with COLUMNS added. `settings` decide those rows."""

        def make() -> Iterator[dict[str, Any]]:
            with progress(f"Reading {self.annotations.name}", len(self.annotations), "episodes") as advance:
                for number, annotation in self.annotations.numbered(range(len(self.annotations)), filmed=True):
                    episode = self.annotations.footage.episode_of(annotation)
                    place = -1.0 if self.dataset.reserved[episode.number] else place_of(annotation)
                    own = number, episode.number, int(self.dataset.ids[episode.number]), place
                    yield from (row | dict(zip(COLUMNS, own, strict=True)) for row in rows(annotation, episode))
                    advance()

        return cached_table([self._recipe, settings], COLUMNS | columns, make)
