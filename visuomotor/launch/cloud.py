"""What Cloud TPU VMs and GKE have in common."""

import dataclasses
import logging
import re
from typing import Any

from visuomotor.backbones import hub
from visuomotor.errors import UserError
from visuomotor.hardware import Pod
from visuomotor.launch.job import Job, is_bucket
from visuomotor.settings import flatten
from visuomotor.storage import local_path

log = logging.getLogger(__name__)


def in_cloud(job: Job, mount_flag: str) -> Job:
    """The job for TPU hosts, which see none of this machine's files. They see a disk only if `mount_flag` is passed."""
    if job.pod.chip.platform != "tpu":
        raise UserError(
            f"--devices names {job.pod.chip.name} GPUs. Name a TPU slice, or use `visuomotor launch slurm`."
        )
    chips, is_flat = job.pod.chips, not job.pod.chip.counted_twice
    if not (chips in (1, 4, 8, 16, 32, 64, 128, 256) if is_flat else chips in (4, 8, 16, 32) or chips % 64 == 0):
        example = f"{job.pod.chip.name}-32"
        raise UserError(f"No {job.pod.chip.name} slice has {chips} chips. Name one such as {example}, or add --slices.")
    if not is_bucket(job.workdir):
        raise UserError(f"--workdir is {job.workdir}, which the hosts cannot share. Give gs://BUCKET/FOLDER.")
    if any(flag.startswith(mount_flag) for flag in job.flags):
        return job
    if (file := str(job.values.get("task", "")).rpartition(":")[0]).endswith(".py"):
        raise UserError(f"task is in {file}, which the hosts cannot see. Give MODULE:NAME; see docs/tasks.md.")
    inputs = [("--data", path) for path in job.data]
    inputs += [(key, value) for key, value in flatten(job.values) if _is_input(key, value)]
    for what, path in inputs:
        if not is_bucket(path):
            raise UserError(f"{what} is {path}, which the hosts cannot see. Copy it to a bucket and give gs://...")
    if job.cache and not is_bucket(job.cache) and job.pod.hosts * job.slices > 1:
        log.warning("The hosts cannot share VISUOMOTOR_CACHE, %s. They will use a cache beside the workdir.", job.cache)
        return dataclasses.replace(job, cache=None)
    return job


def tpu_type(pod: Pod) -> str:
    """A slice's name as gcloud and xpk spell it."""
    return f"{pod.chip.name.replace('v5e', 'v5litepod')}-{pod.chips * (1 + pod.chip.counted_twice)}"


def place(zone: str, project: str | None) -> list[str]:
    if not re.fullmatch(r"[a-z]+-[a-z]+\d+-[a-z0-9]+", zone):
        raise UserError(f"--zone is '{zone}'. Give a zone, such as us-west4-a.")
    if project is not None and not re.fullmatch(r"[a-z0-9][-a-z0-9.:]*", project):
        raise UserError(f"--project is '{project}'. Give the project's ID, which `gcloud projects list` shows.")
    return [f"--zone={zone}", *([f"--project={project}"] if project else [])]


def _is_input(key: str, value: Any) -> bool:
    if not value:
        return False
    if key.endswith(("backbone", ".model", ".pretrained", ".lpips")) or key == "vae":  # A folder, or a hub name.
        return isinstance(value, str) and (value.startswith(("/", ".", "~")) or local_path(value).is_dir())
    if key in ("tokenizer", "planner", "foresight.world") and not is_bucket(value):
        return not hub.is_hub_name(value) or local_path(value).parent.exists()
    return key in ("init_from", "target.vae") or key.startswith("annotations.")
