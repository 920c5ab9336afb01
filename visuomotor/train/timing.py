"""How fast training goes, and a profile of some of its steps."""

import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import jax

from visuomotor import hosts
from visuomotor.config import ProfileConfig

log = logging.getLogger(__name__)

T = TypeVar("T")
RATES = ("steps_per_second", "clips_per_second", "share_of_peak", "input_wait")


class Clock:
    """Rates since the last logged step."""

    def __init__(self, step: int, batch_size: int, ideal_seconds: float) -> None:
        """`ideal_seconds` is what a step would take at the devices' peak."""
        self._step, self._batch_size, self._time, self._waited = step, batch_size, time.perf_counter(), 0.0
        self._ideal_seconds = ideal_seconds

    def wait_for(self, fetch: Callable[[], T]) -> T:
        began = time.perf_counter()
        batch = fetch()
        self._waited += time.perf_counter() - began
        return batch

    def lap(self, step: int) -> dict[str, float]:
        now = time.perf_counter()
        speed, waiting = (step - self._step) / (now - self._time), self._waited / (now - self._time)
        self._step, self._time, self._waited = step, now, 0.0
        return dict(zip(RATES, (speed, speed * self._batch_size, speed * self._ideal_seconds, waiting), strict=True))


class Profiler:
    """Traces the first host during the steps that the config names, for TensorBoard or XProf."""

    def __init__(self, config: ProfileConfig, folder: Path) -> None:
        self._steps = range(config.start, config.start + config.steps if hosts.is_first() else 0)
        self._folder, self._is_on = folder, False

    def before(self, step: int, queued: Any) -> None:
        if (step in self._steps) == self._is_on:
            return
        jax.block_until_ready(queued)
        if self._is_on:
            self.close()
        else:
            jax.profiler.start_trace(self._folder)
            self._is_on = True

    def close(self) -> None:
        if self._is_on:
            jax.profiler.stop_trace()
            self._is_on = False
            log.info("The profile is in the run's tensorboard folder.")
