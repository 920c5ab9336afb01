"""What is to be run, checked before anything is submitted, and the line of shell that runs it on a host."""

import dataclasses
import json
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from visuomotor.errors import UserError
from visuomotor.files import digest
from visuomotor.hardware import Pod
from visuomotor.launch.shell import join, quote
from visuomotor.presets import find_system, load_config, preset_files
from visuomotor.storage import local_path
from visuomotor.train.mesh import mesh_shape

_NAME = re.compile(r"[a-z]([-a-z0-9]{0,38}[a-z0-9])?")  # xpk's rule, which is the strictest.
_SECRET = re.compile(r"\b(\w*(?:API_KEY|ACCESS_KEY|TOKEN|SECRET|PASSWORD))=")


@dataclasses.dataclass(frozen=True)
class Job:
    name: str
    preset: str | None
    values: dict[str, Any]  # The config, after the overrides.
    overrides: Mapping[str, str]
    data: Sequence[str]
    workdir: str
    cache: str | None
    pod: Pod
    slices: int
    max_restarts: int
    flags: Sequence[str]


class Submission(NamedTuple):
    """`command` runs with `{folder}` standing for a new folder that holds the files."""

    command: list[str]
    scripts: Mapping[str, str] = {}
    attachments: Mapping[str, bytes] = {}


def make_job(
    config: str,
    overrides: Mapping[str, str],
    data: Sequence[str],
    workdir: str,
    pod: Pod,
    slices: int,
    name: str | None,
    max_restarts: int,
    flags: Sequence[str],
) -> Job:
    require_range("--slices", slices, 1, 1024)
    require_range("--max-restarts", max_restarts, 0, 10**6)
    for path in (workdir, *data):
        if not is_bucket(path):
            _require_local(path)
    for flag in flags:
        if not flag.startswith("-"):
            raise UserError(f"--flag is '{flag}'. Give the flag and its value as one word, as in --flag=--NAME=VALUE.")
        if secret := _SECRET.search(flag):
            raise UserError(f"A --flag would put {secret[1]} in a command line. See Secrets in docs/launch.md.")
    if name is not None and not _NAME.fullmatch(name):
        raise UserError(
            f"--name is '{name}'. Use up to 40 lower-case letters, digits and inner hyphens, a letter first."
        )
    loaded = load_config(config, overrides)
    values, settings = loaded.to_dict(), find_system(loaded.get("system")).settings_of(loaded)
    mesh_shape(settings.mesh, pod.chips * slices, settings.batch_size, settings.compute.microbatches)
    preset = config if config in preset_files() else None
    cache = os.environ.get("VISUOMOTOR_CACHE") or None
    return Job(
        name or _name_for(workdir), preset, values, overrides, data, workdir, cache, pod, slices, max_restarts, flags
    )


def train_line(job: Job, program: Sequence[str] = ("visuomotor",)) -> str:
    """It ends in `exec`, so that a signal to its shell reaches the trainer."""
    variables = {"VISUOMOTOR_DEVICES": str(job.pod.chips * job.slices), "VISUOMOTOR_CACHE": job.cache}
    steps = ["export " + " ".join(f"{name}={quote(value)}" for name, value in variables.items() if value)]
    if job.preset is None:
        # A file travels as its values: what it imports or reads is not on the hosts, and it may be edited meanwhile.
        lines = [
            "import json, ml_collections",
            f'def get_config(): return ml_collections.ConfigDict(json.loads(r"""{_as_json(job.values)}"""))',
        ]
        steps.append(f"config=$(mktemp) && printf '%s\\n' {join(lines)} >\"$config\"")
    words = [f"--data={path}" for path in job.data] + [f"--workdir={job.workdir}"]
    words += [f"--config.{key}={value}" for key, value in job.overrides.items()]
    config = quote(job.preset) if job.preset else '"$config"'
    return " && ".join([*steps, f"exec {join(program)} train {config} {join(words)}"])


def require_range(flag: str, value: int, least: int, most: int) -> None:
    if not least <= value <= most:
        raise UserError(f"{flag} is {value}. Give a number from {least} to {most}.")


def is_bucket(path: str) -> bool:
    """By its spelling alone: opening a bucket's path looks for credentials."""
    return bool(re.match(r"(gs|s3)://[^/]", path))


def _require_local(path: str) -> None:
    if "://" in path:
        raise UserError(f"{path} is a URL that cannot be read. Give a local path, gs://BUCKET/... or s3://BUCKET/...")
    local_path(path)


def _name_for(workdir: str) -> str:
    """At most 28 characters, which is xpk's limit on some clusters."""
    whole = workdir.rstrip("/") if is_bucket(workdir) else str(local_path(workdir))
    stem = re.sub(r"[^a-z0-9]+", "-", whole.rpartition("/")[2].lower()).lstrip("-0123456789")[:21].rstrip("-")
    return f"{stem or 'run'}-{digest(whole)[:6]}"


def _as_json(values: Mapping[str, Any]) -> str:
    """JSON never has three quotes in a row, so a raw string can hold it."""
    return json.dumps(values, default=lambda value: value.tolist() if hasattr(value, "tolist") else str(value))
