"""SIGTERM, which schedulers send before they take a machine away."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator

from visuomotor.errors import Preempted


@contextlib.contextmanager
def _on_sigterm(handle: Callable[[], None]) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, lambda *_: handle())
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before or signal.SIG_DFL)


def _stop() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Schedulers may send several.
    raise Preempted("stopped by SIGTERM. Run the same command to resume.")


def stoppable() -> contextlib.AbstractContextManager[None]:
    """For work that keeps its own progress: SIGTERM ends it at once, and releases what it holds."""
    return _on_sigterm(_stop)


@contextlib.contextmanager
def deferred() -> Iterator[Callable[[], bool]]:
    """For work that must save first. Yields whether SIGTERM has come; if it has, leaving the block stops the job."""
    received: list[bool] = []
    with _on_sigterm(lambda: received.append(True)):
        yield lambda: bool(received)
    if received:
        _stop()
