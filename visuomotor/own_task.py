"""A user's own model and loss, on the same data, trainer and run folder as ours."""

import dataclasses
import pkgutil
import runpy
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import jax
import numpy as np
from flax.traverse_util import flatten_dict
from ml_collections import ConfigDict

from visuomotor import cluster, hosts
from visuomotor.config import TrainConfig
from visuomotor.data.clips import ClipSource, Picks, read_clips, reads_from_bucket
from visuomotor.data.sampling import ClipPool, ClipSampler, clip_pools
from visuomotor.data.sources import Paths, open_sources
from visuomotor.errors import UserError
from visuomotor.files import write_json
from visuomotor.policy.chunks import Chunks, action_width
from visuomotor.presets import read_settings
from visuomotor.report import run as run_report
from visuomotor.report.page import Section, write_page
from visuomotor.report.table import Table
from visuomotor.settings import bounded, validate
from visuomotor.storage import PathLike, any_path, local_path
from visuomotor.train.compilation import use_compilation_cache
from visuomotor.train.fit import as_described, require_fit
from visuomotor.train.mesh import make_mesh
from visuomotor.train.outline import Outline
from visuomotor.train.run_folder import Run, Span, open_run
from visuomotor.train.start import checked_run, parent_run, writable_run
from visuomotor.train.step import Task, Tree
from visuomotor.train.trainer import Rows, Stage, train_stages

_ROWS_SCORED_AT_ONCE = 32


@dataclasses.dataclass(frozen=True)
class TaskConfig(TrainConfig):
    RESUMABLE: ClassVar[tuple[str, ...]] = (*TrainConfig.RESUMABLE, "task", "eval_samples")

    system: str = "task"
    task: str = ""
    options: dict[str, bool | int | float | str] = dataclasses.field(default_factory=dict)
    frames: int = bounded(2, ge=1, le=1024)
    image_size: int = bounded(64, ge=1, le=2048)
    horizon: int = bounded(3, ge=1, le=1024)
    eval_samples: int = bounded(512, ge=1, le=100_000)


def task_config(task: str, **options: bool | int | float | str) -> ConfigDict:
    """The settings of a run of `task`, which is `FILE.py:NAME` or `MODULE:NAME`, and is called with the `options`."""
    return ConfigDict(dataclasses.asdict(TaskConfig(task=task, options=options)))


def settings_of(config: ConfigDict | PathLike) -> TaskConfig:
    return validate(TaskConfig, read_settings(config))


def _maker(name: str) -> Callable[..., Task]:
    place, _, attribute = name.rpartition(":")
    try:
        return (
            runpy.run_path(str(local_path(place)))[attribute] if place.endswith(".py") else pkgutil.resolve_name(name)
        )
    except (OSError, ImportError, KeyError, AttributeError, ValueError) as error:
        raise UserError(
            f"task is {name!r}, which was not found ({error!r}). Give FILE.py:NAME or MODULE:NAME."
        ) from error


def _outline(config: TaskConfig, action: int) -> Outline:
    size, chunk = config.image_size, (config.horizon, action)
    rows = {"frames": ((config.frames, size, size, 3), "uint8"), "actions": (chunk, "float32")}
    rows["action_mask"] = chunk, "bool"
    batch = {name: jax.ShapeDtypeStruct((config.batch_size, *shape), dtype) for name, (shape, dtype) in rows.items()}
    task = _maker(config.task)(batch, **config.options)
    return Outline("task", config.steps, task, config.optimizer, config.compute.microbatches, batch)


def outlines(config: TaskConfig) -> list[Outline]:
    """For `visuomotor plan`, which has no data: a 7-d arm."""
    return [_outline(config, 7)]


def train(config: ConfigDict | PathLike, data: Paths, workdir: PathLike) -> dict[str, Any]:
    """Trains, evaluates, and returns what eval.json holds. Called again, it resumes."""
    settings, path = settings_of(config), any_path(workdir)
    with cluster.together(path):
        before = checked_run(path, settings)
        mesh = make_mesh(settings.mesh, settings.batch_size, settings.compute.microbatches)
        known = before.record["inputs"]["data"] if before else None
        sources = open_sources(data, settings.data, settings.frames, settings.workers, known)
        outline, parent = _outline(settings, action_width(sources)), parent_run(settings, before)
        use_compilation_cache()
        start = _inherited(parent, outline.task) if parent else None
        with writable_run(path, settings, sources, [Span("task", 0, settings.steps)], {}, parent) as run:
            chunks = Chunks(sources, run.action_ranges(), settings.horizon)
            pools = clip_pools(sources, [split.train for split in run.splits()])
            sampler = ClipSampler(pools, run.block(sources), settings.batch_size, settings.seed)

            def read(picks: Picks) -> Tree:
                actions, mask = chunks(picks)
                return {
                    "frames": read_clips(sources, picks, settings.image_size, recurring=True),
                    "actions": actions,
                    "action_mask": mask,
                }

            def batch(n: int, rows: Rows) -> Tree:
                return read(sampler(n).take(rows))

            stage = Stage(run.spans[0], outline, batch, lambda *fresh: start or fresh, reads_from_bucket(sources))
            train_stages(run, [stage], settings, mesh)
            return hosts.first(lambda: _evaluated(run, settings, outline.task, sources, read))


def _named(weights: tuple[Tree, Tree]) -> dict[str, Tree]:
    return dict(zip(("params", "state"), weights, strict=True))


def _inherited(parent: Run, task: Task) -> tuple[Tree, Tree]:
    theirs, ours = jax.device_get(parent.model(parent.latest()[0], "cpu")), jax.eval_shape(task.init, jax.random.key(0))
    leaves = [flatten_dict(_named(trees)) for trees in (theirs, ours)]
    require_fit(parent, *leaves)
    require_fit(parent, *leaves[::-1])
    return theirs


def _evaluated(
    run: Run, config: TaskConfig, task: Task, sources: Sequence[ClipSource], read: Callable[[Picks], Tree]
) -> dict[str, Any]:
    """The loss and the task's metrics, as means over the held-out clips of each source."""
    weights, score, rows = run.model(run.spans[0]), jax.jit(task.loss), {}
    as_described(run, _named(weights), _named(jax.eval_shape(task.init, jax.random.key(0))), "the task's code")
    for number, (source, split) in enumerate(zip(sources, run.splits(), strict=True)):
        if not len(split.held_out):
            continue
        picks, found = ClipPool(number, source, split.held_out).spread(config.eval_samples), []
        parts = np.array_split(np.arange(count := len(picks.source)), -(-count // _ROWS_SCORED_AT_ONCE))
        for part in parts:
            loss, (_, metrics) = score(*weights, read(picks.take(part)), jax.random.key(int(part[0])))
            found.append({"loss": loss, **metrics})
        sizes = list(map(len, parts))
        rows[source.dataset.name] = {name: np.average([one[name] for one in found], weights=sizes) for name in found[0]}
    names = list(next(iter(rows.values())))
    rows = {name: {key: float(x) if np.isfinite(x) else None for key, x in row.items()} for name, row in rows.items()}
    results = {"step": run.latest()[1], "headline_metrics": names, "rows": rows, "findings": []}
    write_json(run.path / "eval.json", results)
    scores = Section("Held-out episodes", [Table.from_rows(rows, names)])
    curves = run_report.training(run, {name: [name] for name in names})
    write_page(run.path / "report.html", f"Task {run.path.name}", [scores, curves, run_report.settings(run)])
    return results


train_task = train


def evaluate(workdir: PathLike, *_: object) -> dict[str, Any]:
    """A run folder may come from anyone, so the code that it names is never run."""
    raise UserError(
        f"{workdir} is a run of your own task, whose code it lacks. Its `train` command evaluates it again."
    )


def load_weights(workdir: PathLike) -> tuple[Tree, Tree]:
    """A run's latest `params` and `state`."""
    return (run := open_run(workdir)).model(run.latest()[0])
