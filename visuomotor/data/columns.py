"""Columns: a precomputed array for every step of some episodes, in the cache.

A column's folder is named by the recipe that made it, and each part's file by the content of its episodes, so a stale
row cannot be addressed, and a dataset that is moved or gains shards keeps its parts. A part is a .npy array of
(value, CRC-32C) rows. An episode's rows are ordered by step modulo the pitch, which makes a clip one contiguous read.
"""

import functools
import io
import random
import threading
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import google_crc32c
import numpy as np
from jaxtyping import Int, Shaped

from visuomotor.data.clips import ClipSource
from visuomotor.errors import UserError
from visuomotor.files import cache_root, claimed, digest, staged, write_json
from visuomotor.progress import progress
from visuomotor.storage import is_remote, list_folder, overlapped, read_range, remove_file
from visuomotor.workers import worker_count

VERSION = 1
STEPS_PER_PART = 1024  # Roughly: a part holds whole episodes of one shard. A kill loses only unfinished parts.
_SMALL_BYTES = 2**24

# The values of every step of some episodes, in order, a few at a time. A video is thus decoded once.
Compute = Callable[[Int[np.ndarray, " episodes"]], Iterable[Shaped[np.ndarray, "steps ..."]]]


class Parts:
    """How some episodes of a source are dealt into files. Columns over the same episodes share it.

    With `every`, only the steps that are a multiple of it have a row.
    """

    def __init__(self, source: ClipSource, episodes: Int[np.ndarray, " ascending"], every: int = 1) -> None:
        self.source, self.episodes, self.every, dataset = source, episodes, every, source.dataset
        self._lengths = -(-dataset.lengths // every)
        shards, ends = dataset.index["shard"][episodes], np.cumsum(self._lengths[episodes])
        firsts = ends - self._lengths[episodes]
        bands = (firsts - firsts[np.searchsorted(shards, shards)]) // STEPS_PER_PART
        begins_part = (np.diff(shards, prepend=-1) != 0) | (np.diff(bands, prepend=-1) != 0)
        self._bounds = np.append(np.flatnonzero(begins_part), len(episodes))
        self.steps = ends[self._bounds[1:] - 1] - firsts[self._bounds[:-1]]
        self._part_of, self._first_row = np.zeros((2, len(dataset)), int)
        self._part_of[episodes] = np.cumsum(begins_part) - 1
        self._first_row[episodes] = firsts - firsts[self._bounds[self._part_of[episodes]]]

    def members(self, part: int) -> Int[np.ndarray, " episodes"]:
        return self.episodes[self._bounds[part] : self._bounds[part + 1]]

    @functools.cached_property
    def names(self) -> list[str]:
        ids = self.source.dataset.ids
        return [f"{digest(ids[self.members(part)].tobytes())}.npy" for part in range(len(self.steps))]

    def locate(self, episodes: Int[np.ndarray, " n"], steps: Int[np.ndarray, " n"]) -> Int[np.ndarray, "2 n"]:
        """Each step's part, and its row there."""
        turn, phase = np.divmod(steps // self.every, self.source.pitch)
        full_turns, remainder = np.divmod(self._lengths[episodes], self.source.pitch)
        rows = self._first_row[episodes] + phase * full_turns + np.minimum(phase, remainder) + turn
        return np.stack([self._part_of[episodes], rows])

    def rows(self, part: int) -> Int[np.ndarray, " steps"]:
        """The row of each of a part's steps, in order."""
        return self.locate(*self.stored(self.members(part)))[1]

    def stored(self, episodes: Int[np.ndarray, " n"]) -> tuple[Int[np.ndarray, " rows"], Int[np.ndarray, " rows"]]:
        """The episode and the step of each of these episodes' rows, in order."""
        lengths = self._lengths[episodes]
        return np.repeat(episodes, lengths), self.every * np.concatenate(list(map(np.arange, lengths)))


class Column:
    def __init__(self, parts: Parts, recipe: dict[str, Any], shape: tuple[int, ...], dtype: str) -> None:
        """`recipe` holds everything besides the episodes that the values depend on."""
        self.parts, self.shape = parts, shape
        self.recipe = recipe | {
            "stride": parts.source.pitch,
            "shape": shape,
            "dtype": dtype,
            "format_version": VERSION,
        }
        self.recipe |= {"every": parts.every} if parts.every > 1 else {}
        self.folder = cache_root() / "columns" / digest(self.recipe)
        self.row = np.dtype([("value", dtype, shape), ("crc", "<u4")])
        self._first_byte = len(self._header(0))  # NumPy pads the header, so that its size does not depend on the rows.

    def missing_parts(self, present: Container[str] | None = None) -> list[int]:
        """`present` is the folder's listing, if the caller has it."""
        present = list_folder(self.folder)[0] if present is None else present
        return [part for part, name in enumerate(self.parts.names) if name not in present]

    def build(self, compute: Compute, title: str, workers: int = 0, missing: Sequence[int] | None = None) -> None:
        """Writes the missing parts, or those given. Processes that share the cache share the work."""
        missing, sizes = list(self.missing_parts() if missing is None else missing), self.parts.steps
        if not missing:
            return
        if missing[0] == 0:  # So that of many hosts only one writes it.
            write_json(self.folder / "recipe.json", self.recipe)
        if is_remote(self.folder):  # There are no locks, so each process goes its own way.
            missing = random.sample(missing, len(missing))
        stop = threading.Event()

        def finish(part: int, wait: bool) -> bool:
            path = self.folder / self.parts.names[part]
            with claimed(path, wait) as is_ours:
                if is_ours and path.exists():
                    advance(int(sizes[part]))
                elif is_ours:
                    self._write(part, compute, advance, stop)
                return is_ours

        pool = ThreadPoolExecutor(worker_count(workers))
        with progress(title, int(sizes[missing].sum()), "frames") as advance:
            try:
                for wait in (False, True):  # First the parts that nobody holds, then the rest.
                    finished = list(pool.map(finish, missing, [wait] * len(missing)))
                    missing = [part for part, ok in zip(missing, finished, strict=True) if not ok]
            finally:
                stop.set()
                pool.shutdown(cancel_futures=True)

    def read(self, part: int, first: int) -> Shaped[np.ndarray, "frames ..."]:
        """The values of one clip."""
        source = self.parts.source
        return self._read(part, first, source.span // source.pitch + 1)[:: source.stride // source.pitch]

    def at(self, episodes: Int[np.ndarray, " n"], steps: Int[np.ndarray, " n"]) -> Shaped[np.ndarray, "n ..."]:
        """The values of single steps. A small column is kept in memory."""
        parts, rows = self.parts.locate(episodes, steps)
        if self._whole is not None:
            return self._whole[(np.cumsum(self.parts.steps) - self.parts.steps)[parts] + rows]
        return np.concatenate(
            overlapped(self._read, parts.tolist(), rows.tolist(), [1] * len(rows), remote=is_remote(self.folder))
        )

    @functools.cached_property
    def _whole(self) -> Shaped[np.ndarray, "rows ..."] | None:
        if self.parts.steps.sum() * self.row.itemsize > _SMALL_BYTES:
            return None
        return np.concatenate([self._read(part, 0, rows) for part, rows in enumerate(self.parts.steps.tolist())])

    def stream(self, part: int) -> Iterator[Shaped[np.ndarray, "steps ..."]]:
        """The values of a part's steps in order, a few at a time."""
        places = self.parts.rows(part)
        for some in np.split(places, range(STEPS_PER_PART, len(places), STEPS_PER_PART)):
            ascending = np.sort(some)
            runs = np.split(ascending, np.flatnonzero(np.diff(ascending) > 1) + 1)
            values = np.concatenate([self._read(part, int(run[0]), len(run)) for run in runs])
            yield values[np.searchsorted(ascending, some)]

    def _read(self, part: int, first: int, count: int) -> Shaped[np.ndarray, "count ..."]:
        path, size = self.folder / self.parts.names[part], count * self.row.itemsize
        if len(data := read_range(path, self._first_byte + first * self.row.itemsize, size)) == size:
            rows = np.frombuffer(data, self.row)
            if rows["crc"].tolist() == self._checksums(rows["value"], part, range(first, first + len(rows))):
                return rows["value"]
        raise _discard(path)

    def _header(self, rows: int) -> bytes:
        np.lib.format.write_array_header_1_0(
            header := io.BytesIO(), {"descr": self.row.descr, "fortran_order": False, "shape": (rows,)}
        )
        return header.getvalue()

    def _write(self, part: int, compute: Compute, advance: Callable[[int], None], stop: threading.Event) -> None:
        members, places = self.parts.members(part), self.parts.rows(part).tolist()
        with staged(self.folder / self.parts.names[part], exclusive=True) as draft, draft.open("wb") as file:
            file.write(self._header(len(places)))
            done = 0
            for values in compute(members):
                if stop.is_set():
                    raise InterruptedError
                rows, some = np.empty(len(values), self.row), places[done : done + len(values)]
                rows["value"] = values
                rows["crc"] = self._checksums(rows["value"], part, some)
                for row, place in zip(rows, some, strict=True):
                    file.seek(self._first_byte + place * self.row.itemsize)
                    file.write(row.tobytes())
                done += len(rows)
                advance(len(rows))

    def _checksums(self, values: Shaped[np.ndarray, "rows ..."], part: int, places: Iterable[int]) -> list[int]:
        """Seeded with each row's distance from the end of its part, so that a row is valid in one place only."""
        end = int(self.parts.steps[part])
        return [google_crc32c.extend(end - place, value.tobytes()) for place, value in zip(places, values, strict=True)]


def _discard(path: Path) -> UserError:
    remove_file(path)
    return UserError(f"The cached column {path} was damaged and has been removed. Run the command again to rebuild it.")
