"""What a run is put through on a pod, with terra/debug in real processes on loopback. Nothing here is timed.

shapes: 1, 2 and 4 hosts in each mesh shape, as the largest relative difference from one host's losses.
moves: a run stopped by SIGTERM on 4 hosts goes on with 1 and with 2, after their own disks are wiped.
kills: a run on 2 hosts gets `kill -9` at random moments of each phase, and must end with an unbroken run's bits.
`ratio` is 1 if all of it holds, and otherwise the benchmark fails.
"""

import argparse
import random
import shutil
import signal
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.jobs import Job
from benchmarks.timing import emit
from tests.helpers import assert_trees_equal, train_arguments, write_squares
from visuomotor.train.metrics import read_metrics
from visuomotor.train.run_folder import open_run

TOLERANCE = 1e-4
SHAPES = [(2, 1, 1), (2, 2, 1), (2, 1, 2), (4, 1, 1), (4, 2, 2)]  # Hosts, fsdp, tensor. The moves add (4, 4, 1).
# Wide enough for `fsdp` to split the weights.
WIDE = {"model__width": 64, "dtype": "float32"}


def start(data: Path, run: Path, hosts: int, **settings: Any) -> Job:
    patience = {"VISUOMOTOR_HOST_TIMEOUT": str(10 * hosts)}
    return Job(
        ["-m", "visuomotor", *train_arguments(data, run, **WIDE, **settings)],
        run.parent / "disks",
        hosts,
        env=lambda _: patience,
    )


def finish(job: Job, run: Path) -> list[float]:
    assert not any(job.wait(1800)), job.log()
    rows = read_metrics(run)
    assert [row["step"] for row in rows] == list(range(1, len(rows) + 1))
    return [row["loss"] for row in rows]


def shapes_and_moves(folder: Path) -> dict[str, float]:
    data = write_squares(folder / "squares")
    reference = finish(start(data, folder / "one", 1), folder / "one")
    found = {}

    def compare(name: str, job: Job, run: Path) -> None:
        found[name] = max(abs(ours / theirs - 1) for ours, theirs in zip(finish(job, run), reference, strict=True))
        print(name, found[name], flush=True)
        assert found[name] < TOLERANCE

    for hosts, fsdp, tensor in SHAPES:
        run = folder / (name := f"{hosts} hosts, fsdp {fsdp}, tensor {tensor}")
        compare(name, start(data, run, hosts, mesh__fsdp=fsdp, mesh__tensor=tensor), run)
    job = start(data, stopped := folder / "stopped", 4, mesh__fsdp=4)
    assert job.until(lambda: len(read_metrics(stopped)) > 21), job.log()
    job.processes[2].send_signal(signal.SIGTERM)
    assert job.wait() == [143] * 4, job.log()
    for hosts in (1, 2):
        shutil.rmtree(folder / "disks")
        run = shutil.copytree(
            stopped, folder / (name := f"4 hosts with fsdp 4 to step {open_run(stopped).latest()[1]}, then {hosts}")
        )
        compare(name, start(data, run, hosts), run)
    return found


def kills(folder: Path, seed: int) -> dict[str, Any]:
    data, rng = write_squares(folder / "squares", range(600), per_shard=1), random.Random(seed)
    settings = {"mesh__fsdp": 2, "steps": 60, "refine_steps": 40, "checkpoint_every": 4}
    whole, run = folder / "unbroken" / "run", folder / "killed" / "run"
    expected = finish(start(data, whole, 2, **settings), whole)
    cache = run.parent / "visuomotor-cache"
    shutil.copytree(whole.parent / cache.name / "xla", cache / "xla")  # Only to save time.

    def has(pattern: str, count: int) -> Callable[[], bool]:
        """That many more files than the job began with."""
        return lambda: sum(path.stat().st_mtime > started for path in cache.glob(pattern)) >= count

    def is_past(step: int, saving: bool) -> Callable[[], bool]:
        def check() -> bool:
            is_saving = any(run.glob("checkpoints/*/*-tmp*"))
            return "at step" in job.log() and len(read_metrics(run)) >= step and (is_saving or not saving)

        return check

    moments = [("indexing", has("index*/*/pieces/*.npz", count)) for count in rng.sample(range(1, 60), 4)]
    moments += [("columns", has("columns/*/*.npy", count)) for count in rng.sample(range(1, 120), 4)]
    for number, step in enumerate([*sorted(rng.sample(range(1, 57), 6)), *sorted(rng.sample(range(61, 93), 6))]):
        phase = f"{'stage 1' if step <= 60 else 'stage 2'}{', saving' * (number % 2)}"
        moments.append((phase, is_past(step, saving=bool(number % 2))))
    done = []
    for phase, has_come in moments:
        started, job = time.time(), start(data, run, 2, **settings)
        assert job.until(has_come), job.log()
        time.sleep(rng.uniform(0, 0.03))
        for host in (victims := rng.choice([[0], [1], [0, 1]])):
            job.processes[host].kill()
        began, codes = time.monotonic(), job.wait(120)
        done.append({"phase": phase, "codes": codes, "seconds_to_end": time.monotonic() - began})
        print(done[-1], job.log(1 - victims[0]).strip().splitlines()[-1:], flush=True)
        assert all(code in (-9, -6, 42) for code in codes), job.log(1 - victims[0])
    assert finish(start(data, run, 2, **settings), run) == expected
    assert_trees_equal(*(one.model(one.latest()[0]) for one in map(open_run, (run, whole))))
    return {
        "kills": len(done),
        "longest_seconds_to_end": max(one["seconds_to_end"] for one in done),
        "bit_identical": True,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["shapes", "kills"])
    parser.add_argument("--seed", type=int, default=0)
    arguments, results = parser.parse_args(), {}
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.only != "kills":
            results["loss_difference"] = shapes_and_moves(Path(scratch, "shapes"))
        if arguments.only != "shapes":
            results |= kills(Path(scratch, "kills"), arguments.seed)
    emit(results | {"ratio": 1})


if __name__ == "__main__":
    main()
