"""Annotations as training reads them: paired with their episodes, and split by trajectory."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from jaxtyping import UInt64

from robointer_jax.annotation import Annotation
from robointer_jax.opening import open_annotations
from robointer_jax.planner.config import AnnotationConfig
from robointer_jax.tables import Table, cached_table, stamp
from robointer_jax.vqa.generating import place_of
from visuomotor.config import DataConfig
from visuomotor.data.dataset import Episode
from visuomotor.errors import UserError
from visuomotor.progress import progress
from visuomotor.storage import PathLike, any_path

# `place` is that of `place_of`, and `id` the episode's.
COLUMNS = {"annotation": pa.int64(), "episode": pa.int64(), "id": pa.uint64(), "place": pa.float64()}
_REMEMBERED = 1024
_KEYS = {
    "--data": "--config.annotations.frames",
    "--camera": "--config.data.camera",
    "--skip-damaged": "--config.data.skip_damaged=True",
}


class Seen(NamedTuple):
    """What a model has trained on."""

    ids: UInt64[np.ndarray, " episodes"]
    asked_from: float = 1.0  # Questions do not name their episodes' ids. It may have had those of any place from here.

    def among(self, table: Table) -> UInt64[np.ndarray, " more"]:
        """`ids`, and those of a table's that it may have been asked about."""
        return np.union1d(self.ids, table.rows["id"].to_numpy()[table.rows["place"].to_numpy() >= self.asked_from])


@contextlib.contextmanager
def _with_config_keys() -> Iterator[None]:
    """The readers' messages name the options of `visuomotor annotations`."""
    try:
        yield
    except UserError as error:
        raise type(error)(re.sub(f"({'|'.join(_KEYS)})\\b", lambda match: _KEYS[match[0]], str(error))) from error


class Annotated:
    @_with_config_keys()
    def __init__(self, path: PathLike, config: AnnotationConfig, data: DataConfig) -> None:
        side_files = {name: getattr(config, name) or None for name in ("masks", "idle", "validation")}
        self.annotations = annotations = open_annotations(
            path, data=config.frames or None, camera=data.camera, skip_damaged=data.skip_damaged, **side_files
        )
        self.dataset, self.camera = annotations.footage.dataset, annotations.footage.camera
        files = [annotations.path, *map(any_path, filter(None, side_files.values()))]
        self.recipe = list(map(stamp, files)), self.dataset.fingerprint, self.camera, data.skip_damaged
        self.read: Callable[[int], Annotation] = functools.lru_cache(_REMEMBERED)(annotations.__getitem__)

    @_with_config_keys()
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

        return cached_table([self.recipe, settings], COLUMNS | columns, make)
