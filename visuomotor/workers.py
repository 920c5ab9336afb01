"""How much runs at once."""

import os

_MOST_DEFAULT_WORKERS = 16


def worker_count(workers: int) -> int:
    """`workers`, or for 0 one for each core that this process may use."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return workers or min(cores, _MOST_DEFAULT_WORKERS)
