"""From annotated data and a planner to a trained and evaluated executor."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from robointer_jax import plans
from robointer_jax.executor import origins
from robointer_jax.executor.config import EC_E2E, IM_MODULAR, TE_MODULAR, ExecutorConfig
from robointer_jax.executor.evaluation import evaluate_run
from robointer_jax.executor.foresight import glimpse_shape
from robointer_jax.executor.inference import kept_foresight, kept_planner
from robointer_jax.executor.model import Batch, ExecutorModel
from robointer_jax.executor.planning import Planning
from robointer_jax.executor.prompts import Prompts, Scene
from robointer_jax.executor.reading import Reader
from robointer_jax.executor.steps import Steps
from robointer_jax.sources import Data, open_data
from robointer_jax.world.stored import open_world
from visuomotor import cluster, hosts
from visuomotor.backbones.chat import Chat
from visuomotor.backbones.pretrained import Pretrained, in_folder, known_vlm
from visuomotor.data.clips import Picks
from visuomotor.data.columns import Column, Parts
from visuomotor.data.sampling import ClipSampler, clip_pools
from visuomotor.data.selectors import split_names, width_of
from visuomotor.data.sources import Paths
from visuomotor.data.splits import Split
from visuomotor.errors import UserError
from visuomotor.nn.trees import Params, joined, replaced
from visuomotor.policy.chunks import Chunks, action_width
from visuomotor.policy.config import Sizes
from visuomotor.policy.describing import NONE, camera_slots, describe_robots, state_selectors
from visuomotor.policy.robot import stored_robots
from visuomotor.presets import read_settings
from visuomotor.settings import validate
from visuomotor.storage import PathLike, any_path, is_remote
from visuomotor.train.compilation import use_compilation_cache
from visuomotor.train.mesh import make_mesh
from visuomotor.train.outline import Outline
from visuomotor.train.run_folder import Run, Span
from visuomotor.train.start import checked_run, parent_run, writable_run
from visuomotor.train.trainer import Rows, Stage, train_stages

_CALIBRATION_SAMPLES, _USUAL_TEXT = 256, 64


def train(config: ConfigDict | PathLike, data: Paths, workdir: PathLike) -> dict[str, Any]:
    """Builds what is missing, trains, evaluates, and returns what eval.json holds. Called again, it resumes."""
    settings, path = settings_of(config), any_path(workdir)
    with cluster.together(path), trained(settings, data, path) as (run, opened):
        return evaluate_run(run, opened)


def settings_of(config: ConfigDict | PathLike) -> ExecutorConfig:
    return validate(ExecutorConfig, read_settings(config))


def outlines(config: ExecutorConfig) -> list[Outline]:
    """For `visuomotor plan`, which has no data: a 7-d arm with every camera that is named, and `vlm.model`'s shape."""
    (family, shape), side = known_vlm(config.vlm.model), config.vlm.image_size
    cameras = len(set(split_names(config.observation.cameras)) - {NONE})
    view = family.view(shape, (side, side), side, (pictures := cameras + (config.form == IM_MODULAR)) == 1)
    text = pictures * len(view.cells) + _USUAL_TEXT + config.vlm.answer_tokens * (config.form in (EC_E2E, TE_MODULAR))
    sizes = Sizes(config.horizon, 7, 8 * config.observation.state, cameras, (pictures * view.tiles, *view.size), text)
    world = open_world(config.foresight.world) if config.foresight.world else None
    sizes = dataclasses.replace(sizes, glimpse=glimpse_shape(config, world))
    return [ExecutorModel(config, sizes, shape, family.layout(shape)).outline()]


@contextlib.contextmanager
def trained(config: ExecutorConfig, paths: Paths, path: Path) -> Iterator[tuple[Run, Data]]:
    """The finished run, still locked, and its data."""
    before = checked_run(path, config)
    mesh = make_mesh(config.mesh, config.batch_size, config.compute.microbatches)
    use_compilation_cache()
    parent = parent_run(config, before)
    origin = origins.find_origin(config, before, parent)
    glimpse = glimpse_shape(config, origin.world)
    data = open_data(paths, config, before.record["inputs"]["data"] if before else None)
    if lacking := [source.dataset.name for source in data.sources if not source.dataset.action_dim]:
        raise UserError(f"{lacking[0]} has no actions, which an executor needs.")
    sizes = dataclasses.replace(_sizes(config, data, origin.vlm), glimpse=glimpse)

    def decide(splits: Sequence[Split]) -> dict[str, Any]:
        robots = describe_robots(data.sources, [split.train for split in splits], config.observation, data.instruction)
        return {"sizes": dataclasses.asdict(sizes), "robots": list(map(dataclasses.asdict, robots))}

    seen = data.seen(origin.seen)
    inputs: dict[str, Any] = {"backbone": origin.fingerprint, "plans": data.fingerprints(config)}
    inputs |= {"foresight": origin.foresight} if origin.foresight else {}
    if before and [one["content"] for one in before.record["inputs"]["data"].values()] == data.contents:
        origins.require_unseen(origin.seen, before.splits(), data, "Choose a new workdir.")
    spans, split = [Span("executor", 0, config.steps)], functools.partial(data.splits, config)
    with writable_run(path, config, data.sources, spans, inputs, parent, seen, decide, split, data.paths) as run:
        hosts.first(functools.partial(origins.keep, origin, run, config))
        if run.saved_steps().get(spans[0]) != config.steps:
            vlm = in_folder(run.backbone) if config.is_frozen else origin.vlm
            train_stages(run, [_stage(run, config, data, Reader(config, vlm), parent)], config, mesh)
        yield run, data


def _sizes(config: ExecutorConfig, data: Data, vlm: Pretrained) -> Sizes:
    """Also refuses an overlong instruction or plan, so that none stops the run later."""
    if config.head.layer > vlm.shape.layers:
        raise UserError(f"head.layer is {config.head.layer}, and the VLM has {vlm.shape.layers} layers.")
    datasets, prompts = [source.dataset for source in data.sources], Prompts(config, Chat(vlm, config.vlm.image_size))
    slots = len(camera_slots(datasets, config.observation)[0])
    instructions = {
        data.instruction(n, episode) for n, dataset in enumerate(datasets) for episode in range(len(dataset))
    }
    for notes in data.notes if config.has_plan else ():
        for subtask in notes.table.rows["subtask"].unique().to_pylist() if notes else ():
            prompts.encode(Scene(slots, max(instructions, key=len), plans.longest(subtask)))
    # One picture alone may take more tiles than several do.
    frames = [prompts.frame(cameras, sorted(instructions)) for cameras in {min(slots, 1), slots}]
    tokens, tiles, size = map(max, zip(*frames, strict=True))
    state = max(width_of(state_selectors(dataset, config.observation)) for dataset in datasets)
    return Sizes(config.horizon, action_width(data.sources), state, slots, (tiles, *size), tokens)


def _stage(run: Run, config: ExecutorConfig, data: Data, reader: Reader, parent: Run | None) -> Stage:
    splits, (robots, scales) = run.splits(), zip(*stored_robots(run.record, run.path), strict=True)
    sizes, vlm = validate(Sizes, run.record["sizes"]), reader.vlm
    steps = [Steps(data, n, *own, sizes, reader) for n, own in enumerate(zip(splits, robots, strict=True))]
    dealt = [Parts(own.source, split.train, config.every) for own, split in zip(steps, splits, strict=True)]
    columns = [own.states(parts) if config.is_frozen else None for own, parts in zip(steps, dealt, strict=True)]
    glimpses = _glimpses(run, steps, dealt, reader)
    chunks, pools = (
        Chunks(data.sources, scales, config.horizon),
        clip_pools(data.sources, [one.train for one in splits]),
    )

    def at(picks: Picks) -> Batch:
        picks = picks.take(np.argsort(picks.source, kind="stable"))
        picks = picks._replace(start=picks.start - picks.start % config.every)
        parts = [
            steps[n].batch(picks.take(picks.source == n), columns[n], None, glimpses[n])
            for n in np.unique(picks.source).tolist()
        ]
        batch = jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts) if parts[1:] else parts[0]
        return batch | dict(zip(("actions", "action_mask"), chunks(picks), strict=True))

    def batch(n: int, rows: Rows) -> Batch:
        return at(ClipSampler(pools, run.block(data.sources), config.batch_size, config.seed)(n).take(rows))

    def prepare(params: Params, state: Params) -> tuple[Params, Params]:
        if config.is_frozen:
            sample = at(ClipSampler(pools, run.block(data.sources), _CALIBRATION_SAMPLES, config.seed)(0))
            states = sample["states"][sample["visible"]].astype(np.float32)
            start = {
                "scaling": {"mean": states.mean(0), "spread": np.sqrt(states.var(0) + 0.01 * states.var(0).mean())}
            }
        else:
            start = {"vlm": vlm.weights()}
        start = joined(start, origins.inherited(parent, joined(params, state))) if parent else start
        return replaced(params, start), replaced(state, start)

    model = ExecutorModel(config, sizes, vlm.shape, vlm.family.layout(vlm.shape))
    remote = any(
        is_remote(column.folder) if column else own.pixels.is_remote for column, own in zip(columns, steps, strict=True)
    )
    return Stage(run.spans[0], model.outline(), batch, prepare, remote)


def _glimpses(run: Run, steps: Sequence[Steps], dealt: Sequence[Parts], reader: Reader) -> list[Column | None]:
    """Steered by the planner even in training, so that the executor learns how far to trust them."""
    if not (foresight := kept_foresight(run, reader.config)):
        return [None] * len(steps)
    planning, is_steered = Planning(reader, kept_planner(run)), reader.config.foresight.reads_trace
    return [
        own.glimpses(parts, foresight, *(own.planned(parts, planning, planning.name) if is_steered else ()))
        for own, parts in zip(steps, dealt, strict=True)
    ]
