"""Writes annotations with their episodes as a LeRobot v2.1 dataset, in the form of RoboInter's release."""

import functools
import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import pyarrow.parquet

from robointer_jax.annotation import Annotation
from robointer_jax.footage import film_id
from robointer_jax.formats import records
from robointer_jax.formats.lerobot import CAMERA, GRADE, NAME, OURS, VALUE, Extras, masks_file
from robointer_jax.formats.released import NAMES
from robointer_jax.masks import write_masks
from robointer_jax.opening import Annotations
from robointer_jax.outputs import claim_output, forget_receipts, make_once
from visuomotor.data import frames
from visuomotor.data.dataset import Episode
from visuomotor.data.video_writing import write_video
from visuomotor.errors import UserError
from visuomotor.files import staged, write_json, write_text
from visuomotor.progress import progress
from visuomotor.storage import PathLike, local_path
from visuomotor.workers import in_order, worker_count

_CHUNK, _FRAMES_FOR_STATISTICS = 1000, 4
_TABLE = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"
_VIDEO = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"
_OWN_COLUMNS = ("timestamp", "frame_index", "episode_index", "index", "task_index")


def write_lerobot(annotations: Annotations, path: PathLike) -> Path:
    """A new dataset of the episodes whose frames are at hand. An interrupted call keeps the videos that it finished."""
    folder, dataset = local_path(path), annotations.footage.dataset
    if (folder / "meta" / "info.json").exists():
        raise UserError(f"{folder} is a dataset already. Choose a new path.")
    cameras, rate = _cameras(annotations), annotations.footage.rate
    tasks, held_out = dict[str, int](), list[int]()

    def held_out_last() -> Iterator[Annotation]:
        """LeRobot's splits are ranges."""
        for number, annotation in annotations.numbered(range(len(annotations)), filmed=True, masks=True):
            if annotation.held_out:
                held_out.append(number)
            else:
                yield annotation
        yield from map(annotations.__getitem__, held_out)

    def jobs() -> Iterator[tuple[Any, ...]]:
        first = 0
        for number, annotation in enumerate(held_out_last()):
            episode = annotations.footage.episode_of(annotation)
            text = episode.instruction or annotation.instruction
            yield annotation, episode, number, first, text, tasks.setdefault(text, len(tasks))
            first += len(episode)

    episodes, statistics, features = [], [], dict[str, Any]()
    with (
        claim_output(folder, "lerobot"),
        progress(f"Writing {folder.name}", len(annotations), "episodes") as advance,
        ThreadPoolExecutor(worker_count(0)) as pool,
    ):
        for listed, summary, kinds in in_order(pool, functools.partial(_write, folder, cameras, rate), jobs()):
            if (features := features or kinds) != kinds:
                raise UserError(
                    f"The frames of {listed[NAME]} differ in size from earlier ones, and LeRobot's may not."
                )
            episodes.append(listed)
            statistics.append(json.dumps({"episode_index": listed["episode_index"], "stats": summary}))
            advance()
        if not episodes:
            raise UserError(f"{dataset.path} has the frames of no episode in {annotations.path}.")
        listed_tasks = [{"task_index": number, "task": text} for text, number in tasks.items()]
        for name, lines in [
            ("episodes", map(json.dumps, episodes)),
            ("tasks", map(json.dumps, listed_tasks)),
            ("episodes_stats", statistics),
        ]:
            write_text(folder / "meta" / f"{name}.jsonl", "".join(f"{line}\n" for line in lines))
        info = _info(episodes, len(held_out), len(tasks), len(cameras), rate) | {"features": features}
        write_json(folder / "meta" / "info.json", info)
        forget_receipts(folder)
    return folder


def _cameras(annotations: Annotations) -> dict[str, str]:
    """The annotated camera, and the record's wrist camera if no episode lacks it."""
    dataset, camera = annotations.footage.dataset, annotations.footage.camera
    wrist = dataset.record.wrist_camera or "wrist"
    has_wrist = wrist != camera and wrist in dataset.camera_names and dataset.filmed_by(wrist).all()
    return {f"observation.images.{CAMERA}": camera} | ({"observation.images.wrist": wrist} if has_wrist else {})


def _info(episodes: list[dict[str, Any]], held_out: int, tasks: int, cameras: int, rate: float) -> dict[str, Any]:
    trained = len(episodes) - held_out
    return {
        "codebase_version": "v2.1",
        "robot_type": None,
        "total_episodes": len(episodes),
        "total_frames": sum(episode["length"] for episode in episodes),
        "total_tasks": tasks,
        "total_videos": cameras * len(episodes),
        "total_chunks": -(-len(episodes) // _CHUNK),
        "chunks_size": _CHUNK,
        "fps": int(rate) if rate == int(rate) else rate,
        "splits": {"train": f"0:{trained}"} | ({"val": f"{trained}:{len(episodes)}"} if held_out else {}),
        "data_path": _TABLE,
        "video_path": _VIDEO,
    }


def _write(folder: Path, cameras: dict[str, str], rate: float, job: tuple[Any, ...]) -> tuple[dict[str, Any], ...]:
    """Returns the episode's line in episodes.jsonl, its statistics and its features."""
    annotation, episode, number, first, text, task = job
    place, steps = {"episode_chunk": number // _CHUNK, "episode_index": number}, np.arange(len(episode))
    own: tuple[np.ndarray, ...] = (
        (steps / rate).astype(np.float32),
        steps,
        np.full_like(steps, number),
        first + steps,
        np.full_like(steps, task),
    )
    numbers = _numbers(episode) | dict(zip(_OWN_COLUMNS, own, strict=True))
    texts = {NAME: [annotation.name] * len(steps), "camera_view": [next(iter(cameras.values()))] * len(steps)}
    texts |= annotation_columns(annotation)
    lists = {key: _arrow(values) for key, values in numbers.items()}
    with staged(folder / _TABLE.format(**place)) as draft:
        pyarrow.parquet.write_table(pyarrow.table(lists | texts), draft)
    if annotation.masks:
        write_masks(masks_file(folder, number), annotation.masks)

    summary = {key: _statistics(values.reshape(len(steps), -1), 0) for key, values in numbers.items()}
    features = {key: _feature(values.dtype.name, values[0].size) for key, values in numbers.items()}
    for key, camera in cameras.items():
        video, shown = folder / _VIDEO.format(video_key=key, **place), frames.read_rgb(episode, camera, steps.tolist())
        encode = functools.partial(write_video, video, shown, rate, crf="18", g="10", threads="1")
        make_once(folder, f"{number}-{key}", film_id(episode, camera), encode)
        sample = episode.frames(camera, np.unique(np.linspace(0, len(steps) - 1, _FRAMES_FOR_STATISTICS).astype(int)))
        summary[key] = _statistics(sample[:, ::4, ::4, :, None, None] / 255, (0, 1, 2))
        features[key] = _feature("video", *sample.shape[1:]) | {"names": ["height", "width", "channel"]}
    listed = {"episode_index": number, "tasks": [text], "length": len(steps), NAME: annotation.name}
    return listed, summary, features | dict.fromkeys(texts, _feature("string", 1))


def _numbers(episode: Episode) -> dict[str, np.ndarray]:
    """`action` and `state` as the release names them. Every other field is kept too."""
    dataset, numbers = episode.dataset, {}
    for field in (field for field in dataset.fields if field not in _OWN_COLUMNS):
        key = field.replace("/", ".")
        key = {"observation.state": "state" if "state" not in dataset.fields else key}.get(key, key)
        is_kept = key in ("action", "state") or key.startswith(("other_information.", "action."))
        numbers[key if is_kept else f"other_information.{key}"] = episode.field(field).reshape(len(episode), -1)
    return numbers


def annotation_columns(annotation: Annotation) -> dict[str, list[str]]:
    """All are text, which is empty where there is no value. A grade stands only beside a value."""
    columns = {
        VALUE + name: [
            "" if cell is None else str(cell) if name in records.TEXTS else json.dumps(cell) for cell in cells
        ]
        for name, cells in records.to_records(annotation).items()
    }
    for field, name in NAMES.items():
        columns[GRADE + name] = [
            str(annotation.grades.get(field, "")) if cell else "" for cell in columns[VALUE + name]
        ]
    extras = Extras(
        trajectory=annotation.trajectory,
        active=annotation.active,
        model_labelled=sorted(annotation.model_labelled),
        has_masks=bool(annotation.read_masks),
        unfinished=[clip.start for clip in annotation.clips if not clip.finished],
        key_points={
            contact.frame: (contact.key_points * annotation.size).round(2).tolist()
            for contact in annotation.contacts
            if contact.key_points is not None
        },
    )
    return columns | {OURS: [extras.model_dump_json(), *[""] * (len(annotation) - 1)]}


def _arrow(values: np.ndarray) -> pyarrow.Array:
    flat = pyarrow.array(values.ravel())
    return flat if values[0].size == 1 else pyarrow.FixedSizeListArray.from_arrays(flat, values[0].size)


def _feature(dtype: str, *shape: int) -> dict[str, Any]:
    return {"dtype": dtype, "shape": list(shape), "names": None}


def _statistics(values: np.ndarray, axes: Any) -> dict[str, Any]:
    values = values.astype(float)
    return {name: getattr(values, name)(axes).tolist() for name in ("min", "max", "mean", "std")} | {
        "count": [len(values)]
    }
