"""Finds the datasets at a path, which is one of them or a root folder of many."""

import logging
import re
from pathlib import Path
from typing import NamedTuple

from visuomotor.errors import NotDownloaded, UserError
from visuomotor.storage import PathLike, any_path, is_remote, list_files, list_folder, overlapped, reaching

log = logging.getLogger(__name__)

VIDEO_SUFFIXES = (".avi", ".m4v", ".mkv", ".mov", ".mp4", ".webm")
_DEPTH = 4  # Enough for root/datasets--owner--name/snapshots/revision.
_VERSION = re.compile(r"\d+\.\d+\.\d+")
_SHARD = re.compile(r"\.(tfrecord|array_record)")
_HELD_OUT = re.compile(
    r"(val|valid|validation|eval|evaluation|test|testing|dev|held[ _-]?out|holdout)([ _-]?(set|split|data))?",
    re.IGNORECASE,
)
_HUB_SNAPSHOT = re.compile(r"datasets--.+?--([^/]+)/snapshots/[^/]+$")
# The newest version is used, except where the published mixtures were made from another.
_PREFERRED_VERSIONS = {"bc_z": "0.1.0"}


class Found(NamedTuple):
    name: str
    format: str
    root: Path  # The folder that holds all its versions.
    path: Path


def find_datasets(path: PathLike) -> list[Found]:
    """In the order of their paths. Folders of videos count too, unless they are part of another dataset."""
    folder = any_path(path)
    with reaching(folder):
        if folder.is_file():
            if not is_video(folder.name):
                raise UserError(f"{folder} is a file. Give the dataset's folder.")
            return [Found(folder.stem, "video", folder, folder)]
        if not folder.is_dir():
            raise UserError(f"The dataset {folder} does not exist. Check the path.")
        found = _described(folder, _DEPTH, top=True) or _videos(folder)
    if not found:
        raise UserError(
            f"No features.json (RLDS) or meta/info.json (LeRobot) is in {folder} or up to {_DEPTH} folders below it, "
            f"and no video ({', '.join(VIDEO_SUFFIXES)}) at any depth. Give a dataset's folder."
        )
    return found


def is_video(name: str) -> bool:
    return name.lower().endswith(VIDEO_SUFFIXES)


def held_out_split(folder_name: str) -> str:
    """The split that a folder's name stands for, such as `val` for `Val_Set`, or '' if it is none that is held out."""
    match = _HELD_OUT.fullmatch(folder_name)
    return re.sub(r"[ -]", "_", match[1].lower()) if match else ""


def _described(folder: Path, depth: int, top: bool = False) -> list[Found]:
    """The datasets that describe themselves, and if there are any, the folders of videos beside them."""
    files, folders = list_folder(folder)
    if "features.json" in files:
        root = folder.parent if _VERSION.fullmatch(folder.name) else folder
        return [Found(root.name, "rlds", root, folder)]
    if "meta" in folders and (folder / "meta" / "info.json").is_file():
        snapshot = _HUB_SNAPSHOT.search(str(folder))
        return [Found(snapshot[1] if snapshot else folder.name, "lerobot", folder, folder)]
    if versions := [
        name for name in folders if _VERSION.fullmatch(name) and (folder / name / "features.json").exists()
    ]:
        return [Found(folder.name, "rlds", folder, folder / _best_version(folder, versions))]
    children = [folder / name for name in folders if depth and not re.search(r"(^|\.)incomplete", name)]
    below = overlapped(lambda child: _described(child, depth - 1), children, remote=top and is_remote(folder))
    if not any(below):
        return []
    if loose := sum(map(is_video, files)):
        log.warning(f"{loose:,} videos lie directly in {folder}, beside datasets. Put them in a folder to use them.")
    found = []
    for child, described in zip(children, below, strict=True):
        try:
            found += described or _videos(child)
        except NotDownloaded as error:
            log.warning(f"{error} It is left out.")
    return found


def _best_version(folder: Path, versions: list[str]) -> str:
    def merit(version: str) -> tuple[int, ...]:
        has_shards = len(versions) == 1 or any(map(_SHARD.search, list_folder(folder / version)[0]))
        return has_shards, version == _PREFERRED_VERSIONS.get(folder.name), *map(int, version.split("."))

    return max(versions, key=merit)


def _videos(folder: Path) -> list[Found]:
    names = list_files(folder)
    if any(re.search(r"(^|/)data/chunk-\d+/.*\.parquet$", name) for name in names):
        raise NotDownloaded(
            f"{folder} looks like a LeRobot dataset, but has no meta/info.json. Download its meta folder."
        )
    if any(map(_SHARD.search, names)):
        raise NotDownloaded(f"No features.json is beside the shards in {folder}. Download it with them.")
    return [Found(folder.name, "video", folder, folder)] if any(map(is_video, names)) else []
