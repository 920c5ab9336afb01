"""Opens a LeRobot dataset, v2.0, v2.1 or v3.0, in place. The files that are present decide what it holds."""

import dataclasses
import functools
import itertools
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from visuomotor.config import SourceConfig
from visuomotor.data.dataset import Dataset, Shards
from visuomotor.data.discovery import Found
from visuomotor.data.formats import lerobot_scan
from visuomotor.data.formats.lerobot_meta import Declared, Info, read_episodes, read_info, read_tasks
from visuomotor.data.formats.video_folder import downloaded
from visuomotor.data.index import MAX_VALUES_PER_STEP, Index
from visuomotor.data.indexing import Piece, load_index
from visuomotor.errors import NotDownloaded
from visuomotor.storage import Stamp, list_files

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

    def place(episode: Declared) -> tuple[str, object]:
        return info.split_of(
            episode.number
        ), episode.data if info.shares_files else episode.number // _EPISODES_PER_PIECE

    groups = [list(group) for _, group in itertools.groupby(present, place)]
    filmed = [list(dict.fromkeys(clip.file for one in group for clip in one.videos.values())) for group in groups]
    names = list(dict.fromkeys(itertools.chain(*filmed)))
    batches, numbers = (
        [[name] for name in names] if info.shares_files else filmed,
        {name: n for n, name in enumerate(names)},
    )
    pieces = [_piece(files, some, functools.partial(lerobot_scan.scan_videos, folder, some)) for some in batches]
    scanned = (
        load_index(folder, f"videos of {found.name}", "videos", pieces, skip_damaged, workers)[0] if names else None
    )

    pieces = []
    for group, some in zip(groups, filmed, strict=True):
        scan = functools.partial(
            lerobot_scan.scan_episodes, folder, schema, group, scanned, {name: numbers[name] for name in some}
        )
        tables = _piece(files, list(dict.fromkeys(one.data for one in group)), scan)
        pieces.append(
            tables._replace(key=[tables.key, repr(group), [files[name] for name in some]], episodes=len(group))
        )
    index, spills, spill_names = load_index(folder, found.name, repr(schema), pieces, skip_damaged, workers)

    shards = Shards(spills, spill_names, [info.split_of(group[0].number) for group in groups])
    notes = [*_absent(info, declared, present), *_oddities(info, schema, index)]
    record, tasks = SourceConfig(rate_hz=info.fps), read_tasks(folder, info, files)
    return Dataset(found.name, "lerobot", found.root, folder, index, shards, notes, record, tasks)


def _piece(files: Mapping[str, Stamp], names: Sequence[str], scan: Any) -> Piece:
    return Piece({name: files[name] for name in names}, sum(files[name].size for name in names), scan)


def _oddities(info: Info, schema: lerobot_scan.Schema, index: Index) -> Iterator[str]:
    for name in info.repeated_splits:
        yield f"Its split '{name}' repeats the training one. It is not used, and other episodes are held out."
    if unread := [key for key in info.features if re.match(r"actions?($|\.)", key) and key not in schema.tensors]:
        yield f"{', '.join(unread)} is declared, but is absent, not numeric or over {MAX_VALUES_PER_STEP} values wide."
    if count := index["by_clock"].sum():
        yield f"{count:,} episodes have more or fewer frames than rows, and are matched by their timestamps."
    for camera in index.names("fault"):
        if len(faulty := index[f"count/fault/{camera}"].nonzero()[0]):
            cause = index.entry(f"fault/{camera}", faulty[0]).tobytes().decode()
            yield f"The camera {camera} is damaged in {len(faulty):,} episodes. {cause}"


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
