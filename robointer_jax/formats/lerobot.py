"""RoboInter's annotation columns in a LeRobot dataset. Only the tables are read, so the videos may be absent."""

import dataclasses
import functools
from pathlib import Path
from typing import Any

import pyarrow
import pydantic

from robointer_jax.annotation import Annotation
from robointer_jax.formats import records, released
from robointer_jax.formats.source import NoAnnotations, Source
from robointer_jax.masks import read_masks
from visuomotor.data.discovery import held_out_split
from visuomotor.data.formats.lerobot_meta import read_episodes, read_info
from visuomotor.data.formats.lerobot_scan import Schema, open_table
from visuomotor.data.formats.video_folder import downloaded
from visuomotor.errors import NotDownloaded, first_fault
from visuomotor.storage import is_remote, list_files

VALUE, GRADE, NAME, OURS = "annotation.", "Q_annotation.", "episode_name", "visuomotor"
CAMERA = "primary"
VERSION = 1


class Extras(pydantic.BaseModel):
    """What the release has no column for. Our writer puts it in the first row of the column OURS."""

    version: int = pydantic.Field(default=VERSION, le=VERSION)
    trajectory: str
    active: tuple[int, int] | None
    model_labelled: list[str]
    has_masks: bool
    unfinished: list[int]  # The first frames of such clips.
    key_points: dict[int, list[released.Point]]  # In pixels, by the frame of contact.


def masks_file(folder: Path, episode: int) -> Path:
    return folder / "masks" / f"episode_{episode:06d}.npz"


def open_lerobot(folder: Path) -> Source:
    info = read_info(folder)
    if NAME not in info.features or not any(key.startswith(VALUE) for key in info.features):
        raise NoAnnotations(
            f"{folder} has no {NAME} and {VALUE}* columns. To annotate it, run: visuomotor annotate PATH --workdir DIR"
        )
    files = downloaded(folder, list_files(folder))
    episodes = [one for one in read_episodes(folder, info, files) if one.data in files and one.length != 0]
    if not episodes:
        raise NotDownloaded(
            f"{folder} has no tables like {info.data_path}. Download its data folder, and unpack the tars there."
        )

    @functools.lru_cache(2)
    def table(file: str, columns: tuple[str, ...]) -> Any:
        path = folder / file
        source: Any = pyarrow.BufferReader(path.read_bytes()) if is_remote(path) else path
        return open_table(source, Schema(info.fps, info.shares_files, {}, {}, {}, columns))

    def rows_of(number: int, columns: tuple[str, ...]) -> pyarrow.Table:
        try:
            if len(rows := table(episodes[number].data, columns)(episodes[number].number)):
                return rows
            raise ValueError("it has no rows")
        except (pyarrow.ArrowException, OSError, KeyError) as error:
            raise ValueError(f"{episodes[number].data} is not a whole table ({error})") from error

    def name(number: int) -> str:
        try:
            return str(_cells(rows_of(number, (NAME,)), NAME)[0])
        except (ValueError, KeyError):
            return episodes[number].data

    def read(number: int) -> Annotation:
        wanted = tuple(key for key in info.features if key.startswith((VALUE, GRADE)) or key in (NAME, OURS))
        rows, own = rows_of(number, wanted), episodes[number].number
        if absent := [key for key in wanted if key not in rows.column_names]:
            raise ValueError(f"it lacks the column {absent[0]}")
        columns = {key.removeprefix(VALUE): _cells(rows, key) for key in wanted if key.startswith(VALUE)}
        annotation = records.from_records(str(_cells(rows[:1], NAME)[0]), len(rows), columns, is_json=True)
        grades = {key: next(filter(None, _cells(rows, key)), "") for key in wanted if key.startswith(GRADE)}
        annotation = dataclasses.replace(
            annotation, grades=released.grades_of(grades, GRADE), held_out=bool(held_out_split(info.split_of(own)))
        )
        return (
            _with_extras(annotation, _cells(rows[:1], OURS)[0], masks_file(folder, own))
            if OURS in wanted
            else annotation
        )

    return Source("lerobot", len(episodes), read, name, folder, CAMERA)


def _cells(rows: pyarrow.Table, key: str) -> list[Any]:
    """A column that is declared with the shape [1] may hold lists of one text."""
    if not hasattr((column := rows[key]).type, "value_field"):
        return column.to_numpy().tolist()
    return [cell[0] if cell and isinstance(cell[0], str) else cell or None for cell in column.to_pylist()]


def _with_extras(annotation: Annotation, cell: Any, masks: Path) -> Annotation:
    try:
        extras = Extras.model_validate_json(cell or "")
    except pydantic.ValidationError as error:
        raise released.Fault(OURS, 0, first_fault(error)) from error
    return dataclasses.replace(
        annotation,
        trajectory=extras.trajectory,
        active=extras.active,
        model_labelled=frozenset(extras.model_labelled),
        read_masks=functools.partial(read_masks, masks, len(annotation)) if extras.has_masks else None,
        clips=tuple(clip._replace(finished=clip.start not in extras.unfinished) for clip in annotation.clips),
        contacts=tuple(
            contact._replace(key_points=released.in_view(extras.key_points.get(contact.frame), annotation.size))
            for contact in annotation.contacts
        ),
    )
