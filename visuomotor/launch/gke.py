"""GKE, through xpk. The JobSet that it makes does the restarts, and frees the nodes at the end."""

import re

from visuomotor.errors import UserError
from visuomotor.launch.cloud import in_cloud, place, tpu_type
from visuomotor.launch.job import Job, Submission, require_range, train_line


def submission(job: Job, zone: str, project: str | None, cluster: str, image: str, grace: int) -> Submission:
    job = in_cloud(job, mount_flag="--storage")
    require_range("--grace", grace, 1, 65535)
    if job.pod.chip.name == "v5e" and job.pod.chips < 8:
        raise UserError("xpk has no v5e slice this small. Set --devices to v5e-8 or more.")
    # xpk pastes both into shell commands and YAML, unquoted.
    if not re.fullmatch(r"[a-z]([-a-z0-9]{0,38}[a-z0-9])?", cluster):
        raise UserError(f"--cluster is '{cluster}'. Give a name that `xpk cluster list` shows.")
    if not re.fullmatch(r"\w[-\w./:@]*\w", image, re.ASCII):
        raise UserError(f"--image is '{image}'. Give the name that it was pushed under, as REPOSITORY/NAME:TAG.")
    flags = [
        f"--cluster={cluster}",
        f"--workload={job.name}",
        *place(zone, project),
        f"--tpu-type={tpu_type(job.pod)}",
        f"--num-slices={job.slices}",
        f"--docker-image={image}",
        f"--max-restarts={job.max_restarts}",
        f"--termination-grace-period-seconds={grace}",
    ]
    return Submission(["xpk", "workload", "create", *flags, *job.flags, f"--command={train_line(job)}"])
