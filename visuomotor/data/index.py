"""The sidecar index: what one pass over a dataset found, kept in the cache.

Every array is its episodes' arrays end to end:

    id, length, shard   per episode: a hash of its content, its steps, and which piece of the dataset holds it
    frames/CAMERA       per step: where the encoded image lies and its CRC-32C, or which packets of a video make it
    field/NAME          per step: a small tensor
    episode/NAME        per episode: a number that belongs to no step
    count/NAME          per episode: its rows in NAME, where these are neither one nor its steps
    text/NAME           the episode's first non-empty value, as bytes

A format may add its own. Arrays are read in ranges and not memory-mapped, so the process does not grow as it reads.
"""

import contextlib
import functools
import io
import math
import os
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from visuomotor.files import mirrored, read_json, staged, write_json

VERSION = 2
MANIFEST = "arrays.json"
FRAME = np.dtype([("offset", "<u8"), ("size", "<u4"), ("crc", "<u4")])
# Larger tensors (depth maps, point clouds, text embeddings) stay out of the index.
MAX_VALUES_PER_STEP = 256

Arrays = dict[str, np.ndarray]


def ragged(name: str, rows: np.ndarray | bytes) -> Arrays:
    """An episode's entry in an array of which each episode has its own number of rows."""
    rows = np.frombuffer(rows, np.uint8) if isinstance(rows, bytes) else rows
    return {name: rows, f"count/{name}": np.array([len(rows)])}


class Index:
    def __init__(self, folder: Path) -> None:
        self._folder, manifest = folder, read_json(folder / MANIFEST)
        self._files = {name: entry["file"] for name, entry in manifest["arrays"].items()}
        self.shapes = {name: tuple(entry["shape"]) for name, entry in manifest["arrays"].items()}
        self.dtypes = {name: _dtype(entry["dtype"]) for name, entry in manifest["arrays"].items()}
        self.damage: list[tuple[int, str]] = manifest["damage"]  # How many episodes were skipped, and why.
        self._local: dict[str, Path] = {}
        self._whole: Arrays = {}
        self._starts: Arrays = {}

    def __contains__(self, name: str) -> bool:
        return name in self.shapes

    def __getitem__(self, name: str) -> np.ndarray:
        """A whole array, which stays in memory. For those with a row per episode."""
        if name not in self._whole:
            self._whole[name] = self.rows(name, 0, self.shapes[name][0])
        return self._whole[name]

    def names(self, group: str) -> list[str]:
        return [name.removeprefix(f"{group}/") for name in self.shapes if name.startswith(f"{group}/")]

    def rows(self, name: str, start: int, stop: int) -> np.ndarray:
        if name not in self._local:
            self._local[name] = mirrored(self._folder / self._files[name])
        dtype, shape, count = self.dtypes[name], self.shapes[name][1:], int(stop - start)
        width = dtype.itemsize * math.prod(shape)
        file = _opened(self._local[name])
        data = os.pread(file.descriptor, count * width, int(start) * width)
        if len(data) != count * width:
            raise OSError(f"The cached index {self._local[name].parent} is damaged. Remove that folder.")
        return np.frombuffer(data, dtype).reshape(count, *shape)

    def entry(self, name: str, episode: int, start: int = 0, stop: int | None = None) -> np.ndarray:
        """An episode's rows in a `ragged` array, or some of them."""
        if name not in self._starts:
            self._starts[name] = np.concatenate([[0], np.cumsum(self[f"count/{name}"])])
        first, end = self._starts[name][episode : episode + 2]
        return self.rows(name, first + start, end if stop is None else first + stop)


class _OpenFile:
    """Closes when nothing refers to it, so never under a thread that is reading it."""

    def __init__(self, path: Path) -> None:
        self.descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)


_opened = functools.lru_cache(128)(_OpenFile)


def _dtype(description: Any) -> np.dtype:
    return np.dtype(description if isinstance(description, str) else list(map(tuple, description)))


def write_part(path: Path, arrays: Arrays, damage: str, lost: int) -> None:
    """What the scan of one piece found."""
    with staged(path) as draft, draft.open("wb") as stream:
        np.savez(stream, allow_pickle=False, damage=np.array(damage), lost=np.array(lost), **arrays)


def merge_parts(parts: Iterable[bytes], folder: Path) -> None:
    """Joins the pieces' arrays, with one piece in memory at a time."""
    entries: dict[str, Any] = {}
    damage = []
    with staged(folder, exclusive=True, last=MANIFEST) as draft, contextlib.ExitStack() as stack:
        draft.mkdir()
        stream = functools.cache(lambda file: stack.enter_context((draft / file).open("wb")))
        for number, data in enumerate(parts):
            arrays = dict(np.load(io.BytesIO(data)))
            cause, lost = str(arrays.pop("damage")), int(arrays.pop("lost"))
            damage += [(lost, cause)] if cause else []
            arrays |= {"shard": np.full(len(arrays["id"]), number, np.int32)} if arrays else {}
            for name, array in arrays.items():
                layout = {"dtype": np.lib.format.dtype_to_descr(array.dtype), "shape": [0, *array.shape[1:]]}
                entry = entries.setdefault(name, {"file": f"{len(entries)}.bin"} | layout)
                entry["shape"][0] += len(array)
                stream(entry["file"]).write(array.tobytes())
        write_json(draft / MANIFEST, {"arrays": entries, "damage": damage})
