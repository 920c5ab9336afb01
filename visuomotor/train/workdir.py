"""Takes a workdir for writing: starts a run in it, or checks that the run there is the one asked for."""

import itertools
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from visuomotor.data.splits import Split
from visuomotor.errors import UserError
from visuomotor.files import read_json, staged, write_json
from visuomotor.settings import differences
from visuomotor.storage import copy_files, list_files, remove_file, remove_folder
from visuomotor.train import checkpoints
from visuomotor.train.metrics import read_metrics
from visuomotor.train.run_folder import Run, open_run

log = logging.getLogger(__name__)

_RESULTS = ("eval.json", "report.html")
_OUTPUTS = ("checkpoints", "backbone", "episodes.npz", "metrics.jsonl", "tensorboard", *_RESULTS)


def started_run(path: Path) -> Run | None:
    """The run in a workdir, unless it has trained nothing and so may be replaced."""
    if path.is_file():
        raise UserError(f"The workdir {path} is a file. Choose a folder.")
    if (path / "run.json").exists():
        run = open_run(path)
        return run if run.saved_steps() or read_metrics(path) else None
    if taken := [name for name in _OUTPUTS if (path / name).exists()]:
        raise UserError(f"{path} is not a run folder, yet it has {', '.join(taken)}. Choose another workdir.")
    return None


def require_same(path: Path, old: Mapping[str, Any], new: Mapping[str, Any], may_differ: Sequence[str] = ()) -> None:
    if changes := differences(old, new, may_differ):
        raise UserError(f"{path} belongs to another run. Choose a new workdir, or restore:{changes}")


def begin_run(run: Run, splits: Sequence[Split], trained_ids: np.ndarray) -> None:
    write_json(run.path / "run.json", run.record)  # First, so that the folder is known as ours after a kill.
    remove_folder(run.backbone, "config.json")
    episodes = {f"{side}_{n}": part for n, split in enumerate(splits) for side, part in split._asdict().items()}
    with staged(run.path / "episodes.npz") as draft, draft.open("wb") as file:
        np.savez(file, allow_pickle=False, trained_ids=trained_ids, **episodes)


def continue_run(before: Run, run: Run) -> None:
    """Records the new paths and step counts. Stages after one that has grown start again."""
    spans, outdated = {span.name: span for span in run.spans}, []
    for old, step in before.saved_steps().items():
        if (new := spans.get(old.name)) is None:
            raise UserError(f"{run.path} has already trained stage {old.name}. Keep it, or choose a new workdir.")
        if new.start != old.start:
            outdated.append(before.checkpoints(old))
        elif step > new.stop:
            raise UserError(
                f"Stage {old.name} in {run.path} has already made {step - old.start:,} steps, more than the "
                f"{new.steps:,} asked for. Ask for at least as many, or choose a new workdir."
            )
    if outdated:
        log.warning(f"The later stages start again. The run as it was is now in {_archive(run.path)}.")
        for result in _RESULTS:
            remove_file(run.path / result)
        for folder in reversed(outdated):
            checkpoints.remove_stage(folder)
    write_json(run.path / "run.json", run.record)


def _archive(path: Path) -> Path:
    """A whole copy of the run, which loads and evaluates like any other once it has its run.json."""
    numbered = (path / "superseded" / str(number) for number in itertools.count(1))
    target = next(folder for folder in numbered if not (folder / "run.json").exists())
    remove_folder(target)
    copy_files(path, target, [name for name in list_files(path, hidden=True) if name.split("/")[0] in _OUTPUTS])
    write_json(target / "run.json", read_json(path / "run.json"))
    return target
