"""Reads an episode's frames: only those asked for, each verified."""

from __future__ import annotations

import collections
import json
import operator
import re
import threading
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import cachetools
import google_crc32c
import numpy as np

from visuomotor.data import images
from visuomotor.data.images import Image
from visuomotor.errors import SKIP_HINT, Damaged, UserError
from visuomotor.storage import read_ranges

if TYPE_CHECKING:
    from visuomotor.data.dataset import Dataset, Episode

CACHE_BYTES = 2**29
_MOST_NEIGHBOURS = 64


def short_name(camera: str) -> str:
    return re.sub(r"^observation(/|\.images?\.|\.)(?=.)", "", camera)


def checked_steps(episode: Episode, steps: Iterable[int]) -> list[int]:
    """Counted from the start."""
    steps, length = list(map(operator.index, steps)), len(episode)
    if outside := [step for step in steps if not -length <= step < length]:
        raise IndexError(f"Episode {episode.number} has {length} steps, so there is no step {outside[0]}.")
    return [step % length for step in steps]


def is_video(dataset: Dataset, camera: str) -> bool:
    return f"packets/{camera}" in dataset.index


def is_png(dataset: Dataset, camera: str) -> bool:
    episode = dataset[int(np.argmax(dataset.lengths > 0))]
    return not is_video(dataset, camera) and next(_encoded(episode, _rows(episode, camera, [0]))).startswith(b"\x89PNG")


def read_rgb(
    episode: Episode, camera: str, steps: Sequence[int], size: int = 0, exact: bool = True, out: Any = None
) -> Iterator[Image]:
    """At their stored size, or resized to size x size in the rows of `out`. `images.decode` explains `exact`."""
    is_bgr = camera in episode.dataset.bgr_cameras
    for row, frame in enumerate(read_stored(episode, camera, steps, 0 if exact else size)):
        frame = images.resize(frame, size, None if out is None else out[row]) if size else frame
        yield images.swap_red_and_blue(frame) if is_bgr else frame


def read_stored(episode: Episode, camera: str, steps: Sequence[int], shrink_to: int = 0) -> Iterator[Image]:
    """With the channels as stored. Steps in ascending order are decoded in one pass, holding one frame at a time."""
    if not len(steps):
        return
    require_undamaged(episode, camera)
    dataset, rows, done = episode.dataset, _rows(episode, camera, steps), 0
    if is_video(dataset, camera):
        file, decoded = _video_frames(episode, camera, rows)
    else:
        file, decoded = _shard(episode), (images.decode(data, shrink_to) for data in _encoded(episode, rows))
    try:
        for frame in decoded:
            yield frame
            done += 1
    except UserError:
        raise
    except ValueError as error:
        place = f"frame {steps[min(done, len(steps) - 1)]} of '{camera}' in episode {episode.number} ({file})"
        raise Damaged(f"Cannot read {place}: {error}. Replace this file. {SKIP_HINT}") from error


def require_undamaged(episode: Episode, camera: str) -> None:
    index = episode.dataset.index
    if f"fault/{camera}" in index and index[f"count/fault/{camera}"][episode.number]:
        raise Damaged(f"{index.entry(f'fault/{camera}', episode.number).tobytes().decode()} {SKIP_HINT}")


def _rows(episode: Episode, camera: str, steps: Sequence[int]) -> np.ndarray:
    first, least = episode.steps[0], min(steps)
    rows = episode.dataset.index.rows(f"frames/{camera}", first + least, first + max(steps) + 1)
    return rows[[step - least for step in steps]]


def _shard(episode: Episode) -> Path:
    return episode.dataset.shards.path(episode.shard)


def _encoded(episode: Episode, rows: np.ndarray) -> Iterator[bytes]:
    if "chunk" not in episode.dataset.index:
        yield from verified(_shard(episode), rows)
        return
    from visuomotor.data.formats.array_record import read_values

    values = read_values(_shard(episode), *episode.dataset.index["chunk"][episode.number].tolist())
    yield from _checked((values[offset : offset + size] for offset, size, _ in rows.tolist()), rows)


def verified(file: Path, rows: np.ndarray) -> Iterator[bytes]:
    """The bytes of rows that have an offset, a size and a checksum."""
    return _checked(read_ranges(file, zip(rows["offset"].tolist(), rows["size"].tolist(), strict=True)), rows)


def _checked(pieces: Iterable[bytes], rows: np.ndarray) -> Iterator[bytes]:
    for data, crc in zip(pieces, rows["crc"].tolist(), strict=True):
        if google_crc32c.value(data) != crc:
            raise ValueError("it fails its checksum, so the file is corrupt")
        yield data


def _video_frames(episode: Episode, camera: str, rows: np.ndarray) -> tuple[Path, Iterator[Image]]:
    from visuomotor.data import video

    dataset, first = episode.dataset, int(rows["start"].min())
    if not (description := dataset.index.entry(f"stream/{camera}", episode.number).tobytes()):
        raise UserError(f"Episode {episode.number} of {dataset.path} has no video of '{camera}'. Finish the download.")
    stream = video.Stream(**json.loads(description))
    file = dataset.path if dataset.path.name == stream.file else dataset.path / stream.file
    packets = dataset.index.entry(f"packets/{camera}", episode.number, first, int(rows["packet"].max()) + 1)
    shown = video.decode(
        stream, rows["start"] - first, rows["packet"] - first, lambda which: verified(file, packets[which])
    )
    return file, _in_order(shown, (rows["packet"] - first).tolist())


def _in_order(decoded: Iterator[tuple[int, Image]], order: Sequence[int]) -> Iterator[Image]:
    waiting, uses = {}, collections.Counter(order)
    for packet in order:
        while packet not in waiting:
            if (item := next(decoded, None)) is None:
                raise ValueError("the decoder gave no picture for it")
            waiting[item[0]] = item[1]
        uses[packet] -= 1
        yield waiting[packet].copy() if uses[packet] else waiting.pop(packet)
    collections.deque(decoded, 0)  # A picture that these were predicted from reports its damage only when it is shown.


class FrameCache:
    """The most recently used frames, up to a size in bytes."""

    def __init__(self, capacity: int = CACHE_BYTES) -> None:
        self.capacity, self._lock = capacity, threading.Lock()
        self._frames: cachetools.LRUCache[tuple[object, int], Image] = cachetools.LRUCache(capacity, lambda x: x.nbytes)

    def read(
        self,
        episode: Episode,
        camera: str,
        steps: Sequence[int],
        size: int = 0,
        neighbours: bool = True,
        exact: bool = True,
        images_too: bool = False,
    ) -> list[Image]:
        """As `read_rgb`. With `neighbours`, frames that are far from a keyframe bring those around them.

        Images decode singly, so they are kept only on request.
        """
        dataset, is_filmed = episode.dataset, is_video(episode.dataset, camera)
        if not (self.capacity and steps and (is_filmed or images_too)):
            return list(read_rgb(episode, camera, steps, size, exact))
        key = int(dataset.ids[episode.number]), camera, size, camera in dataset.bgr_cameras, exact or is_filmed
        with self._lock:
            found = {step: self._frames.get((key, step)) for step in steps}
        if missing := sorted(step for step, frame in found.items() if frame is None):
            if neighbours and is_filmed:
                missing = self._with_neighbours(episode, camera, missing, key)
            for step, frame in zip(missing, read_rgb(episode, camera, missing, size, exact), strict=True):
                found |= {step: frame} if step in found else {}
                if frame.nbytes <= self.capacity:
                    with self._lock:
                        self._frames[key, step] = frame
        return [image for step in steps if (image := found[step]) is not None]

    def _with_neighbours(self, episode: Episode, camera: str, steps: list[int], key: object) -> list[int]:
        rows = _rows(episode, camera, steps)
        reach = np.minimum(rows["packet"] - rows["start"], _MOST_NEIGHBOURS).tolist()
        near = {other for step, far in zip(steps, reach, strict=True) for other in range(step - far, step + far + 1)}
        with self._lock:
            return sorted(
                {*steps, *(step for step in near if 0 <= step < len(episode) and (key, step) not in self._frames)}
            )


CACHE = FrameCache()
