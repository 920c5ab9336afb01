"""`visuomotor launch`: checks a job, then prints or runs what submits it."""

import shutil
import signal
import subprocess
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from visuomotor.errors import UserError
from visuomotor.hardware import parse_devices
from visuomotor.launch import gke, slurm, tpu
from visuomotor.launch.job import Submission, make_job
from visuomotor.launch.shell import join

# What builds the submission, the program that it needs, and how to get that.
_SCHEDULERS: dict[str, tuple[Callable[..., Submission], str, str]] = {
    "tpu": (tpu.submission, "gcloud", "Install the Google Cloud CLI"),
    "gke": (gke.submission, "xpk", "Install it in an environment of its own, as with `pipx install xpk`"),
    "slurm": (slurm.submission, "sbatch", "Launch from the cluster's login node"),
}


def launch(
    scheduler: str,
    config: str,
    data: Sequence[str],
    workdir: str,
    devices: str,
    name: str | None,
    max_restarts: int,
    flags: Sequence[str],
    dry_run: bool,
    overrides: Mapping[str, str],
    slices: int = 1,
    **options: Any,
) -> None:
    """Train on Cloud TPU VMs, GKE or Slurm, with restarts after preemption."""
    build, program, remedy = _SCHEDULERS[scheduler]
    job = make_job(config, overrides, data, workdir, parse_devices(devices), slices, name, max_restarts, flags)
    submission = build(job, **options)
    if dry_run:
        print(describe(submission))
    elif not shutil.which(program):
        raise UserError(f"{program} is not on the PATH. {remedy}, or add --dry-run to see what would run.")
    elif code := _submit(submission):
        if code in (130, -signal.SIGINT):
            raise KeyboardInterrupt
        raise UserError(
            f"The launch of {job.name} ended with code {code}. Put right what is shown above, and repeat it."
        )


def describe(submission: Submission) -> str:
    parts = [f"==> FOLDER/{name} <==\n{text}" for name, text in submission.scripts.items()]
    parts += [f"==> FOLDER/{name} <==\n({len(data):,} bytes)\n" for name, data in submission.attachments.items()]
    return "\n".join([*parts, f"==> command <==\n{join(_command(submission, 'FOLDER'))}"])


def _command(submission: Submission, folder: str) -> list[str]:
    paths = {f"{{folder}}/{name}": f"{folder}/{name}" for name in submission.scripts}
    return [paths.get(word, word) for word in submission.command]


def _submit(submission: Submission) -> int:
    files = {name: text.encode() for name, text in submission.scripts.items()} | dict(submission.attachments)
    with tempfile.TemporaryDirectory(prefix="visuomotor-") as folder:
        for name, data in files.items():
            Path(folder, name).parent.mkdir(exist_ok=True)
            Path(folder, name).write_bytes(data)
        child = subprocess.Popen(_command(submission, folder))
        # The child has a pod to delete: pass signals on and wait for it. One that nohup has switched off stays off.
        numbers = [n for n in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM) if signal.getsignal(n) != signal.SIG_IGN]
        before = {number: signal.signal(number, lambda number, _: child.send_signal(number)) for number in numbers}
        try:
            return child.wait()
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
