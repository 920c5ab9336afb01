"""Writes episodes as an RLDS dataset that TFDS reads."""

import math
import re
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import tensorflow_datasets as tfds
from tensorflow_datasets.proto import tf_example_pb2

from visuomotor.data import images
from visuomotor.data.formats import tfrecord
from visuomotor.errors import UserError
from visuomotor.files import digest, staged, write_json
from visuomotor.progress import progress
from visuomotor.storage import PathLike, local_path

VERSION = "1.0.0"

Steps = Mapping[str, Any]


def write_rlds(
    path: PathLike,
    episodes: Sequence[Steps],
    *,
    episodes_per_shard: int = 32,
    jpeg_quality: int = 95,
    recipe: str = "",
    beside: Callable[[Path, int], None] = lambda folder, number: None,
) -> Path:
    """Writes the `train` split of a new dataset and returns its version folder, which appears only when complete.

    Args:
        path: The dataset's folder. It must be new or empty.
        episodes: Nested dicts with one row per step, such as `{"observation": {"image": ...}, "action": ...}`. A uint8
            array [steps, height, width, 3] is stored as JPEG, and a `str` is repeated at each step. `is_first` and
            `is_last` are added. The sequence may be lazy: one episode is in memory at a time.
        episodes_per_shard: How many episodes a file holds.
        jpeg_quality: From 1 to 100.
        recipe: Text that determines the episodes. It becomes the dataset's description, and a later call with the same
            recipe keeps the shards that an interrupted one finished.
        beside: Called after each episode with the unfinished version folder, to which it may add files.
    """
    root = local_path(path)
    if root.exists() and (root.is_file() or any(not entry.name.startswith(".") for entry in root.iterdir())):
        raise UserError(f"{root} already exists and is not an empty folder. Choose a new path for the dataset.")
    if isinstance(episodes, Mapping) or not isinstance(episodes, Sized) or not len(episodes):
        raise UserError("The episodes must be a list, or another sequence, with at least one episode.")
    if episodes_per_shard < 1 or not 1 <= jpeg_quality <= 100:
        raise UserError("episodes_per_shard must be at least 1, and jpeg_quality from 1 to 100.")
    name = re.sub(r"^(?![a-z])", "data_", re.sub(r"[^a-z0-9]+", "_", root.name.lower()))
    draft = root / f".partial-{digest(recipe or uuid.uuid4().hex, len(episodes), episodes_per_shard, jpeg_quality)}"
    draft.mkdir(parents=True, exist_ok=True)

    layout = _layout(_flatten(episodes[0], 0))
    total = math.ceil(len(episodes) / episodes_per_shard)
    groups = [range(len(episodes))[i * episodes_per_shard : (i + 1) * episodes_per_shard] for i in range(total)]
    shards = [draft / f"{name}-train.tfrecord-{number:05d}-of-{total:05d}" for number in range(total)]
    missing = [(shard, group) for shard, group in zip(shards, groups, strict=True) if not shard.exists()]
    done = len(episodes) - sum(len(group) for _, group in missing)
    with filelock.FileLock(root / ".lock"), progress(f"Writing {name}", len(episodes), "episodes", done) as advance:
        for shard, group in missing:
            with staged(shard, exclusive=True) as file, file.open("wb") as stream:
                for number in group:
                    steps = _flatten(episodes[number], number)
                    if _layout(steps) != layout:
                        raise UserError(f"Episode {number} has the fields {_layout(steps)}, but episode 0 {layout}.")
                    stream.write(tfrecord.framed(_serialize(steps, jpeg_quality)))
                    beside(draft, number)
                    advance()
        _features(layout).save_config(str(draft))
        split = {"name": "train", "shardLengths": [str(len(group)) for group in groups]}
        split["numBytes"] = str(sum(shard.stat().st_size for shard in shards))
        info = {"name": name, "version": VERSION, "description": recipe, "fileFormat": "tfrecord", "splits": [split]}
        write_json(draft / "dataset_info.json", info)
        return draft.rename(root / VERSION)


def _leaves(tree: Steps, prefix: str = "") -> Iterator[tuple[str, np.ndarray]]:
    for name, value in tree.items():
        if isinstance(value, Mapping):
            yield from _leaves(value, f"{prefix}{name}/")
        else:
            yield prefix + name, np.asarray(value)


def _flatten(episode: Steps, number: int) -> dict[str, np.ndarray]:
    steps = dict(_leaves(episode))
    for name, value in steps.items():
        if value.dtype.kind not in "biufU" or (value.ndim > 1 if value.dtype.kind == "U" else value.ndim == 0):
            raise UserError(f"'{name}' of episode {number} must be text or have a row of numbers for each step.")
        if value.ndim == 4 and 3 in value.shape[1::2] and value.shape[2] >= 16 and _kind(value) != "image":
            raise UserError(f"'{name}' of episode {number} looks like frames. Give them as uint8 [steps, H, W, 3].")
    lengths = {name: len(value) for name, value in steps.items() if value.ndim}
    if len(set(lengths.values())) != 1:
        raise UserError(f"The fields of episode {number} must have one number of steps, but have {lengths}.")
    order = np.arange(max(lengths.values()))
    steps = {name: value if value.ndim else np.full(len(order), value) for name, value in steps.items()}
    return {"is_first": order == 0, "is_last": order == len(order) - 1} | steps


def _layout(steps: Mapping[str, np.ndarray]) -> dict[str, tuple[str, tuple[int, ...]]]:
    """Each field's kind (`image`, `text` or a dtype) and shape."""
    return {name: (_kind(value), value.shape[1:]) for name, value in steps.items()}


def _kind(value: np.ndarray) -> str:
    if value.dtype == np.uint8 and value.ndim == 4 and value.shape[-1] == 3:
        return "image"
    return "text" if value.dtype.kind == "U" else value.dtype.name


def _features(layout: Mapping[str, tuple[str, tuple[int, ...]]]) -> Any:
    tree: dict[str, Any] = {}
    for name, (kind, shape) in layout.items():
        *parents, leaf = name.split("/")
        node = tree
        for parent in parents:
            node = node.setdefault(parent, {})
        if kind == "image":
            node[leaf] = tfds.features.Image(shape=shape, encoding_format="jpeg")
        elif kind == "text":
            node[leaf] = tfds.features.Text()
        else:
            encoding = "bytes" if kind == "float64" else "none"  # A float list would round to 32 bits.
            node[leaf] = tfds.features.Tensor(shape=shape, dtype=np.dtype(kind).type, encoding=encoding)
    return tfds.features.FeaturesDict({"steps": tfds.features.Dataset(tree)})


def _serialize(steps: Mapping[str, np.ndarray], jpeg_quality: int) -> bytes:
    example = tf_example_pb2.Example()
    for name, value in steps.items():
        feature, kind = example.features.feature[f"steps/{name}"], _kind(value)
        if kind == "image":
            feature.bytes_list.value.extend(images.encode_jpeg(frame, jpeg_quality) for frame in value)
        elif kind == "text":
            feature.bytes_list.value.extend(text.encode() for text in value)
        elif kind == "float64":
            feature.bytes_list.value.extend(row.tobytes() for row in value)
        elif value.dtype.kind == "f":
            feature.float_list.value.extend(value.ravel().tolist())
        else:
            feature.int64_list.value.extend(value.astype(np.int64).ravel().tolist())
    return example.SerializeToString(deterministic=True)
