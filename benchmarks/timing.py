"""What the benchmarks share. Only the standard library is needed here."""

import json
import os
import platform
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

SHARED_RECORDINGS = Path(__file__).parents[2] / "shared" / "data" / "rlds" / "cr5_banana"


def seconds(
    work: Callable[[], Any], repeats: int, summary: Callable[[list[float]], float] = statistics.median
) -> float:
    """The time of a call, after one that is not counted. `work` must wait for its result."""
    work()
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return summary(times)


def default_data() -> str:
    """The real recordings where they are at hand, and the built-in sample elsewhere."""
    from visuomotor.commands import sample_path

    return str(SHARED_RECORDINGS if SHARED_RECORDINGS.exists() else sample_path())


def in_fresh_process(module: str, *arguments: Any) -> dict[str, Any]:
    """The JSON that a benchmark module prints last, with no thread pool or memory shared with another contender."""
    result = subprocess.run([sys.executable, "-m", module, *map(str, arguments)], capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stderr)
    return json.loads(result.stdout.splitlines()[-1])


def emit(results: dict[str, Any]) -> None:
    machine = f"{platform.machine()}, {os.cpu_count()} cores"
    rounded = json.loads(json.dumps(results), parse_float=lambda text: float(f"{float(text):.4g}"))
    print(json.dumps(rounded | {"machine": machine}), flush=True)
