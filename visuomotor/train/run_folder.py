"""Reads a run folder. docs/runs.md describes the format."""

import dataclasses
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from visuomotor.data.splits import Split
from visuomotor.errors import UserError
from visuomotor.files import PathLike, local_path, read_json
from visuomotor.train import checkpoints

FORMAT_VERSION = 1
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

    @property
    def spans(self) -> list[Span]:
        return [Span(**stage) for stage in self.record["stages"]]

    @property
    def backbone(self) -> Path:
        return self.path / "backbone"

    def checkpoints(self, span: Span) -> Path:
        return self.path / "checkpoints" / span.name

    def saved_steps(self) -> dict[Span, int]:
        """The stages that have a checkpoint, in order, with the step of each one's latest."""
        steps = {span: checkpoints.latest_step(self.checkpoints(span)) for span in self.spans}
        return {span: step for span, step in steps.items() if step is not None}

    def latest(self) -> tuple[Span, int]:
        if not (saved := self.saved_steps()):
            raise UserError(f"{self.path} has no checkpoint yet. Run its `visuomotor train` command first.")
        return saved.popitem()

    def splits(self) -> list[Split]:
        with np.load(self.path / "episodes.npz") as table:
            return [Split(table[f"train_{n}"], table[f"held_out_{n}"]) for n in range(len(self.record["data"]))]

    def trained_ids(self) -> np.ndarray:
        """The episodes that these weights have seen, in this run or in those that it started from."""
        with np.load(self.path / "episodes.npz") as table:
            return table["trained_ids"]


def open_run(workdir: PathLike) -> Run:
    path = local_path(workdir)
    if not (path / "run.json").is_file():
        raise UserError(f"{path} is not a run folder: it has no run.json. Give the --workdir of a `visuomotor train`.")
    record = read_json(path / "run.json")
    if (version := record.get("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
        raise UserError(
            f"{path} has run format {version}, and this release reads {FORMAT_VERSION}. Upgrade visuomotor."
        )
    if missing := _REQUIRED - set(record):
        raise UserError(
            f"{path / 'run.json'} lacks {', '.join(sorted(missing))}. Choose a workdir that visuomotor made."
        )
    return Run(path, record)
