"""Cloud TPU VMs, as a queued resource that launch/tpu.sh creates, watches and deletes."""

import os
import re
import sys

from visuomotor.errors import UserError
from visuomotor.launch import wheels
from visuomotor.launch.cloud import in_cloud, place, tpu_type
from visuomotor.launch.job import Job, Submission, require_range, train_line
from visuomotor.launch.shell import script

_RUNTIMES = {
    "v4": "tpu-ubuntu2204-base",
    "v5e": "v2-alpha-tpuv5-lite",
    "v5p": "v2-alpha-tpuv5",
    "v6e": "v2-alpha-tpuv6e",
}
_FOLDER = "visuomotor-job"  # In each host's home.


def submission(job: Job, zone: str, project: str | None, spot: bool, passed: list[str], grace: int) -> Submission:
    job = in_cloud(job, mount_flag="--metadata-from-file")  # A start-up script can mount a disk.
    require_range("--grace", grace, 1, 65535)
    for variable in passed:
        if not re.fullmatch(r"[A-Z_][A-Z0-9_]*", variable):  # Not repeated in the message: it may hold a secret.
            raise UserError("--env takes only a variable's name, in capitals. Export its value before you launch.")
        if variable not in os.environ:
            raise UserError(f"--env names {variable}, which is not set. Export it before you launch.")

    nodes = [f"--node-count={job.slices}", f"--node-prefix={job.name}"] if job.slices > 1 else [f"--node-id={job.name}"]
    request = [*nodes, f"--accelerator-type={tpu_type(job.pod)}", f"--runtime-version={_RUNTIMES[job.pod.chip.name]}"]
    where, packed = place(zone, project), wheels.pack_installed()
    controller = script(
        "tpu.sh",
        name=job.name,
        place=where,
        request=[*request, *(["--spot"] if spot else []), *job.flags],
        hosts=job.pod.hosts * job.slices,
        folder=_FOLDER,
        passed=passed,
        max_restarts=job.max_restarts,
    )
    host = script(
        "tpu_host.sh",
        train_line(job),
        name=job.name,
        place=where,
        python="{}.{}".format(*sys.version_info),
        packages=[f"./{file}{'[tpu,s3,wandb]' if file.startswith('visuomotor-') else ''}" for file in packed],
        grace=grace,
    )
    attachments = packed | {"constraints.txt": wheels.constraints().encode()}
    return Submission(
        ["bash", "{folder}/tpu.sh"],
        {"tpu.sh": controller, f"{_FOLDER}/tpu_host.sh": host},
        {f"{_FOLDER}/{file}": content for file, content in attachments.items()},
    )
