"""Opens a folder of RLDS TFRecord shards in place."""

import collections
import functools
import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from visuomotor.data.dataset import Dataset
from visuomotor.data.index import Arrays, load_index
from visuomotor.errors import UserError
from visuomotor.files import digest, read_json

log = logging.getLogger(__name__)

_SHARD = re.compile(r"[^.].*-(?P<split>[^-]+)\.tfrecord(-(?P<number>\d+)(-of-(?P<total>\d+))?)?")
_VERSION = re.compile(r"\d+\.\d+\.\d+")


def open_rlds(path: Path) -> Dataset:
    folder = _find_version(path)
    matches = [match for file in sorted(folder.iterdir()) if (match := _SHARD.fullmatch(file.name))]
    if not matches:
        raise UserError(f"{folder} has a features.json but no shards named like NAME-SPLIT.tfrecord-00000-of-00001.")
    matches.sort(key=lambda match: match["split"] != "train")
    shards = [folder / match.string for match in matches]
    root = _root(folder)

    @functools.cache
    def schema() -> Any:
        from visuomotor.data.rlds_schema import read_schema  # An indexed dataset opens without importing TFDS.

        return read_schema(folder / "features.json")

    def scan(shard: Path) -> Arrays:
        from visuomotor.data.rlds_scan import scan_shard

        return scan_shard(shard, schema())

    index = load_index(shards, scan, recipe=digest((folder / "features.json").read_bytes()), title=root.name)
    if not index:
        raise UserError(f"The shards in {folder} are empty. Download or copy them again.")
    _check_complete(folder, matches, np.bincount(index["shard"], minlength=len(shards)).tolist())
    return Dataset(root.name, "rlds", root, folder, index, shards, [match["split"] for match in matches])


def _root(folder: Path) -> Path:
    return folder.parent if _VERSION.fullmatch(folder.name) else folder


def _find_version(path: Path) -> Path:
    """The folder with features.json: the path itself, or the newest version of the one dataset under it."""
    if (path / "features.json").exists():
        return path
    found = [file.parent for pattern in ("*", "*/*") for file in sorted(path.glob(f"{pattern}/features.json"))]
    found = [folder for folder in found if not re.match(r"\.|.*incomplete", folder.name)]
    if not found:
        raise UserError(f"No features.json is in {path} or up to two folders below it. Give an RLDS dataset's folder.")
    datasets = sorted(set(map(_root, found)))
    if len(datasets) > 1:
        names = ", ".join(str(dataset.relative_to(path)) for dataset in datasets)
        raise UserError(f"{path} holds several datasets ({names}). Give each one's own folder.")
    return max(found, key=lambda folder: [int(number) for number in re.findall(r"\d+", folder.name)])


def _check_complete(folder: Path, shards: Sequence[re.Match[str]], records: Sequence[int]) -> None:
    """Refuses a shard that was cut between two records, and says when whole shards are absent."""
    declared = _declared_lengths(folder / "dataset_info.json")
    totals = {split: len(lengths) for split, lengths in declared.items()}
    for shard, count in zip(shards, records, strict=True):
        lengths, number = declared.get(shard["split"], []), int(shard["number"] or 0)
        totals.setdefault(shard["split"], int(shard["total"] or 0))
        if number < len(lengths) and count < lengths[number]:
            raise UserError(
                f"{folder / shard.string} is truncated: it has {count} of the {lengths[number]} episodes that "
                "dataset_info.json declares. Download or copy this shard again."
            )
        if not count and number >= len(lengths):
            raise UserError(f"{folder / shard.string} is empty. Download or copy it again, or remove it.")
    present = collections.Counter(shard["split"] for shard in shards)
    for split, total in totals.items():
        if present[split] < total:
            log.warning(f"{folder} has only {present[split]} of the {total} shards of split '{split}'.")


def _declared_lengths(path: Path) -> dict[str, list[int]]:
    splits = read_json(path).get("splits", []) if path.exists() else []
    try:
        return {split["name"]: [int(count) for count in split.get("shardLengths", [])] for split in splits}
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise UserError(f"The `splits` of {path} are not as TFDS writes them. Restore or remove the file.") from error
