"""What the comparisons of `visuomotor reproduce` share."""

import dataclasses
from pathlib import Path
from typing import Any, TypeVar

from visuomotor import hosts
from visuomotor.errors import UserError
from visuomotor.files import cache_root, claimed, digest, local_cache, read_json, write_json
from visuomotor.settings import validate
from visuomotor.sim.recording import Recording
from visuomotor.storage import is_remote, list_folder
from visuomotor.train.workdir import require_same

T = TypeVar("T")
_OUTPUTS = ("results.json", "comparison.json", "report.html", "runs")


def take_settings(kind: type[T], overrides: dict[str, Any]) -> T:
    """A comparison's own settings, which are removed from `overrides`."""
    names = [field.name for field in dataclasses.fields(kind)]  # type: ignore[arg-type]
    return validate(kind, {name: overrides.pop(name) for name in names if name in overrides})


def claim(folder: Path, fixed: dict[str, Any]) -> None:
    """Takes a workdir. A budget cannot grow in place, since rows that started from others would not follow them."""
    if (record := folder / "reproduction.json").exists() and list_folder(folder / "runs")[1]:
        require_same(folder, read_json(record), fixed, may_differ=["format_version"])
    elif taken := [name for name in _OUTPUTS if not record.exists() and (folder / name).exists()]:
        raise UserError(
            f"{folder} is not a comparison's folder, yet it has {', '.join(taken)}. Choose another workdir."
        )
    write_json(record, {"format_version": 1} | fixed)


def recorded(name: str, recording: Recording) -> Path:
    """Demonstrations, recorded once into the cache."""
    if hosts.group.count > 1 and is_remote(cache_root()):
        raise UserError("Hosts cannot share a recording through a bucket. Use one host, or set --config.episodes=0.")
    with claimed(path := local_cache() / "recordings" / digest(dataclasses.asdict(recording)) / name):
        if not list_folder(path)[1]:
            from visuomotor.sim.metaworld import record

            record(path, recording)
    return path
