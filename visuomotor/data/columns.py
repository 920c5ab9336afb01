"""Columns: a precomputed array for every step, in the cache.

A column's folder is named by the recipe that made it, and each part's file by the content of its episodes, so a stale
row cannot be addressed, and a dataset that is moved or gains shards keeps its parts. A part is a .npy array of
(value, CRC-32C) rows. An episode's rows are ordered by step modulo the stride, which makes a clip one contiguous read.
"""

import contextlib
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import filelock
import google_crc32c
import numpy as np
from jaxtyping import Int, Shaped

from visuomotor.data.clips import ClipSource, Picks
from visuomotor.data.loader import worker_count
from visuomotor.errors import UserError
from visuomotor.files import cache_root, digest, staged, write_json
from visuomotor.progress import progress

VERSION = 1
STEPS_PER_PART = 1024  # Roughly: a part holds whole episodes of one shard. A kill loses only unfinished parts.
_STEPS_PER_CALL = 128

Compute = Callable[[Int[np.ndarray, " n"], Int[np.ndarray, " n"]], Shaped[np.ndarray, "n ..."]]


class Column:
    def __init__(self, source: ClipSource, recipe: dict[str, Any], shape: tuple[int, ...], dtype: str) -> None:
        """`recipe` holds everything besides the episodes that the values depend on."""
        self.source, self.shape, dataset = source, shape, source.dataset
        self.recipe = recipe | {"stride": source.stride, "shape": shape, "dtype": dtype, "format_version": VERSION}
        self.folder = cache_root() / "columns" / digest(self.recipe)
        self._row = np.dtype([("value", dtype, shape), ("crc", "<u4")])

        shards, firsts = dataset.index["shard"], dataset.first_steps[:-1]
        bands = (firsts - firsts[np.searchsorted(shards, shards)]) // STEPS_PER_PART
        begins_part = (np.diff(shards, prepend=-1) != 0) | (np.diff(bands, prepend=-1) != 0)
        self._part_of = np.cumsum(begins_part) - 1
        self._bounds = np.append(np.flatnonzero(begins_part), len(dataset))
        self._part_steps = dataset.first_steps[self._bounds]
        self._names = [f"{digest(ids.tobytes())}.npy" for ids in np.split(dataset.ids, self._bounds[1:-1])]

    def missing_parts(self) -> list[int]:
        present = {file.name for file in self.folder.glob("*.npy")}
        return [part for part, name in enumerate(self._names) if name not in present]

    def build(self, compute: Compute, title: str, workers: int = 0) -> None:
        """Writes the missing parts from `compute(episodes, steps)`. Processes that share the cache share the work."""
        if not (self.folder / "recipe.json").exists():
            write_json(self.folder / "recipe.json", self.recipe)
        missing, sizes = self.missing_parts(), np.diff(self._part_steps)
        done = int(sizes.sum() - sizes[missing].sum())
        stop = threading.Event()

        def finish(part: int, wait: bool) -> bool:
            path = self.folder / self._names[part]
            with contextlib.suppress(filelock.Timeout), filelock.FileLock(f"{path}.lock", blocking=wait):
                if path.exists():
                    advance(int(sizes[part]))
                else:
                    self._write(part, compute, advance, stop)
                return True
            return False

        pool = ThreadPoolExecutor(worker_count(workers))
        with progress(title, int(sizes.sum()), "frames", done) as advance:
            try:
                for wait in (False, True):  # First the parts that nobody holds, then the rest.
                    finished = list(pool.map(finish, missing, [wait] * len(missing)))
                    missing = [part for part, ok in zip(missing, finished, strict=True) if not ok]
            finally:
                stop.set()
                pool.shutdown(cancel_futures=True)

    def read(self, picks: Picks) -> Shaped[np.ndarray, "clips frames ..."]:
        """The rows of each clip's frames."""
        parts, frames = self._part_of[picks.episode], self.source.frames
        from_end = self._part_steps[parts + 1] - self._place(picks.episode, picks.start)
        rows = np.empty((len(parts), frames), self._row)
        for clip, part, distance in zip(rows, parts.tolist(), from_end.tolist(), strict=True):
            path = self.folder / self._names[part]
            with path.open("rb", buffering=0) as file:
                # Counting from the end skips the header; a part of the wrong length then fails its checksums.
                file.seek(max(os.fstat(file.fileno()).st_size - distance * self._row.itemsize, 0))
                is_whole = file.readinto(clip.view(np.uint8)) == clip.nbytes
            if not is_whole or clip["crc"].tolist() != _checksums(clip["value"], distance):
                raise _discard(path)
        return rows["value"]

    def _place(self, episodes: Int[np.ndarray, " n"], steps: Int[np.ndarray, " n"]) -> Int[np.ndarray, " n"]:
        """The row of each step, counted from the start of the dataset."""
        dataset, stride = self.source.dataset, self.source.stride
        turn, phase = np.divmod(steps, stride)
        full_turns, remainder = np.divmod(dataset.lengths[episodes], stride)
        return dataset.first_steps[episodes] + phase * full_turns + np.minimum(phase, remainder) + turn

    def _write(self, part: int, compute: Compute, advance: Callable[[int], None], stop: threading.Event) -> None:
        dataset, members = self.source.dataset, np.arange(*self._bounds[part : part + 2])
        episodes = np.repeat(members, dataset.lengths[members])
        steps = np.arange(*self._part_steps[part : part + 2]) - dataset.first_steps[episodes]
        order = np.argsort(self._place(episodes, steps))
        path = self.folder / self._names[part]
        with staged(path, exclusive=True) as draft, draft.open("wb") as file:
            header = {"descr": self._row.descr, "fortran_order": False, "shape": (len(order),)}
            np.lib.format.write_array_header_1_0(file, header)
            for begin in range(0, len(order), _STEPS_PER_CALL):
                if stop.is_set():
                    raise InterruptedError
                chosen = order[begin : begin + _STEPS_PER_CALL]
                rows = np.empty(len(chosen), self._row)
                rows["value"] = compute(episodes[chosen], steps[chosen])
                rows["crc"] = _checksums(rows["value"], len(order) - begin)
                file.write(rows.tobytes())
                advance(len(rows))


def _checksums(values: Shaped[np.ndarray, "rows ..."], distance: int) -> list[int]:
    """Seeded with each row's distance from the end of its part, so that a row is valid in one place only."""
    return [google_crc32c.extend(distance - row, value.tobytes()) for row, value in enumerate(values)]


def _discard(path: Path) -> UserError:
    path.unlink(missing_ok=True)
    return UserError(f"The cached column {path} was damaged and has been removed. Run the command again to rebuild it.")
