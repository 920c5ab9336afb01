"""How much runs at once."""

import collections
import ctypes
import os
import platform
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from typing import Any, TypeVar

T = TypeVar("T")

_MOST_DEFAULT_WORKERS = 16
_FEW_CORES = 4
_GLIBC_OPTIONS = {"M_ARENA_MAX": (-8, 1), "M_MMAP_MAX": (-4, 0), "M_TRIM_THRESHOLD": (-1, -1)}


def worker_count(workers: int) -> int:
    """`workers`, or for 0 one for each core that this process may use."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return workers or min(cores, _MOST_DEFAULT_WORKERS)


def in_order(pool: Executor, work: Callable[[Any], T], jobs: Iterable[Any]) -> Iterator[T]:
    """The pool's `map`, which takes jobs only as it needs them."""
    running: collections.deque[Future[T]] = collections.deque()
    for job in jobs:
        running.append(pool.submit(work, job))
        if len(running) > 2 * worker_count(0):
            yield running.popleft().result()
    yield from (future.result() for future in running)


def keep_freed_memory() -> None:
    """XLA's CPU backend frees a step's scratch memory each time, and faulting it in again takes a third of the step.

    Only glibc's main arena can keep blocks that large, and only a few threads can share one arena without waiting.
    """
    if platform.libc_ver()[0] == "glibc" and worker_count(0) <= _FEW_CORES:
        for option, value in _GLIBC_OPTIONS.values():
            ctypes.CDLL(None).mallopt(option, value)
