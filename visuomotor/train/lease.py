"""One writer for a workdir: a file lock on a disk, and in a bucket a file that its holder keeps renewing."""

import contextlib
import logging
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

import filelock

from visuomotor.errors import UserError
from visuomotor.storage import is_remote

log = logging.getLogger(__name__)

RENEWAL_SECONDS = 5.0
_RENEWALS_MISSED = 6  # Then the holder is taken for dead. No clocks are compared.


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    taken = UserError(f"Another job is writing to {path}. Wait for it, or choose another workdir.")
    if is_remote(path):
        with _leased(path / ".lock", taken):
            yield
        return
    path.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(path / ".lock", blocking=False).acquire()
    except filelock.Timeout as error:
        raise taken from error
    with lock:
        yield


@contextlib.contextmanager
def _leased(file: Path, taken: UserError) -> Iterator[None]:
    holder, stop = uuid.uuid4().hex, threading.Event()
    if seen := _read(file):
        log.info(
            f"Waiting up to {RENEWAL_SECONDS * _RENEWALS_MISSED:.0f} s to see whether the last job is still alive."
        )
        for _ in range(_RENEWALS_MISSED):
            time.sleep(RENEWAL_SECONDS)
            if not (now := _read(file)):
                break
            if now != seen:
                raise taken
    file.write_text(holder)
    time.sleep(RENEWAL_SECONDS / 4)  # Of two jobs that start together, the later write stands.
    if _read(file) != holder:
        raise taken

    def renew() -> None:
        while not stop.wait(RENEWAL_SECONDS):
            with contextlib.suppress(Exception):  # The next renewal tries again.
                if _read(file).startswith(holder):
                    file.write_text(f"{holder} {time.monotonic()}")

    renewer = threading.Thread(target=renew, daemon=True)
    renewer.start()
    _held[str(file)] = holder
    try:
        yield
    finally:
        stop.set()
        renewer.join()
        del _held[str(file)]
        if _read(file).startswith(holder):
            file.unlink()


_held: dict[str, str] = {}


def require_held(path: Path) -> None:
    """A job that was frozen for long may have lost its workdir to another, and must then write nothing more."""
    if (holder := _held.get(str(path / ".lock"))) and not _read(path / ".lock").startswith(holder):
        raise UserError(f"Another job has taken over {path}, so this one stops.")


def _read(file: Path) -> str:
    try:
        return file.read_text()
    except FileNotFoundError:
        return ""
