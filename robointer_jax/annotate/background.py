"""Does a project's measuring in a thread, while the reviewer goes on."""

import logging
import threading

from robointer_jax.annotate.measuring import Measurer
from robointer_jax.sheet import GRIPPER
from visuomotor.errors import UserError

log = logging.getLogger(__name__)


class Background:
    def __init__(self, measurer: Measurer) -> None:
        self.faults: dict[str, str] = {}  # By episode. Its next edit tries again.
        self._measurer, self._latest, self._woken = measurer, "", threading.Event()
        self._thread = threading.Thread(target=self._work, name="tracking", daemon=True)
        self._woken.set()
        self._thread.start()

    def wake(self, key: str) -> None:
        """After an edit, whose episode goes first."""
        self._latest = key
        self.faults.pop(key, None)
        self._woken.set()

    def close(self) -> None:
        self._measurer.is_stopped = True
        self._woken.set()
        self._thread.join()
        self._measurer.is_stopped = False

    def _work(self) -> None:
        while self._woken.wait() and not self._measurer.is_stopped:
            self._woken.clear()
            key = self._latest
            try:
                for key, thing, run in self._measurer.jobs(self._latest):
                    if self._woken.is_set():
                        break
                    if key not in self.faults or thing == GRIPPER:
                        try:
                            run()
                        except Exception as error:
                            self._fail(key, error)
            except Exception as error:
                self._fail(key, error)

    def _fail(self, key: str, error: Exception) -> None:
        """The page shows it, and other episodes go on."""
        is_explained = isinstance(error, UserError | OSError)
        if (fault := str(error) if is_explained else repr(error)) not in self.faults.values():
            log.error(fault, exc_info=not is_explained)
        self.faults[key] = fault
