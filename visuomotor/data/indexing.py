"""Builds a dataset's index: in parallel, resumably, and again only for the pieces that changed."""

import collections
import contextlib
import hashlib
import importlib
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from jaxtyping import UInt64

from visuomotor import hosts
from visuomotor.data.index import MANIFEST, VERSION, Arrays, Index, merge_parts, write_part
from visuomotor.errors import SKIP_HINT, Damaged, UserError
from visuomotor.files import cache_root, claimed, digest, staged
from visuomotor.progress import progress
from visuomotor.storage import copy_file, is_remote, list_folder, overlapped
from visuomotor.workers import worker_count

_BYTES_WORTH_PROCESSES = 2**30  # Scanning holds the GIL, but a process takes seconds to start.
_PARTS_PER_FETCH = 16


class Scanning(NamedTuple):
    """What a scan is given."""

    verify: bool  # Whether to decode every frame.
    spill: IO[bytes]  # Takes encoded frames that cannot be read where they lie.


class Piece(NamedTuple):
    """A shard, or a group of small files: the unit of work. `scan` yields each episode, or what is wrong with it."""

    key: Any  # Everything that the scan depends on, as JSON.
    size: int  # Bytes to read.
    scan: Callable[[Scanning], Iterable[Arrays | Damaged]]
    episodes: int = 0  # How many it should have, where that is known.
    module: str = ""  # One that the scan imports, and that must not be imported while other threads run.


def content_hash(arrays: Iterable[np.ndarray]) -> UInt64[np.ndarray, " 1"]:
    """From content alone, so a copy of an episode has the same one in any shard or split."""
    content = hashlib.blake2b(digest_size=8)
    for array in arrays:
        content.update(array.tobytes())
    return np.frombuffer(content.digest(), "<u8")


def load_index(
    path: Path, title: str, recipe: Any, pieces: Sequence[Piece], skip_damaged: bool, workers: int
) -> tuple[Index, Path, list[str]]:
    """The index, then the folder and names of the pieces' spilled frames. `recipe` is what all the scans depend on."""
    home = cache_root() / f"index-v{VERSION}" / digest(str(path), recipe, skip_damaged)
    keys = [digest(piece.key) for piece in pieces]
    folder = home / digest(keys)
    hosts.require_same({str(path): digest(home.name, folder.name)}, "Every host must see the same files at one path.")
    if not hosts.first((folder / MANIFEST).exists):
        with claimed(folder) if hosts.is_first() else contextlib.nullcontext():
            if not hosts.first((folder / MANIFEST).exists):
                parts = [home / "pieces" / f"{key}.npz" for key in keys]
                _scan_missing(title, pieces, parts, skip_damaged, worker_count(workers) * (1 + is_remote(path)))
                hosts.first(lambda: merge_parts(_contents(parts), folder))
    index = Index(folder)
    if "id" not in index:
        cause = f" {index.damage[0][1]}" if index.damage else " Download or copy it again."
        raise UserError(f"{path} has no readable episode.{cause}")
    return index, home / "pieces", [f"{key}.frames" for key in keys]


def _scan_missing(title: str, pieces: Sequence[Piece], parts: Sequence[Path], skip: bool, workers: int) -> None:
    import joblib

    present = set(hosts.first(lambda: list(list_folder(parts[0].parent)[0])))
    missing = hosts.mine([(piece, part) for piece, part in zip(pieces, parts, strict=True) if part.name not in present])
    for module in {piece.module for piece, _ in missing} - {""}:
        importlib.import_module(module)
    backend = "loky" if sum(piece.size for piece, _ in missing) > _BYTES_WORTH_PROCESSES else "threading"
    pool = joblib.Parallel(max(1, min(workers, len(missing))), backend, return_as="generator_unordered")
    with progress(f"Indexing {title}", len(missing), "shards") as advance:
        for _ in pool(joblib.delayed(_scan)(piece, part, skip) for piece, part in missing):
            advance()
    hosts.barrier()


def _scan(piece: Piece, part: Path, skip: bool) -> None:
    columns, faults = collections.defaultdict(list), []
    with tempfile.NamedTemporaryFile(prefix="visuomotor-") as spill:
        for episode in _until_unreadable(piece.scan(Scanning(skip, spill.file))):
            if isinstance(episode, Damaged):
                if not skip:
                    raise UserError(f"{episode} {SKIP_HINT}") from episode
                faults.append(str(episode))
                continue
            for name, array in episode.items():
                columns[name].append(array)
        if spill.tell():
            spill.flush()
            with staged(part.with_suffix(".frames")) as draft:
                copy_file(Path(spill.name), draft)
    lost = max(len(faults), piece.episodes - len(columns.get("id", []))) if faults else 0
    write_part(part, {name: np.concatenate(arrays) for name, arrays in columns.items()}, " ".join(faults[:3]), lost)


def _until_unreadable(episodes: Iterable[Arrays | Damaged]) -> Iterator[Arrays | Damaged]:
    try:
        yield from episodes
    except Damaged as error:
        yield error


def _contents(parts: Sequence[Path]) -> Iterator[bytes]:
    for begin in range(0, len(parts), _PARTS_PER_FETCH):
        some = parts[begin : begin + _PARTS_PER_FETCH]
        yield from overlapped(lambda part: part.read_bytes(), some, remote=is_remote(some[0]))
