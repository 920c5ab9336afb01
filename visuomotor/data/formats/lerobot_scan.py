"""The one pass over LeRobot episodes: their parquet rows, and the frames that go with them."""

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import google_crc32c
import numpy as np
import pyarrow
import pyarrow.compute
import pyarrow.parquet
from jaxtyping import Shaped

from visuomotor.data import images
from visuomotor.data.formats import video_scan
from visuomotor.data.formats.lerobot_meta import Declared, Info
from visuomotor.data.formats.lerobot_pairing import pair_frames
from visuomotor.data.frames import short_name
from visuomotor.data.index import FRAME, MAX_VALUES_PER_STEP, Arrays, Index, ragged
from visuomotor.data.indexing import Scanning, content_hash
from visuomotor.errors import Damaged, UserError
from visuomotor.storage import on_disk, reaching

# These say where a row is, so they differ between copies of an episode.
_BOOKKEEPING = ("episode_index", "frame_index", "index", "task_index", "timestamp")
_NUMBERS = {
    "bool",
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
    "float16",
    "float32",
    "float64",
}
_FAULTS = (pyarrow.ArrowException, OSError, ValueError, TypeError, KeyError)
_PROBED_ROWS = 1024


@dataclasses.dataclass(frozen=True)
class Schema:
    fps: float
    shares_files: bool
    videos: dict[str, str]  # Each camera's key, and its name.
    images: dict[str, str]
    tensors: dict[str, tuple[str, tuple[int, ...]]]  # Each column's dtype, and its shape in a step.
    texts: tuple[str, ...]


def read_schema(folder: Path, info: Info, videos: Sequence[str], tables: Iterable[str]) -> Schema:
    """What info.json declares and the first readable table has. The shapes are the table's own."""
    for name in tables:
        with (
            contextlib.suppress(pyarrow.ArrowException, StopIteration, UnicodeError),
            (folder / name).open("rb") as file,
        ):
            table = pyarrow.parquet.ParquetFile(file)
            dtypes = {key: feature.dtype for key, feature in info.features.items() if key in table.schema_arrow.names}
            numeric = [key for key in dtypes if dtypes[key] not in ("image", "video", "string")]
            rows = next(table.iter_batches(_PROBED_ROWS, columns=numeric))
            break
    else:
        raise UserError(f"{folder / name} is not a readable parquet file, nor is any other. Download them again.")
    tensors = {}
    for key in numeric:
        # A ragged column is not read, unless it is the action, whose odd rows are then damage.
        with contextlib.suppress(*_FAULTS, IndexError):
            values = _tensor(rows[key].drop_null()[: 1 if key.startswith("action") else None])
            if 0 < values[0].size <= MAX_VALUES_PER_STEP:
                is_misdeclared = dtypes[key] not in _NUMBERS or (
                    values.dtype.kind == "f" and "float" not in dtypes[key]
                )
                tensors[key] = values.dtype.name if is_misdeclared else dtypes[key], values.shape[1:]
    stills, texts = ([key for key in dtypes if dtypes[key] == kind] for kind in ("image", "string"))
    is_distinct = len(set(map(short_name, [*videos, *stills]))) == len(videos) + len(stills)
    named = ({key: short_name(key) if is_distinct else key for key in keys} for keys in (videos, stills))
    return Schema(info.fps, info.shares_files, next(named), next(named), tensors, tuple(texts))


def scan_videos(folder: Path, names: Sequence[str], scanning: Scanning) -> Iterator[Arrays]:
    """Whole files, each once, however many episodes and tables they serve. A fault is kept for those episodes."""
    for name in names:
        try:
            arrays = video_scan.scan_video(folder, name, scanning.verify).as_arrays()
        except Damaged as fault:
            arrays = video_scan.fault_as_arrays(fault)
        yield {"id": np.zeros(1, np.uint64)} | arrays


def scan_episodes(
    folder: Path,
    schema: Schema,
    episodes: Sequence[Declared],
    videos: Index | None,
    places: Mapping[str, int],
    scanning: Scanning,
) -> Iterator[Arrays | Damaged]:
    """`places` has each video's number in the index of `videos`."""

    @functools.lru_cache(len(schema.videos))
    def video(name: str) -> video_scan.Video | Damaged:
        assert videos
        return video_scan.from_index(videos, places[name])

    for name, some in itertools.groupby(episodes, lambda episode: episode.data):
        with on_disk(folder / name) as file:
            rows_of = open_table(file, schema)
            for episode in some:
                try:
                    yield _scan_episode(folder, schema, episode, rows_of(episode.number), video, scanning)
                except Damaged as error:
                    yield error
                except UserError:
                    raise
                except _FAULTS as error:
                    if isinstance(error, OSError) and (error.errno or type(error) is not OSError):  # Not Arrow's.
                        raise
                    yield Damaged(
                        f"Episode {episode.number} in {folder / name} is damaged: {error}. Download it again."
                    )


def open_table(file: Path, schema: Schema) -> Callable[[int], pyarrow.Table]:
    """Each episode's rows in order. They are found by their own episode_index, since meta's ranges can be stale."""

    @functools.cache
    def read() -> tuple[pyarrow.Table, np.ndarray | None]:
        table = pyarrow.parquet.ParquetFile(file, page_checksum_verification=True)
        wanted = {*schema.tensors, *schema.images, *schema.texts, *_BOOKKEEPING}
        rows = table.read([name for name in table.schema_arrow.names if name in wanted], use_threads=False)
        order = [(key, "ascending") for key in ("episode_index", "frame_index") if key in rows.column_names]
        keys = pyarrow.table({key: _tensor(rows[key]).ravel() for key, _ in order})
        if order and not keys.equals(keys.sort_by(order)):
            rows = rows.take(pyarrow.compute.sort_indices(keys, order))
        # An episode that has a file to itself may have been renumbered by renaming it.
        return rows, _tensor(rows["episode_index"]).ravel() if schema.shares_files else None

    def rows_of(number: int) -> pyarrow.Table:
        rows, owners = read()
        start, stop = (0, len(rows)) if owners is None else np.searchsorted(owners, [number, number + 1]).tolist()
        return rows.slice(start, stop - start)

    return rows_of


def _scan_episode(
    folder: Path,
    schema: Schema,
    episode: Declared,
    rows: pyarrow.Table,
    video: Callable[[str], Any],
    scanning: Scanning,
) -> Arrays:
    if not len(rows):
        raise ValueError("it has no rows")
    if absent := [key for key in (*schema.tensors, *schema.images) if key not in rows.column_names]:
        raise ValueError(f"it lacks the column {absent[0]}, which other episodes have")
    fields = {key: _field(rows[key], key, *tensor) for key, tensor in schema.tensors.items()}
    times = (
        _tensor(rows["timestamp"]).ravel() if "timestamp" in rows.column_names else np.arange(len(rows)) / schema.fps
    )

    # A fault in one camera matters only to those who choose it, unless no other is left.
    arrays, faults, by_clock = Arrays(), {}, False
    for key, camera in (schema.videos | schema.images).items():
        arrays |= (
            video_scan.absent(camera, len(rows))
            if key in schema.videos
            else {f"frames/{camera}": np.zeros(len(rows), FRAME)}
        )
        try:
            if key in schema.images:
                arrays[f"frames/{camera}"] = _spill(folder, rows[key], f"{key} in {folder / episode.data}", scanning)
            elif clip := episode.videos.get(key):
                if isinstance(scanned := video(clip.file), Damaged):
                    raise scanned
                shown, is_timed = pair_frames(scanned, clip, times, schema.fps, folder)
                arrays, by_clock = arrays | scanned.episode(camera, shown), by_clock or is_timed
        except Damaged as error:
            faults[camera] = f"Episode {episode.number} cannot be read: {error}"
        arrays |= ragged(f"fault/{camera}", faults.get(camera, "").encode())
    if faults and len(faults) == len(episode.videos) + len(schema.images):
        raise Damaged(next(iter(faults.values())))
    arrays["by_clock"] = np.array([by_clock])

    # Splits go by the numbers alone where they can, so that fetching another camera moves no episode.
    measured = [values for key, values in fields.items() if key not in _BOOKKEEPING]
    identity = content_hash([*video_scan.content(arrays), *measured])
    varies = any((values != values[0]).any() for values in measured if values.dtype.kind == "f")
    task = _tensor(rows["task_index"]).ravel()[0] if "task_index" in rows.column_names else -1
    arrays |= {"id": identity, "place": content_hash(measured) if varies else identity, "length": np.array([len(rows)])}
    arrays |= {f"field/{key}": values for key, values in fields.items()} | {"task": np.array([task], np.int64)}
    for key in schema.texts:
        texts = rows[key].to_pylist() if key in rows.column_names else []
        arrays |= ragged(f"text/{key}", next((text for text in texts if text and isinstance(text, str)), "").encode())
    return arrays | ({} if "task" in schema.texts else ragged("text/task", episode.task.encode(errors="replace")))


def _tensor(column: Any) -> Shaped[np.ndarray, "steps ..."]:
    """A column of numbers, or of evenly nested lists of them. A missing number becomes NaN."""
    column = column.combine_chunks() if isinstance(column, pyarrow.ChunkedArray) else column
    column, shape = getattr(column, "storage", column), [len(column)]
    while hasattr(column.type, "value_type"):
        sizes = np.unique(column.value_lengths().fill_null(0))
        if len(sizes) != 1:
            raise ValueError("a column's rows differ in length")
        column, shape = column.flatten(), [*shape, int(sizes[0])]
    if (values := column.to_numpy(zero_copy_only=False)).dtype.kind not in "biuf":
        raise ValueError(f"a column of numbers holds {column.type}")
    return values.reshape(shape)


def _field(column: Any, key: str, dtype: str, shape: tuple[int, ...]) -> Shaped[np.ndarray, "steps ..."]:
    """A missing row of floats is NaN."""
    if column.null_count and "float" not in dtype:
        raise ValueError(f"some rows lack their {key}")
    field, is_given = (
        np.full((len(column), *shape), np.nan if column.null_count else 0, dtype),
        np.array(column.is_valid()),
    )
    if is_given.any():
        if (values := _tensor(column.drop_null()))[0].size != math.prod(shape):
            raise ValueError(f"its {key} has the shape {list(values.shape[1:])}, and other episodes have {list(shape)}")
        field[is_given] = values.reshape(-1, *shape)
    return field


def _spill(folder: Path, column: Any, camera: str, scanning: Scanning) -> np.ndarray:
    """Parquet compresses many images together, so they are copied, still encoded, to where one can be read alone."""
    encoded = [_image_bytes(folder, value) for value in column.to_pylist()]
    images.verify(encoded if scanning.verify else encoded[:1], camera)
    rows = []
    for data in encoded:
        rows.append((scanning.spill.tell(), len(data), google_crc32c.value(data)))
        scanning.spill.write(data)
    return np.array(rows, FRAME)


def _image_bytes(folder: Path, value: Any) -> bytes:
    """An image is its bytes, or else a path under the dataset's `images` folder, maybe as it was on another machine."""
    if isinstance(data := value.get("bytes") if isinstance(value, dict) else value, bytes) and data:
        return data
    parts = PurePosixPath(str(value.get("path") if isinstance(value, dict) else value)).parts
    if "images" in parts and ".." not in parts:
        file = folder.joinpath(*parts[len(parts) - 1 - parts[::-1].index("images") :])
        with reaching(file):
            if file.is_file():
                return file.read_bytes()
    raise Damaged(f"an image has no bytes, and no file under {folder / 'images'}.")
