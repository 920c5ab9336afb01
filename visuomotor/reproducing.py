"""What the comparisons of `visuomotor reproduce` share."""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from visuomotor import hosts
from visuomotor.errors import UserError
from visuomotor.files import cache_root, claimed, digest, local_cache, read_json, write_json
from visuomotor.report.page import Section, write_page
from visuomotor.report.table import Table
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


def begin_simulated(folder: Path, data: object, fixed: dict[str, Any]) -> None:
    """`claim`, for a comparison that records its data and runs on one host."""
    if data or hosts.group.count > 1:
        raise UserError("This comparison records its own data, and runs on one host. Give no --data.")
    claim(folder, fixed)


def write_comparison(folder: Path, title: str, results: dict[str, Any], sections: Sequence[Section]) -> dict[str, Any]:
    """results.json, comparison.json and report.html, which begins with the findings and the rows."""
    write_json(folder / "comparison.json", results := {"format_version": 1} | results)
    write_json(folder / "results.json", results["rows"])
    table = Table.from_rows(results["rows"], results["headline_metrics"], results.get("shown_intervals"))
    write_page(folder / "report.html", title, [Section("Summary", [*results["findings"], table]), *sections])
    return results


def recorded(name: str, recording: Recording, annotate: Callable[..., None] | None = None) -> Path:
    """Demonstrations, recorded once into the cache. Those with annotations need a name of their own."""
    if hosts.group.count > 1 and is_remote(cache_root()):
        raise UserError("Hosts cannot share a recording through a bucket. Use one host, or set --config.episodes=0.")
    with claimed(path := local_cache() / "recordings" / digest(dataclasses.asdict(recording)) / name):
        if not list_folder(path)[1]:
            from visuomotor.sim.metaworld import record

            record(path, recording, annotate)
    return path
