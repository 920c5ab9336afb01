"""RoboInter's LMDB: under each episode's name, a pickle of its frames' records."""

import contextlib
import dataclasses
import functools
import os
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import lmdb
import numpy as np

from robointer_jax.annotation import MAX_FRAMES, Annotation
from robointer_jax.formats import records
from robointer_jax.formats.released import Fault
from robointer_jax.formats.source import Source
from robointer_jax.masks import Masks
from visuomotor.errors import UserError
from visuomotor.pickles import collector_paused, load_plain

DATA_FILE = "data.mdb"
_open: weakref.WeakValueDictionary[Any, Any] = weakref.WeakValueDictionary()  # A process may open a file only once.


def open_lmdb(file: Path) -> Source:
    stat = file.stat()
    with _explained(file):
        if (store := _open.get(identity := (os.getpid(), stat.st_dev, stat.st_ino))) is None:
            # Without a lock, nothing is written beside it.
            store = _open[identity] = lmdb.open(str(file), subdir=False, readonly=True, lock=False, readahead=False)
        if (store.info()["last_pgno"] + 1) * store.stat()["psize"] > stat.st_size:  # Reading there would crash.
            raise lmdb.Error("it is cut short")
        with store.begin() as transaction:
            keys = [key for key in transaction.cursor().iternext(values=False) if not key.startswith(b"__")]

    def name(number: int) -> str:
        return keys[number].decode(errors="replace")

    def read(number: int) -> Annotation:
        with _explained(file), store.begin() as transaction, collector_paused():
            return _annotation(name(number), load_plain(transaction.get(keys[number]) or b""))

    return Source("lmdb", len(keys), read, name)


@contextlib.contextmanager
def _explained(file: Path) -> Iterator[None]:
    try:
        yield
    except lmdb.Error as error:
        raise UserError(f"{file} is not a whole LMDB ({error}). Download it again.") from error


def _annotation(name: str, frames: Any) -> Annotation:
    if not isinstance(frames, dict) or not frames:
        raise ValueError("it should map frame numbers to records")
    for frame, record in frames.items():
        if not (isinstance(frame, int) and 0 <= frame < MAX_FRAMES and isinstance(record, dict)):
            raise ValueError(f"its entry {frame!r:.40} is not a frame's record, with a number below {MAX_FRAMES:,}")
    ordered = [frames.get(frame, {}) for frame in range(max(frames) + 1)]
    *columns, masks = ([record.get(field) for record in ordered] for field in (*records.FIELDS, "segmentation"))
    annotation = records.from_records(name, len(ordered), dict(zip(records.FIELDS, columns, strict=True)))
    if not (shown := {frame: mask for frame, mask in enumerate(masks) if isinstance(mask, np.ndarray)}):
        return annotation
    shape = next(iter(shown.values())).shape
    for frame, mask in shown.items():
        if mask.shape != shape or mask.ndim != 2 or not mask.size or mask.dtype.kind == "U":
            raise Fault("segmentation", frame, "it should be a mask of the same height and width in each frame")
    return dataclasses.replace(annotation, read_masks=functools.partial(_demo_masks, masks, shape))


def _demo_masks(masks: Sequence[Any], shape: tuple[int, ...]) -> Masks:
    return Masks.of_one(mask > 0 if isinstance(mask, np.ndarray) else np.zeros(shape, bool) for mask in masks)
