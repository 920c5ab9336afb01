"""Progress of long work: a bar on a terminal or in a notebook, log lines elsewhere."""

import contextlib
import logging
import sys
import threading
import time
from collections.abc import Iterator
from typing import Protocol

from tqdm.auto import tqdm

log = logging.getLogger(__name__)

SECONDS_BETWEEN_LINES = 15


class Advance(Protocol):
    def __call__(self, count: int = 1, note: str = "") -> None: ...


@contextlib.contextmanager
def progress(title: str, total: int, unit: str, done: int = 0) -> Iterator[Advance]:
    """Yields a function, safe to call from any thread, that counts finished work."""
    interactive = sys.stderr.isatty() or "ipykernel" in sys.modules
    bar = tqdm(desc=title, total=total, initial=done, unit=f" {unit}", disable=not interactive or done == total)
    lock = threading.Lock()
    began = last_line = time.monotonic()
    initial, last_note = done, ""

    def advance(count: int = 1, note: str = "") -> None:
        nonlocal done, last_line, last_note
        with lock:
            done, last_note, now = done + count, note or last_note, time.monotonic()
            if interactive:
                bar.set_postfix_str(last_note, refresh=False)
                bar.update(count)
            elif done == total or now - last_line > SECONDS_BETWEEN_LINES:
                last_line = now
                rate = (done - initial) / max(now - began, 1e-6)
                log.info(f"{title}: {done:,}/{total:,} {unit}, {rate:,.1f}/s {last_note}".rstrip())

    with bar:
        yield advance
