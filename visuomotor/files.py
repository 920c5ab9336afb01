"""The cache, digests, and writes that survive a kill."""

import contextlib
import hashlib
import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from visuomotor.errors import UserError, first_fault
from visuomotor.storage import any_path, copy_file, copy_files, is_remote, list_files, local_path


def cache_root() -> Path:
    """Where indexes and columns are kept, which may be a bucket. All of it can be rebuilt."""
    return any_path(os.environ.get("VISUOMOTOR_CACHE") or _default_cache())


def local_cache() -> Path:
    """The cache for what has to be on this machine's disk."""
    return local_path(_default_cache()) if is_remote(root := cache_root()) else root


def _default_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "visuomotor"


def digest(*parts: Any) -> str:
    """A short, stable name for bytes and JSON values."""
    hasher = hashlib.sha256()
    for part in parts:
        data = part if isinstance(part, bytes) else json.dumps(part, sort_keys=True).encode()
        hasher.update(hashlib.sha256(data).digest())
    return hasher.hexdigest()[:24]


@contextlib.contextmanager
def staged(target: Path, exclusive: bool = False, last: str = "") -> Iterator[Path]:
    """Yields a local path at which to make a file or folder, which then becomes `target` whole or not at all.

    A bucket cannot rename a folder, so there the file named `last` is sent last, and readers go by it. A caller that
    holds a lock on `target` says `exclusive`. It then takes over the draft that a killed process left.
    """
    if is_remote(target):
        with tempfile.TemporaryDirectory(prefix="visuomotor-") as scratch:
            yield (draft := Path(scratch, target.name))
            publish(draft, target, last) if last else copy_file(draft, target)
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{target.name}.{'locked' if exclusive else uuid.uuid4().hex[:8]}.tmp")
    shutil.rmtree(draft, ignore_errors=True)
    try:
        yield draft
        for file in filter(Path.is_file, [draft, *draft.rglob("*")]):
            with file.open("rb") as stream:
                os.fsync(stream.fileno())
        draft.replace(target)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
        draft.unlink(missing_ok=True)


def publish(folder: Path, target: Path, last: str) -> None:
    """Copies a folder, ending with the file that marks it as whole."""
    copy_files(folder, target, [name for name in list_files(folder, hidden=True) if name != last])
    copy_file(folder / last, target / last)


@contextlib.contextmanager
def claimed(target: Path, wait: bool = True) -> Iterator[bool]:
    """Whether this is the one process that makes a cache entry. In a bucket each may, and makes the same bytes."""
    import filelock

    with contextlib.ExitStack() as stack:
        try:
            if not is_remote(target):
                stack.enter_context(filelock.FileLock(f"{target}.lock", blocking=wait))
        except filelock.Timeout:
            yield False
        else:
            yield True


def mirrored(path: Path, version: Any = None) -> Path:
    """The file itself, or a copy in the local cache that is downloaded once for each `version`."""
    if not is_remote(path):
        return path
    copy = local_cache() / "downloads" / digest(str(path.parent), version) / path.name
    with claimed(copy):
        if not copy.exists():
            with staged(copy, exclusive=True) as draft:
                copy_file(path, draft)
    return copy


def write_text(path: Path, text: str) -> None:
    with staged(path) as draft:
        draft.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, allow_nan=False) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    """The JSON object in a file."""
    return parse_json(path.read_bytes(), path)


def parse_json(data: bytes, origin: object) -> dict[str, Any]:
    try:
        value = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{origin} is not valid JSON ({error}). Restore it from its source.") from error
    if not isinstance(value, dict):
        raise UserError(f"{origin} should hold a JSON object. Restore it from its source.")
    return value


def require_form(value: Any, form: type, origin: object) -> None:
    """That a JSON value has the fields of a dataclass, each of its type. Other keys may be there too."""
    import pydantic

    try:
        pydantic.TypeAdapter(form).validate_json(json.dumps(value), strict=True)
    except pydantic.ValidationError as error:
        raise UserError(f"{origin} is damaged: {first_fault(error)}. Restore it from its source.") from error
