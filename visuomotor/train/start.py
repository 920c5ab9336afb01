"""From a config, data paths and a workdir to a run that is ready to train, checked before anything is overwritten."""

import contextlib
import dataclasses
import logging
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from visuomotor import cluster, hosts
from visuomotor.config import TrainConfig
from visuomotor.data.clips import ClipSource
from visuomotor.data.mixture import block_counts, mixture_table, source_shares
from visuomotor.data.normalization import action_range
from visuomotor.data.sources import identity
from visuomotor.data.splits import Split, split_episodes, subset
from visuomotor.errors import UserError
from visuomotor.settings import validate
from visuomotor.train import workdir
from visuomotor.train.lease import locked
from visuomotor.train.metrics import import_wandb
from visuomotor.train.run_folder import FORMAT_VERSION, Run, Span, open_run
from visuomotor.workers import worker_count

log = logging.getLogger(__name__)

Beginning = tuple[dict[str, Any], Sequence[Split], np.ndarray]  # More of run.json, and what episodes.npz holds.
Splitter = Callable[[np.ndarray], list[Split]]  # A system's own splits, from the ids that were trained on before.


def checked_run(path: Path, config: TrainConfig) -> Run | None:
    """The checks that come before any long work. Gives the run already in the workdir, if there is one."""
    settings = {"config": dataclasses.asdict(config) | {"workers": None}}
    hosts.require_same(settings, "Run the same command on every host.")
    if config.wandb.project:
        import_wandb()
    record = hosts.first(lambda: run.record if (run := _resumable_run(path, config)) else None)
    cluster.require_shared(path, "the workdir", "Choose one in a bucket or on a shared file system.")
    return Run(path, record) if record else None


def _resumable_run(path: Path, config: TrainConfig) -> Run | None:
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
    return open_run(config.init_from).pinned()


@contextlib.contextmanager
def writable_run(
    path: Path,
    config: TrainConfig,
    sources: Sequence[ClipSource],
    spans: Sequence[Span],
    inputs: dict[str, Any],
    parent: Run | None,
    seen: Sequence[int] | np.ndarray = (),
    decide: Callable[[Sequence[Split]], dict[str, Any]] = lambda splits: {},
    splitter: Splitter | None = None,
    paths: Sequence[Path] = (),
) -> Iterator[Run]:
    """Starts or continues a run, and holds its lock.

    `inputs` names, by content, what else the weights depend on. `seen` has the episodes that any model among those was
    trained on, which are never held out. What `decide` returns is recorded when the run begins.
    `paths` lead to the sources, if those are not their own.
    """
    inputs = inputs | {"data": identity(sources)}
    inputs["init_from"] = f"{parent.record['id']} at step {parent.latest()[1]}" if parent else ""
    # A source's rate matters only through its stride.
    free = [f"data.{name}.record.rate_hz" for name in inputs["data"]]
    free += ["init_from"] if config.init_from and not parent else []

    def begin() -> Beginning:
        inherited = np.union1d(*(np.array(ids, np.uint64) for ids in (parent.trained_ids() if parent else (), seen)))
        splits, decided = plan_data(sources, config, inherited, splitter)
        trained = [source.dataset.ids[split.train] for source, split in zip(sources, splits, strict=True)]
        return decided | decide(splits), splits, np.unique(np.concatenate([inherited, *trained]))

    for source in sources:
        require_outside(path, source.dataset.root)
    data = [(one.dataset.name, paths[n] if paths else one.dataset.path) for n, one in enumerate(sources)]
    with held_run(path, config, data, spans, inputs, begin, free) as run:
        if hosts.is_first():
            log.info(mixture_table(sources, run.splits(), run.block(sources)).as_text())
        yield run


def require_outside(path: Path, dataset: Path) -> None:
    if f"{path}/".startswith(f"{dataset}/"):
        raise UserError(f"The workdir {path} is inside the dataset {dataset}. Choose one outside it.")


@contextlib.contextmanager
def held_run(
    path: Path,
    config: TrainConfig,
    data: Sequence[tuple[str, Path]],
    spans: Sequence[Span],
    inputs: dict[str, Any],
    begin: Callable[[], Beginning],
    free: Sequence[str] = (),
) -> Iterator[Run]:
    """`writable_run` for any kind of data, by its names and paths. Of the `inputs`, only those in `free` may change."""
    record = {
        "format_version": FORMAT_VERSION,
        "config": dataclasses.asdict(config),
        "stages": [span._asdict() for span in spans],
        "data": [{"name": name, "path": str(place)} for name, place in data],
    }
    hosts.require_same(inputs, "Give every host the same data and backbone.")

    def start() -> dict[str, Any]:
        if before := _resumable_run(path, config):
            workdir.require_same(path, before.record["inputs"], inputs, free)
            workdir.continue_run(before, run := Run(path, before.record | record))
        else:
            decided, splits, trained = begin()
            run = Run(path, record | decided | {"id": uuid.uuid4().hex, "inputs": inputs})
            workdir.begin_run(run, splits, trained)
        return run.record

    with locked(path):
        yield Run(path, hosts.first(start))


def plan_data(
    sources: Sequence[ClipSource], config: TrainConfig, inherited: np.ndarray, splitter: Splitter | None = None
) -> tuple[list[Split], dict[str, Any]]:
    """What is decided once, when a run begins: its episodes, its sources' shares, and their action ranges."""
    data = config.data
    splits = splitter(inherited) if splitter else split_episodes(sources, data.held_out_fraction, data.fold, inherited)
    shares = source_shares(sources, splits, data)
    if data.max_clips:
        splits = subset(sources, splits, shares, data.max_clips, data.subset_seed)
    with ThreadPoolExecutor(worker_count(config.workers)) as pool:
        ranges = [found._asdict() for found in pool.map(action_range, sources, [split.train for split in splits])]
    return splits, {"block": block_counts(shares).tolist(), "action_ranges": ranges}
