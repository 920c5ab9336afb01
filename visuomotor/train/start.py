"""From a config, data paths and a workdir to a run that is ready to train, checked before anything is overwritten."""

import contextlib
import dataclasses
import logging
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from visuomotor.config import TrainConfig
from visuomotor.data.clips import ClipSource
from visuomotor.data.normalization import action_range
from visuomotor.data.sources import identity
from visuomotor.data.splits import split_episodes
from visuomotor.errors import UserError
from visuomotor.settings import validate
from visuomotor.train import workdir
from visuomotor.train.run_folder import FORMAT_VERSION, Run, Span, open_run

log = logging.getLogger(__name__)


def resumable_run(path: Path, config: TrainConfig) -> Run | None:
    """The run already in a workdir, if there is one. It must have the same config."""
    if before := workdir.started_run(path):
        workdir.require_same(path, {"system": before.record["config"].get("system")}, {"system": config.system})
        stored = dataclasses.asdict(validate(type(config), before.record["config"]))
        workdir.require_same(path, stored, dataclasses.asdict(config), config.RESUMABLE)
    return before


def parent_run(config: TrainConfig, before: Run | None) -> Run | None:
    """The run in `init_from`, unless this one has already taken its weights."""
    if not config.init_from or (
        before and before.saved_steps() and before.record["config"]["init_from"] == config.init_from
    ):
        return None
    return open_run(config.init_from)


@contextlib.contextmanager
def writable_run(
    path: Path,
    config: TrainConfig,
    sources: Sequence[ClipSource],
    spans: Sequence[Span],
    inputs: dict[str, Any],
    parent: Run | None,
) -> Iterator[Run]:
    """Starts or continues a run, and holds its lock. `inputs` names, by content, what else the weights depend on."""
    for source in sources:
        if path.is_relative_to(source.dataset.root):
            raise UserError(f"The workdir {path} is inside the dataset {source.dataset.root}. Choose one outside it.")
    inputs = inputs | {"data": identity(sources)}
    inputs["init_from"] = f"{parent.record['id']} at step {parent.latest()[1]}" if parent else ""
    record = {
        "format_version": FORMAT_VERSION,
        "config": dataclasses.asdict(config),
        "stages": [span._asdict() for span in spans],
        "data": [{"name": source.dataset.name, "path": str(source.dataset.path)} for source in sources],
    }
    with workdir.locked(path):
        if before := resumable_run(path, config):
            taken = ["init_from"] if config.init_from and not parent else []
            workdir.require_same(path, before.record["inputs"], inputs, taken)
            run = Run(path, before.record | record)
            workdir.continue_run(before, run)
        else:
            inherited = parent.trained_ids() if parent else np.zeros(0, np.uint64)
            splits = split_episodes(sources, config.data.held_out_fraction, config.data.fold, inherited)
            datasets = [(source.dataset, split.train) for source, split in zip(sources, splits, strict=True)]
            ranges = [action_range(dataset, train)._asdict() for dataset, train in datasets]
            run = Run(path, record | {"id": uuid.uuid4().hex, "inputs": inputs, "action_ranges": ranges})
            trained = np.concatenate([inherited, *(dataset.ids[train] for dataset, train in datasets)])
            workdir.begin_run(run, splits, np.unique(trained))
        for source, split in zip(sources, run.splits(), strict=True):
            log.info(
                f"{source.dataset.name}: {len(split.train):,} training episodes "
                f"({source.clip_counts[split.train].sum():,} clips), {len(split.held_out):,} held out; "
                f"camera {source.dataset.camera}, stride {source.stride}."
            )
        yield run
