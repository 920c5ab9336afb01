"""Paths, digests and writes that survive a kill."""

import contextlib
import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from visuomotor.errors import UserError

PathLike = str | os.PathLike[str]


def local_path(path: PathLike) -> Path:
    """An absolute path with `~` expanded."""
    if "://" in str(path):
        raise UserError(f"{path} is a URL. Copy or mount it, and give the local path.")
    if not str(path):
        raise UserError("An empty path was given. Is a shell variable unset?")
    return Path(os.path.expanduser(path)).resolve()  # noqa: PTH111  (pathlib's raises for an unknown user)


def cache_root() -> Path:
    """Where indexes, columns and compiled programs are kept. All of it can be rebuilt."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "visuomotor"
    return local_path(os.environ.get("VISUOMOTOR_CACHE") or default)


def digest(*parts: Any) -> str:
    """A short, stable name for bytes and JSON values."""
    hasher = hashlib.sha256()
    for part in parts:
        data = part if isinstance(part, bytes) else json.dumps(part, sort_keys=True).encode()
        hasher.update(hashlib.sha256(data).digest())
    return hasher.hexdigest()[:24]


@contextlib.contextmanager
def staged(target: Path, exclusive: bool = False) -> Iterator[Path]:
    """Yields a path at which to make a file or folder, which then becomes `target` whole or not at all.

    A caller that holds a lock on `target` says `exclusive`. It then takes over the draft that a killed process left.
    """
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


def write_text(path: Path, text: str) -> None:
    with staged(path) as draft:
        draft.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, allow_nan=False) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    """The JSON object in a file."""
    try:
        value = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON ({error}). Restore it from its source.") from error
    if not isinstance(value, dict):
        raise UserError(f"{path} should hold a JSON object. Restore it from its source.")
    return value
