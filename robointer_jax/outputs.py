"""A folder that one command fills, and may come back to."""

import contextlib
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import filelock

from visuomotor.errors import UserError
from visuomotor.files import digest

_RECEIPTS = ".made"


@contextlib.contextmanager
def claim_output(folder: Path, kind: str, own_file: str = "") -> Iterator[None]:
    """For one process at a time. The folder must be new, or empty, or have been made for this kind of output."""
    lock = folder / f".{kind}.lock"
    is_ours = (folder / f".{kind}").exists() or (own_file and (folder / own_file).is_file())
    if folder.is_file() or not (is_ours or not any(folder.glob("[!.]*"))):
        raise UserError(f"{folder} already holds other files. Choose a new folder.")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = filelock.FileLock(lock, blocking=False, thread_local=False).acquire()
    except filelock.Timeout as error:
        raise UserError(f"Another process is working in {folder}. Stop it, or wait for it.") from error
    with held:
        (folder / f".{kind}").touch()
        yield


def make_once(folder: Path, name: str, recipe: Any, make: Callable[[], None]) -> None:
    """Unless an interrupted call in this folder has made it from the same recipe."""
    receipt = folder / _RECEIPTS / name
    if not (receipt.exists() and receipt.read_text() == digest(recipe)):
        receipt.unlink(missing_ok=True)
        make()
        receipt.parent.mkdir(exist_ok=True)
        receipt.write_text(digest(recipe))


def forget_receipts(folder: Path) -> None:
    """Once its output is whole. The drafts that a kill left go too."""
    for draft in folder.rglob(".*.tmp"):
        draft.unlink()
    shutil.rmtree(folder / _RECEIPTS, ignore_errors=True)
