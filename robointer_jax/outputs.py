"""A folder that one command fills, and may come back to."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import filelock

from visuomotor.errors import UserError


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
