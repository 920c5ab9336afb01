"""Does a project's measuring in a thread, while the reviewer goes on."""

import logging
import threading
from collections.abc import Iterator

from robointer_jax.annotate.measuring import Job, Measurer
from robointer_jax.sheet import GRIPPER
from visuomotor.errors import UserError

log = logging.getLogger(__name__)


class Background:
    def __init__(self, measurer: Measurer) -> None:
        self.faults: dict[str, str] = {}  # By episode. Its next edit tries again.
        self._measurer, self._latest, self._woken = measurer, "", threading.Event()
        self._begun: dict[tuple[str, int, str], Iterator[None]] = {}
        self._is_closing = False
        self._thread = threading.Thread(target=self._work, name="tracking", daemon=True)
        self._woken.set()
        self._thread.start()

    def wake(self, key: str) -> None:
        """After an edit, whose episode goes first."""
        self._latest = key
        self.faults.pop(key, None)
        self._woken.set()

    def close(self) -> None:
        self._is_closing = True
        self._woken.set()
        self._thread.join()
        self._begun.clear()

    def _work(self) -> None:
        while self._woken.wait() and not self._is_closing:
            self._woken.clear()
            self._begun = {job: steps for job, steps in self._begun.items() if self._measurer.still_wants(*job)}
            try:
                for job in self._measurer.jobs(self._latest):
                    if self._woken.is_set() or self._is_closing:
                        break
                    if job.key not in self.faults or job.object == GRIPPER:
                        self._run(job)
            except Exception as error:
                self._fail(self._latest, error)

    def _run(self, job: Job) -> None:
        """An edit puts it aside, so that a new click shows its mask at once."""
        try:
            for _ in (steps := self._begun.pop(job[:3], None) or job.start()):
                if self._woken.is_set() or self._is_closing:
                    self._begun[job[:3]] = steps
                    return
        except Exception as error:
            self._fail(job.key, error)

    def _fail(self, key: str, error: Exception) -> None:
        """The page shows it, and other episodes go on."""
        is_explained = isinstance(error, UserError | OSError)
        if (fault := str(error) if is_explained else repr(error)) not in self.faults.values():
            log.error(fault, exc_info=not is_explained)
        self.faults[key] = fault
