"""Sees to it that when one of a job's hosts fails or vanishes, all end with the reason."""

import atexit
import os
import sys
import threading
import time
from typing import NoReturn

from visuomotor import hosts
from visuomotor.errors import HostLost, Interrupted

_BEAT_SECONDS = 0.5
_GRACE_SECONDS = 2  # For a host to reach its own account of a failure that all share.


class Watch(threading.Thread):
    """Beats, listens to the next host's beat, and looks for a failure. The main thread may be stuck in a collective."""

    def __init__(self, group: hosts.Group, timeout: int) -> None:
        super().__init__(daemon=True)
        self._group, self._timeout, self.done = group, timeout, threading.Event()
        self._code: int | None = None  # Set once this host has its own failure to report.

    def fail(self, error: BaseException) -> None:
        self._code = error.status if isinstance(error, Interrupted) else 1
        message = error.message if isinstance(error, Interrupted) else f"host {self._group.index} failed: {error!s}"
        self._group.report_failure(message, self._code)
        atexit.register(self._exit, self._code, 0)  # JAX's own shutdown would wait for hosts that are gone.

    def silent_host(self) -> HostLost | None:
        try:
            beats = [self._group.peek(f"beat/{host}") for host in range(self._group.count)]
            time.sleep(4 * _BEAT_SECONDS)
            if failure := self._group.peek("failure"):
                self._end(*failure[0])
            silent = [host for host, beat in enumerate(beats) if beat == self._group.peek(f"beat/{host}")]
        except RuntimeError:
            silent = [0]
        return HostLost(f"Host {silent[0]}") if silent else None

    def run(self) -> None:
        group, neighbour = self._group, (self._group.index + 1) % self._group.count
        last, heard = None, time.monotonic()
        try:
            while not (failure := group.peek("failure")):
                group.put(f"beat/{group.index}", time.monotonic())
                if (beat := group.peek(f"beat/{neighbour}")) != last:
                    last, heard = beat, time.monotonic()
                elif time.monotonic() - heard > self._timeout:
                    lost = HostLost(f"Host {neighbour}")
                    self._group.report_failure(lost.message, lost.status)
                if self.done.wait(_BEAT_SECONDS):
                    return
        except RuntimeError:  # The store is on the first host.
            if self.done.is_set():
                return
            lost = HostLost("Host 0")
            failure = [[lost.message, lost.status]]
        time.sleep(_GRACE_SECONDS)
        self._end(*failure[0])

    def _end(self, message: str, code: int) -> NoReturn:
        if self._code is None:
            print(f"visuomotor: error: {message}", file=sys.stderr)
        self._exit(code if self._code is None else self._code, 0 if self._code is None else _GRACE_SECONDS)

    def _exit(self, code: int, after: float) -> NoReturn:
        """The first host leaves last, since the others read the reason from it."""
        time.sleep(after + (self._group.index == 0) * (_GRACE_SECONDS + 3 * _BEAT_SECONDS))
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(code)
