"""One writer for a workdir. The job's first host holds a lease: a file that it keeps renewing.

File locks do not reach across buckets or some cluster file systems. On a disk one is held as well, so that a job on
the same machine learns at once whether the last one is alive.
"""

import contextlib
import errno
import fcntl
import logging
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

from visuomotor import hosts
from visuomotor.errors import UserError
from visuomotor.files import write_text
from visuomotor.storage import is_remote, read_range, remove_file

log = logging.getLogger(__name__)

LEASE = ".lease"
RENEWAL_SECONDS = 5.0
_RENEWALS_MISSED = 6  # Then the holder is taken for dead. No clocks are compared.
_held: dict[str, str] = {}


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if hosts.is_first():
            stack.enter_context(_leased(path, not is_remote(path) and _lock_file(path, stack)))
        yield


def _lock_file(path: Path, stack: contextlib.ExitStack) -> bool:
    """Whether the file lock was had. One that a dead machine left, or none at all, leaves it to the lease."""
    path.mkdir(parents=True, exist_ok=True)
    try:
        fcntl.flock(stack.enter_context((path / ".lock").open("a")), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError as error:
        if _read(path).partition(" ")[0] in ("", socket.gethostname()):
            raise _taken(path) from error
        return False
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise
        return False
    return True


def require_held(path: Path) -> None:
    """A job that was frozen for long may have lost its workdir to another, and must then write nothing more."""
    if (holder := _held.get(str(path))) and not _read(path).startswith(holder):
        raise UserError(f"Another job has taken over {path}, so this one stops.")


@contextlib.contextmanager
def _leased(path: Path, has_file_lock: bool) -> Iterator[None]:
    machine = f"{socket.gethostname()} "
    holder, stop = machine + uuid.uuid4().hex, threading.Event()
    if (seen := _read(path)) and not (has_file_lock and seen.startswith(machine)):
        _wait_for_lapse(path, seen)
    write_text(path / LEASE, holder)
    if not has_file_lock:
        time.sleep(RENEWAL_SECONDS / 4)  # Of two jobs that start together, the later write stands.
    if _read(path) != holder:
        raise _taken(path)

    def renew() -> None:
        while not stop.wait(RENEWAL_SECONDS):
            with contextlib.suppress(Exception):  # The next renewal tries again.
                if _read(path).startswith(holder):
                    write_text(path / LEASE, f"{holder} {time.monotonic()}")

    (renewer := threading.Thread(target=renew, daemon=True)).start()
    _held[str(path)] = holder
    try:
        yield
    finally:
        stop.set()
        renewer.join()
        del _held[str(path)]
        if _read(path).startswith(holder):
            remove_file(path / LEASE)


def _wait_for_lapse(path: Path, seen: str) -> None:
    log.info(f"Waiting up to {RENEWAL_SECONDS * _RENEWALS_MISSED:.0f} s to see whether the last job is still alive.")
    for _ in range(_RENEWALS_MISSED):
        time.sleep(RENEWAL_SECONDS)
        if not (now := _read(path)):
            return
        if now != seen:
            raise _taken(path)


def _taken(path: Path) -> UserError:
    return UserError(f"Another job is writing to {path}. Wait for it, or choose another workdir.")


def _read(path: Path) -> str:
    """In one request. Opening a bucket's file takes two, and fails if a renewal comes between them."""
    try:
        return read_range(path / LEASE, 0, 4096).decode()
    except FileNotFoundError:
        return ""
