"""Opens a LeRobot dataset, v2.0, v2.1 or v3.0, in place. The files that are present decide what it holds."""

import dataclasses
import functools
import itertools
from collections.abc import Collection, Sequence

from visuomotor.config import SourceConfig
from visuomotor.data.dataset import Dataset, Shards
from visuomotor.data.discovery import Found
from visuomotor.data.formats import lerobot_scan
from visuomotor.data.formats.lerobot_meta import Declared, Info, read_episodes, read_info, read_tasks
from visuomotor.data.formats.video_folder import downloaded
from visuomotor.data.indexing import Piece, load_index
from visuomotor.errors import NotDownloaded
from visuomotor.storage import list_files

_EPISODES_PER_PIECE = 16  # Where each has files of its own.


def open_lerobot(found: Found, skip_damaged: bool, workers: int) -> Dataset:
    folder, info = found.path, read_info(found.path)
    files = downloaded(folder, list_files(folder))
    declared = read_episodes(folder, info, files)
    present = _present(info, declared, files)
    if not present:
        raise NotDownloaded(
            f"None of the episodes of {folder} has its files, which are named like {info.data_path}. Finish the "
            "download; in a clone, run `git lfs pull`."
        )
    videos = [key for key in info.keys_of("video") if any(key in episode.videos for episode in present)]
    schema = lerobot_scan.read_schema(folder, info, videos, dict.fromkeys(episode.data for episode in present))

    def place(episode: Declared) -> tuple[object, ...]:
        shared = episode.data, [clip.file for clip in episode.videos.values()][:1]
        return info.split_of(episode.number), shared if info.shares_files else episode.number // _EPISODES_PER_PIECE

    groups = [list(group) for _, group in itertools.groupby(present, place)]
    pieces = []
    for group in groups:
        stamps = {
            name: files[name] for one in group for name in (one.data, *(clip.file for clip in one.videos.values()))
        }
        scan = functools.partial(lerobot_scan.scan_episodes, folder, schema, group)
        pieces.append(Piece([repr(group), stamps], sum(stamp.size for stamp in stamps.values()), scan, len(group)))
    index, spills, names = load_index(folder, found.name, repr(schema), pieces, skip_damaged, workers)

    splits = [info.split_of(group[0].number) for group in groups]
    dataset = Dataset(
        found.name,
        "lerobot",
        found.root,
        folder,
        index,
        Shards(spills, names, splits),
        _absent(info, declared, present),
    )
    return dataclasses.replace(dataset, record=SourceConfig(rate_hz=info.fps), tasks=read_tasks(folder, info, files))


def _present(info: Info, declared: Sequence[Declared], files: Collection[str]) -> list[Declared]:
    """The episodes that have their rows and, unless no episode has one, a video. Each keeps the videos that it has."""
    episodes = [
        dataclasses.replace(episode, videos={key: clip for key, clip in episode.videos.items() if clip.file in files})
        for episode in declared
        if episode.data in files and episode.length != 0
    ]
    return [episode for episode in episodes if episode.videos or info.keys_of("image")] or episodes


def _absent(info: Info, declared: Sequence[Declared], present: Sequence[Declared]) -> list[str]:
    """How much has not been downloaded."""
    total, notes = max(len(declared), info.total_episodes or 0), []
    if len(present) < total:
        notes.append(f"Partial download: {total - len(present):,} of its {total:,} episodes are missing.")
    for key in info.keys_of("video"):
        if lost := sum(key not in episode.videos for episode in present):
            extent = "any episode" if lost == len(present) else f"{lost:,} of the {len(present):,} episodes here"
            notes.append(f"Partial download: the camera {key} has no video for {extent}.")
    return notes
