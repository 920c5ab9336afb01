"""Slurm: one task for each GPU, which is the layout that JAX detects."""

import logging
import re
import sys

from visuomotor.errors import UserError
from visuomotor.launch.job import Job, Submission, is_bucket, require_range, train_line
from visuomotor.launch.shell import script
from visuomotor.storage import local_path

log = logging.getLogger(__name__)


def submission(
    job: Job, partition: str | None, time: str | None, gpus_per_node: int | None, cpus_per_gpu: int, grace: int
) -> Submission:
    if job.pod.chip.platform != "cuda":
        raise UserError(f"--devices names a {job.pod.chip.name} TPU. Name GPUs, or use `visuomotor launch tpu`.")
    per_node = min(job.pod.chips, job.pod.chip.per_host) if gpus_per_node is None else gpus_per_node
    require_range("--gpus-per-node", per_node, 1, job.pod.chips)
    require_range("--cpus-per-gpu", cpus_per_gpu, 1, 1024)
    require_range("--grace", grace, 1, 65535)
    if job.pod.chips % per_node:
        raise UserError(f"{job.pod.chips} GPUs do not fill nodes of {per_node}. Change --devices or --gpus-per-node.")
    # Slurm may send its warning up to a minute early.
    if time is not None and 0 < _seconds(time) <= grace + 60:
        raise UserError(
            f"--time is {time}, which leaves nothing before the {grace} s to save. Raise it or cut --grace."
        )
    for path in job.data:
        if not is_bucket(path) and not local_path(path).exists():
            log.warning("%s does not exist on this machine. The job will fail unless the nodes have it.", path)

    flags = [
        f"--job-name={job.name}",
        f"--nodes={job.pod.chips // per_node}",
        f"--ntasks-per-node={per_node}",
        f"--gres=gpu:{per_node}",  # Not --gpus-per-task: each task has to see all the GPUs of its node.
        f"--cpus-per-task={cpus_per_gpu}",
        *([f"--partition={partition}"] if partition else []),
        *([f"--time={time}"] if time else []),
        f"--signal=TERM@{grace}",
        "--requeue",
        "--export=ALL",
        f"--output={job.name}-%j.log",
        "--open-mode=append",
    ]
    # The nodes share this Python, whether or not its environment is activated.
    train = train_line(job, [sys.executable, "-P", "-m", "visuomotor"])
    batch = script("slurm.sh", train, max_restarts=job.max_restarts)
    return Submission(["sbatch", *flags, *job.flags, "{folder}/slurm.sh"], {"slurm.sh": batch})


def _seconds(time: str) -> int:
    """0 stands for no limit, as it does for sbatch."""
    if time.upper() in ("UNLIMITED", "INFINITE"):
        return 0
    if not (match := re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", time)):
        raise UserError(f"--time is '{time}'. Give MINUTES, HOURS:MINUTES:SECONDS or DAYS-HOURS.")
    parts = list(map(int, match[2].split(":")))
    units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
    return int(match[1] or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False))
