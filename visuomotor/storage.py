"""Local folders and buckets behind one kind of path: listings, ranged reads, and transfers.

A bucket's path is a `UPath`, which has pathlib's interface. Its file system, gcsfs or s3fs, retries a failed request a
bounded number of times.
"""

import contextlib
import itertools
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

from visuomotor.errors import UserError, missing_extra

PathLike = str | os.PathLike[str]
T = TypeVar("T")

REQUESTS_IN_FLIGHT = 64
# Reading this much that is not needed costs about as much as one more request, or one more system call.
_LARGEST_GAP, _LARGEST_LOCAL_GAP = 2**18, 2**15
_LARGEST_REQUEST = 2**22
_REQUESTS_PER_READ = 8
_ATTEMPTS = 6  # As gcsfs makes.
_CLIENTS = ("aiobotocore", "aiohttp", "botocore", "gcsfs", "google", "s3fs")
_threads = ThreadPoolExecutor(REQUESTS_IN_FLIGHT, "bucket")


class Stamp(NamedTuple):
    """Changes whenever a file does."""

    size: int
    version: str


def local_path(path: PathLike) -> Path:
    """An absolute path with `~` expanded."""
    if "://" in str(path):
        raise UserError(f"{path} is a URL. Give a local path.")
    if not str(path):
        raise UserError("An empty path was given. Is a shell variable unset?")
    return Path(os.path.expanduser(path)).resolve()  # noqa: PTH111  (pathlib's raises for an unknown user)


def any_path(path: PathLike) -> Path:
    """A local path, or one in a gs:// or s3:// bucket."""
    if not (url := re.fullmatch(r"(gs|s3)://?([^/].*)", str(path))):  # pathlib turns gs://a into gs:/a.
        if "://" in str(path):
            raise UserError(
                f"{path} is a URL that cannot be read. Give a local path, gs://BUCKET/... or s3://BUCKET/..."
            )
        return local_path(path)
    os.environ.setdefault("GCSFS_NO_TELEMETRY", "1")  # It would ask the machine's metadata server where it is.
    from fsspec.config import conf
    from upath import UPath

    # botocore's defaults are 10 connections and 3 attempts.
    own = conf.get("s3", {}).get("config_kwargs", {})
    client = {"max_pool_connections": REQUESTS_IN_FLIGHT, "retries": {"total_max_attempts": _ATTEMPTS}} | own
    options = {"config_kwargs": client} if url[1] == "s3" else {}
    remote = UPath(f"{url[1]}://{url[2].rstrip('/')}", use_listings_cache=False, **options)
    try:
        _ = remote.fs
    except ImportError as error:
        raise missing_extra(f"{path} needs s3fs", "s3") from error
    return cast(Path, remote)


def is_remote(path: Any) -> bool:
    return not isinstance(path, Path)


@contextlib.contextmanager
def reaching(what: object) -> Iterator[None]:
    """Turns the errors of the bucket clients, which share no base class, into one message."""
    try:
        yield
    except Exception as error:
        is_refusal = hasattr(what, "fs") and isinstance(error, OSError) and not isinstance(error, FileNotFoundError)
        if is_refusal or type(error).__module__.split(".")[0] in _CLIENTS:
            cause = str(error) or type(error).__name__
            raise UserError(
                f"Cannot reach {what}: {cause}. Check the name, the network and your credentials."
            ) from error
        raise


def list_folder(folder: Path, hidden: bool = False) -> tuple[dict[str, Stamp], list[str]]:
    """The files and the folders directly in a folder, without broken links. None if it is absent."""
    files: dict[str, Stamp] = {}
    folders = []
    with contextlib.suppress(FileNotFoundError, NotADirectoryError), reaching(folder):
        if is_remote(folder):
            for name, entry in _below(folder, _bucket(folder).ls(_key(folder), detail=True), hidden):
                folders.append(name) if entry["type"] == "directory" else files.update({name: _stamp(entry)})
        else:
            for item in (item for item in os.scandir(folder) if hidden or not item.name.startswith(".")):
                if item.is_dir():
                    folders.append(item.name)
                elif item.is_file():
                    files[item.name] = Stamp(item.stat().st_size, str(item.stat().st_mtime_ns))
    return dict(sorted(files.items())), sorted(folders)


def list_files(folder: Path, hidden: bool = False, _above: frozenset[Path] = frozenset()) -> dict[str, Stamp]:
    """Every file under a folder, by its relative path. Links are followed."""
    if is_remote(folder):
        with reaching(folder):
            entries = _bucket(folder).find(_key(folder), detail=True).values()
        return {name: _stamp(entry) for name, entry in _below(folder, entries, hidden) if entry["type"] == "file"}
    if (real := folder.resolve()) in _above:
        return {}
    files, folders = list_folder(folder, hidden)
    for child in folders:
        files |= {
            f"{child}/{name}": stamp for name, stamp in list_files(folder / child, hidden, _above | {real}).items()
        }
    return files


def _bucket(path: Any) -> Any:
    return path.fs


def _key(path: Any) -> str:
    return path.path.rstrip("/")


def _below(folder: Path, entries: Iterable[dict[str, Any]], hidden: bool) -> Iterator[tuple[str, dict[str, Any]]]:
    for entry in entries:
        name, is_folder = entry["name"][len(_key(folder)) + 1 :].rstrip("/"), entry["name"].endswith("/")
        if name and (hidden or "/." not in f"/{name}"):
            yield name, entry | {"type": "directory"} if is_folder else entry


def _stamp(entry: dict[str, Any]) -> Stamp:
    return Stamp(int(entry["size"]), str(entry.get("generation") or entry.get("ETag")))


def read_ranges(path: Path, ranges: Iterable[tuple[int, int]]) -> Iterator[bytes]:
    """The bytes at each (offset, size), fewer past the file's end. Neighbours share a read."""
    groups = coalesce(ranges, _LARGEST_GAP if is_remote(path) else _LARGEST_LOCAL_GAP)
    while some := list(itertools.islice(groups, _REQUESTS_PER_READ)):
        starts, ends = [group[0][0] for group in some], [sum(group[-1]) for group in some]
        for group, start, data in zip(some, starts, _fetch(path, starts, ends), strict=True):
            yield from (data[offset - start : offset - start + size] for offset, size in group)


def read_range(path: Path, offset: int, size: int) -> bytes:
    return _fetch(path, [offset], [offset + size])[0]


def _fetch(path: Path, starts: list[int], ends: list[int]) -> list[bytes]:
    if not is_remote(path):
        file = os.open(path, os.O_RDONLY)
        try:
            return [os.pread(file, end - start, start) for start, end in zip(starts, ends, strict=True)]
        finally:
            os.close(file)
    with reaching(path):
        replies = _bucket(path).cat_ranges([_key(path)] * len(starts), starts, ends)  # All at once.
        for reply in replies:
            if isinstance(reply, Exception):
                raise reply
        return replies


def coalesce(ranges: Iterable[tuple[int, int]], gap: int) -> Iterator[list[tuple[int, int]]]:
    """Runs of ascending (offset, size) with at most `gap` bytes between neighbours."""
    group: list[tuple[int, int]] = []
    for offset, size in ranges:
        if group and not (0 <= offset - sum(group[-1]) <= gap and offset - group[0][0] < _LARGEST_REQUEST):
            yield group
            group = []
        group.append((offset, size))
    if group:
        yield group


def overlapped(work: Callable[..., T], *arguments: Iterable[Any], remote: bool) -> list[T]:
    """`map`, with the calls overlapping if they wait on a bucket. `work` must not itself call this."""
    return list(_threads.map(work, *arguments) if remote else map(work, *arguments))


def copy_files(source: Path, target: Path, names: Sequence[str]) -> None:
    """Copies files between two folders, either of which may be in a bucket."""
    remote = is_remote(source) or is_remote(target)
    overlapped(lambda name: copy_file(source / name, target / name), names, remote=remote)


def copy_file(source: Path, target: Path) -> None:
    if not is_remote(target):
        target.parent.mkdir(parents=True, exist_ok=True)
    with reaching(source if is_remote(source) else target):
        if is_remote(source) and is_remote(target):
            _bucket(source).cp_file(_key(source), _key(target))
        elif is_remote(source):
            _bucket(source).get_file(_key(source), str(target))
        elif is_remote(target):
            _bucket(target).put_file(str(source), _key(target))
        else:
            shutil.copyfile(source, target)


def remove_file(path: Path) -> None:
    """If it is there. A bucket path's own `unlink` would take its name for a pattern."""
    with contextlib.suppress(FileNotFoundError):
        _bucket(path).rm_file(_key(path)) if is_remote(path) else path.unlink()


def remove_folder(folder: Path, first: str = "") -> None:
    """`first` names the file that marks the folder as whole."""
    if first:
        remove_file(folder / first)
    if is_remote(folder):
        overlapped(lambda name: remove_file(folder / name), list_files(folder, hidden=True), remote=True)
    else:
        shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def on_disk(path: Path, folder: bool = False) -> Iterator[Path]:
    """The path itself, or a temporary download of it, for libraries that read only local files."""
    if not is_remote(path):
        yield path
        return
    with tempfile.TemporaryDirectory(prefix="visuomotor-") as scratch:
        copy = Path(scratch, path.name)
        copy_files(path, copy, list(list_files(path, hidden=True))) if folder else copy_file(path, copy)
        yield copy
