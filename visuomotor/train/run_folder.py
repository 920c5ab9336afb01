"""Reads a run folder. docs/runs.md describes the format."""

import dataclasses
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from visuomotor import hosts
from visuomotor.backbones import hub
from visuomotor.data.clips import ClipSource
from visuomotor.data.normalization import ActionRange
from visuomotor.data.splits import Split
from visuomotor.errors import UserError
from visuomotor.files import read_json, require_form
from visuomotor.storage import PathLike, any_path, reaching
from visuomotor.train import checkpoints
from visuomotor.train.run_record import RunRecord

FORMAT_VERSION = 2
_REQUIRED = {"format_version", "id", "config", "inputs", "data", "stages"}


class Span(NamedTuple):
    """A stage's place in the run's steps."""

    name: str
    start: int
    steps: int

    @property
    def stop(self) -> int:
        return self.start + self.steps


@dataclasses.dataclass(frozen=True)
class Run:
    path: Path
    record: dict[str, Any]  # run.json
    _steps: list[int | None] | None = None

    @property
    def spans(self) -> list[Span]:
        return [Span(stage["name"], stage["start"], stage["steps"]) for stage in self.record["stages"]]

    @property
    def backbone(self) -> Path:
        return self.path / "backbone"

    def checkpoints(self, span: Span) -> Path:
        return self.path / "checkpoints" / span.name

    def saved_steps(self) -> dict[Span, int]:
        """The stages that have a checkpoint, in order, with the step of each one's latest."""
        steps = zip(self.spans, self._steps or self._latest_steps(), strict=True)
        return {span: step for span, step in steps if step is not None}

    def pinned(self) -> "Run":
        """The run with the checkpoints that the first host sees now, so that all hosts load the same."""
        return dataclasses.replace(self, _steps=hosts.first(self._latest_steps))

    def _latest_steps(self) -> list[int | None]:
        return [checkpoints.latest_step(self.checkpoints(span)) for span in self.spans]

    def model(self, span: Span, backend: str | None = None) -> tuple[Any, Any]:
        """A stage's latest parameters and task state, on one device: a `cpu` for those that no other would hold."""
        return checkpoints.restore_model(self.checkpoints(span), self.saved_steps()[span], backend)

    def latest(self) -> tuple[Span, int]:
        if not (saved := self.saved_steps()):
            raise UserError(f"{self.path} has no checkpoint yet. Run its `visuomotor train` command first.")
        return saved.popitem()

    def unfinished(self) -> str:
        """A sentence that says so, or ''."""
        step, stop = self.latest()[1], self.spans[-1].stop
        return f"The run is unfinished: these are the weights of step {step:,} of {stop:,}." if step < stop else ""

    def splits(self) -> list[Split]:
        table = self._episodes()
        return [Split(table[f"train_{n}"], table[f"held_out_{n}"]) for n in range(len(self.record["data"]))]

    def action_ranges(self) -> list[ActionRange]:
        return [ActionRange(scale["low"], scale["high"]) for scale in self.record["action_ranges"]]

    def trained_ids(self) -> np.ndarray:
        """The episodes that these weights have seen, in this run or in those that it started from."""
        return self._episodes()["trained_ids"]

    def block(self, sources: Sequence[ClipSource]) -> list[int]:
        """Each source's draws in a block. Format 1 stored none: it shared out 1,024 by clips, after one for each."""
        if "block" in self.record:
            return self.record["block"]
        sizes = [source.clip_counts[split.train].sum() for source, split in zip(sources, self.splits(), strict=True)]
        edges = np.round(np.cumsum(sizes) / sum(sizes) * max(1024 - len(sizes), 0)).astype(int)
        return (1 + np.diff(edges, prepend=0)).tolist()

    def _episodes(self) -> Any:
        return np.load(io.BytesIO((self.path / "episodes.npz").read_bytes()))


def find_trained(name: PathLike) -> Path:
    """The folder of a run or of an exported model, which may be named as on the hub."""
    with reaching(path := any_path(name)):
        if (path / "run.json").is_file() or hub.has_model(path):
            return path
        if path.is_file():
            raise UserError(f"{path} is a file. Give a run folder; `visuomotor import` converts another's checkpoint.")
        # A mistyped path is not sent to the hub: only OWNER/NAME is, where no folder OWNER lies here.
        if isinstance(name, str) and hub.is_hub_name(name) and not path.parent.exists():
            return hub.find_model(name, "*/config.json", "*/tokenizer.json")
    raise UserError(f"{path} is not a run folder: it has no run.json. Give a run, an exported model or a hub name.")


def open_run(workdir: PathLike) -> Run:
    path = any_path(workdir)
    with reaching(path):
        if not (path / "run.json").is_file():
            raise UserError(
                f"{path} is not a run folder: it has no run.json. Give the --workdir of a `visuomotor train`."
            )
        record = read_json(path / "run.json")
    if (version := record.get("format_version", FORMAT_VERSION)) not in (1, FORMAT_VERSION):
        raise UserError(
            f"{path} has run format {version}, and this release reads up to {FORMAT_VERSION}. Upgrade visuomotor."
        )
    if missing := _REQUIRED - set(record):
        raise UserError(
            f"{path / 'run.json'} lacks {', '.join(sorted(missing))}. Choose a workdir that visuomotor made."
        )
    require_form(record, RunRecord, path / "run.json")
    return Run(path, _from_format_1(record) if version == 1 else record)


def _from_format_1(record: dict[str, Any]) -> dict[str, Any]:
    """Its sources had no records: one camera, and some fields as the action, all taken as stored."""

    def source(old: dict[str, Any]) -> dict[str, Any]:
        own = {"camera": old["camera"], "action": ",".join(old["action"])}
        return {"content": old["content"], "record": own, "stride": old["stride"], "weight": 1.0}

    sources = {name: source(old) for name, old in record["inputs"]["data"].items()}
    return record | {"format_version": FORMAT_VERSION, "inputs": record["inputs"] | {"data": sources}}
