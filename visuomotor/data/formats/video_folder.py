"""Opens a folder of videos: each file is an episode, with one camera and no actions."""

import functools
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from visuomotor.config import SourceConfig
from visuomotor.data.dataset import Dataset, Shards
from visuomotor.data.discovery import Found, held_out_split, is_video
from visuomotor.data.index import Arrays
from visuomotor.data.indexing import Piece, Scanning, content_hash, load_index
from visuomotor.errors import Damaged, NotDownloaded
from visuomotor.storage import Stamp, list_files, list_folder, read_range

CAMERA = "video"
_POINTER, _POINTER_SIZE = b"version https://git-lfs", 200


def open_videos(found: Found, skip_damaged: bool, workers: int) -> Dataset:
    if found.path.is_file():
        folder = found.path.parent
        listed = {found.path.name: list_folder(folder)[0][found.path.name]}
    else:
        folder, listed = found.path, {name: stamp for name, stamp in list_files(found.path).items() if is_video(name)}
    files = dict(sorted(downloaded(folder, listed).items()))
    if not files:
        raise NotDownloaded(f"The videos in {folder} are only Git LFS pointers. Run `git lfs pull` there.")
    splits = [next(filter(None, map(held_out_split, name.split("/")[:-1])), "train") for name in files]
    pieces = [
        Piece([name, stamp], stamp.size, functools.partial(_scan, folder, name), 1) for name, stamp in files.items()
    ]
    index, *_ = load_index(found.path, found.name, "video", pieces, skip_damaged, workers)
    lost = len(listed) - len(files)
    notes = [f"Partial download: {lost:,} of the {len(listed):,} videos are only Git LFS pointers."] if lost else []
    rates = index["rate_hz"]
    if is_mixed := rates.max() > 1.1 * rates.min():
        notes.append(
            f"Its videos have from {rates.min():.4g} to {rates.max():.4g} frames a second, and share one stride."
        )
    record = SourceConfig(rate_hz=0.0 if is_mixed else float(np.median(rates)))
    return Dataset(
        found.name, "video", found.root, found.path, index, Shards(folder, list(files), splits), notes, record
    )


def downloaded(folder: Path, files: Mapping[str, Stamp]) -> dict[str, Stamp]:
    """Without the stand-ins that a clone leaves for large files."""
    return {
        name: stamp
        for name, stamp in files.items()
        if not len(_POINTER) < stamp.size < _POINTER_SIZE or read_range(folder / name, 0, len(_POINTER)) != _POINTER
    }


def _scan(folder: Path, name: str, scanning: Scanning) -> Iterator[Arrays | Damaged]:
    from visuomotor.data.formats import video_scan

    video = video_scan.scan_video(folder, name, scanning.verify)
    arrays = video.episode(CAMERA, np.arange(len(video.steps)))
    counts = {"length": np.array([len(video.steps)]), "rate_hz": np.array([video.rate_hz])}
    yield {"id": content_hash(video_scan.content(arrays))} | counts | arrays
