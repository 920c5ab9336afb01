"""What a LeRobot dataset's meta folder declares. Counts and statistics in it are often stale, and are not used."""

import dataclasses
import functools
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet
import pydantic

from visuomotor.errors import NotDownloaded, UserError
from visuomotor.files import parse_json, read_json

_VERSIONS = re.compile(r"v?(2\.[01]|3\.0)")
_PLACEHOLDER = re.compile(r"\{(\w+)(?::0(\d)d)?\}")


class Feature(pydantic.BaseModel):
    dtype: str


class Info(pydantic.BaseModel):
    codebase_version: str
    fps: float = pydantic.Field(gt=0, allow_inf_nan=False)
    features: dict[str, Feature]
    data_path: str
    video_path: str | None = None
    chunks_size: int = pydantic.Field(1000, gt=0)
    total_episodes: int | None = None
    splits: dict[str, str | None] | None = None

    def keys_of(self, dtype: str) -> list[str]:
        return [key for key, feature in self.features.items() if feature.dtype == dtype]

    @property
    def shares_files(self) -> bool:
        """Whether a file holds many episodes."""
        return "3." in self.codebase_version

    @functools.cached_property
    def _ranges(self) -> list[tuple[str, float, float]]:
        matches = {
            name: re.fullmatch(r"\s*(\d*)\s*:\s*(\d*)\s*", text or "") for name, text in (self.splits or {}).items()
        }
        ranges = [(name, float(match[1] or 0), float(match[2] or "inf")) for name, match in matches.items() if match]
        return sorted(ranges, key=lambda split: split[0] == "train")  # Where they overlap, the held-out one wins.

    @functools.cached_property
    def repeated_splits(self) -> list[str]:
        """Those that are just the training range again."""
        train = [bounds for name, *bounds in self._ranges if name == "train"]
        return [name for name, *bounds in self._ranges if name != "train" and bounds in train]

    def split_of(self, episode: int) -> str:
        holders = (name for name, start, stop in self._ranges if start <= episode < stop)
        return next((name for name in holders if name not in self.repeated_splits), "train")


@dataclasses.dataclass(frozen=True)
class Clip:
    """An episode's part of a video file."""

    file: str
    start: float | None  # In seconds, where that is declared.
    stop: float | None
    frames_before: int  # Of earlier episodes in the same file.
    frames_after: int = 0


@dataclasses.dataclass(frozen=True)
class Declared:
    """An episode, and the files that should hold it."""

    number: int
    length: int | None
    task: str
    data: str
    videos: dict[str, Clip]


def read_info(folder: Path) -> Info:
    path = folder / "meta" / "info.json"
    values = read_json(path)
    if not _VERSIONS.fullmatch(version := str(values.get("codebase_version"))):
        raise UserError(f"{path} has codebase_version {version}. LeRobot v2.0, v2.1 and v3.0 can be read.")
    try:
        return Info.model_validate(values)
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        key = ".".join(map(str, fault["loc"]))
        raise UserError(f"In {path}, '{key}': {fault['msg'].lower()}. Restore the file from its source.") from error


def read_episodes(folder: Path, info: Info, files: Collection[str]) -> list[Declared]:
    """In order. In v2 a data file is enough, so episodes that episodes.jsonl forgot count too."""
    tables = [name for name in files if re.fullmatch(r"meta/episodes(\.jsonl|/.*\.parquet)", name)]
    # Converting to v3 can leave the old list behind.
    tables = [name for name in tables if name.endswith(".parquet") == info.shares_files]
    if info.shares_files and not tables:
        raise NotDownloaded(
            f"{folder} has no meta/episodes/*/*.parquet. Download them; in a clone, run `git lfs pull`."
        )
    try:
        rows = {int(row["episode_index"]): row for name in tables for row in _rows(folder / name)}
        if not info.shares_files:
            numbers = (re.search(r"(\d{1,9})\.parquet$", name) for name in files if not name.startswith("meta/"))
            rows = {int(match[1]): {} for match in numbers if match} | rows
        return _with_frames_after(list(_declare(info, sorted(rows.items()))))
    except UserError:
        raise
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise UserError(f"The list of episodes in {folder / 'meta'} is malformed ({error!r}). Restore it.") from error


def _declare(info: Info, rows: list[tuple[int, dict[str, Any]]]) -> Iterator[Declared]:
    filled: dict[str, int] = {}
    cameras = info.keys_of("video") if info.video_path else []
    for number, row in rows:
        length, videos = None if row.get("length") is None else int(row["length"]), {}
        for key in cameras:
            file, times = (
                _fill(info, str(info.video_path), number, row, key),
                (f"videos/{key}/{end}_timestamp" for end in ("from", "to")),
            )
            start, stop = (None if row.get(name) is None else float(row[name]) for name in times)
            videos[key] = Clip(file, start, stop, filled.get(file, 0))
            filled[file] = filled.get(file, 0) + (length or 0)
        tasks = row.get("tasks") or [""]
        task = tasks if isinstance(tasks, str) else str(tasks[0])
        yield Declared(number, length, task, _fill(info, info.data_path, number, row, ""), videos)


def _with_frames_after(episodes: list[Declared]) -> list[Declared]:
    ends = {clip.file: clip.frames_before + (one.length or 0) for one in episodes for clip in one.videos.values()}
    for one in episodes:
        for key, clip in one.videos.items():
            if after := ends[clip.file] - clip.frames_before - (one.length or 0):
                one.videos[key] = dataclasses.replace(clip, frames_after=after if clip.stop is None else 0)
    return episodes


def _fill(info: Info, template: str, number: int, row: dict[str, Any], camera: str) -> str:
    """A path from its template. `str.format` would let the file reach into Python objects."""
    prefix = f"videos/{camera}" if camera else "data"
    chunk = int(row.get(f"{prefix}/chunk_index") or 0) if info.shares_files else number // info.chunks_size
    file = int(row.get(f"{prefix}/file_index") or 0)
    values = {"episode_index": number, "video_key": camera}
    values |= {"episode_chunk": chunk, "chunk_index": chunk, "episode_file": file, "file_index": file}
    return _PLACEHOLDER.sub(lambda match: str(values[match[1]]).zfill(int(match[2] or 0)), template).removeprefix("./")


def read_tasks(folder: Path, info: Info, files: Collection[str]) -> dict[int, str]:
    """In v3 the text is pandas's index, under whatever name that got."""
    name, tasks = "meta/tasks.parquet" if info.shares_files else "meta/tasks.jsonl", {}
    for place, row in enumerate(_rows(folder / name) if name in files else []):
        texts = [value for value in (row.get("task"), *row.values()) if isinstance(value, str)]
        if texts and isinstance(number := row.get("task_index", place), int):
            tasks[number] = texts[0]
    return tasks


def _rows(path: Path) -> list[dict[str, Any]]:
    data = path.read_bytes()
    if path.suffix == ".jsonl":
        lines = enumerate(data.splitlines(), 1)
        return [
            parse_json(line, f"Line {number} of {path}") for number, line in lines if line.strip(b" \t\xef\xbb\xbf")
        ]
    try:
        table = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(data))
        return table.read([name for name in table.schema_arrow.names if not name.startswith("stats")]).to_pylist()
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise UserError(f"{path} is not a readable parquet file ({error}). Download it again.") from error
