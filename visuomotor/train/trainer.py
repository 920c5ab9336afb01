"""The one training loop. A run is a list of stages, each of which resumes from its own checkpoints."""

import contextlib
import dataclasses
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Int

from visuomotor import hosts, preemption
from visuomotor.config import TrainConfig
from visuomotor.data.loader import batches_at_once, prefetched
from visuomotor.errors import Preempted, UserError
from visuomotor.nn.precision import resolve_dtype
from visuomotor.progress import progress
from visuomotor.train import checkpoints, costs
from visuomotor.train.compilation import Ahead, compiling_ahead, op_by_op
from visuomotor.train.lease import require_held
from visuomotor.train.mesh import own_rows, placed, put_batch
from visuomotor.train.metrics import Sink, metrics_writer, wandb_sinks
from visuomotor.train.outline import Outline, Program
from visuomotor.train.run_folder import Run, Span
from visuomotor.train.step import Metrics, TrainState, Tree
from visuomotor.train.timing import RATES, Clock, Profiler

log = logging.getLogger(__name__)

Rows = Int[np.ndarray, " rows"]


@dataclasses.dataclass(frozen=True)
class Stage:
    span: Span
    outline: Outline
    batch: Callable[[int, Rows], Tree]  # Some rows of this stage's batch n, as NumPy arrays.
    # Called by all hosts on the task's fresh (params, state) when the stage first starts: to load weights or measure
    # the data. What it replaces, it gives as whole NumPy arrays, or as anything that is sliced like them.
    prepare: Callable[[Tree, Tree], tuple[Tree, Tree]] = lambda params, state: (params, state)
    is_remote: bool = False  # Whether batches come from a bucket.


def train_stages(run: Run, stages: list[Stage], config: TrainConfig, mesh: Mesh) -> None:
    # One host looks, since a shared file system may show the others an older listing.
    saves = hosts.first(lambda: [checkpoints.latest_step(run.checkpoints(stage.span)) for stage in stages])
    left = [number for number, stage in enumerate(stages) if saves[number] != stage.span.stop]
    with wandb_sinks(config.wandb, run.record, run.path.name) as sinks, compiling_ahead() as ahead:
        peak = costs.peak_flops(resolve_dtype(config.dtype)) if left else 0  # Before compiling takes any core.
        programs = {number: _Traced.of(stages[number], config.seed, number, mesh, peak, ahead) for number in left}
        for number, program in programs.items():
            _train(run, stages[number], saves[number], config, mesh, program, sinks)


class _Traced(NamedTuple):
    program: Program
    init_key: jax.Array
    step_key: jax.Array
    ideal_seconds: float  # Of a step, at the devices' peak.
    compiled: Callable[[], object]  # Waits for the step's compilation.

    @classmethod
    def of(cls, stage: Stage, seed: int, number: int, mesh: Mesh, peak: float, ahead: Ahead) -> "_Traced":
        keys = jax.random.split(jax.random.fold_in(jax.random.key(seed), number))
        (init_key, step_key), program = (_replicated(key, mesh) for key in keys), stage.outline.program(mesh)
        step = program.step.trace(program.state, program.batch, step_key)
        if taken := [name for name in ("step", "stage", *RATES) if name in step.out_info[1]]:
            raise UserError(f"The task has a metric named '{taken[0]}', which the log uses itself. Rename it.")
        compiled = ahead(step) if stage.span.steps else lambda: None
        return cls(program, init_key, step_key, costs.product_flops(costs.needed(step.jaxpr)) / peak, compiled)


def _train(
    run: Run, stage: Stage, saved: int | None, config: TrainConfig, mesh: Mesh, traced: _Traced, sinks: Sequence[Sink]
) -> None:
    span, folder = stage.span, run.checkpoints(stage.span)
    (init, update, abstract, _), init_key, step_key, ideal_seconds, compiled = traced
    if saved is None:
        begin, train = span.start, _prepared(stage, _fresh(init, init_key, abstract), abstract)
    else:
        begin, train = saved, checkpoints.restore(folder, saved, abstract)
    log.info(
        f"Stage {span.name}: {sum(leaf.size for leaf in jax.tree.leaves(abstract.params)):,} parameters on "
        f"{mesh.size} {jax.default_backend()} device(s) of {hosts.group.count} host(s), "
        f"{'starting' if saved is None else 'resuming'} at step {begin:,}."
    )
    compiled()
    rows = own_rows(mesh, config.batch_size)

    def on_devices(n: int) -> Tree:
        return put_batch(stage.batch(n, rows), mesh, config.batch_size)

    def before_commit() -> None:
        require_held(run.path)
        book.secure()

    def is_due(step: int, every: int) -> bool:
        return step % every == 0 or step == span.stop

    threads = batches_at_once(config.workers, len(rows), stage.is_remote)
    loader = prefetched(on_devices, range(begin - span.start, span.steps), threads)
    with (
        preemption.deferred() as signalled,
        metrics_writer(run.path, begin, sinks) as book,
        checkpoints.saver(folder, before_commit) as save,
        contextlib.closing(loader.__iter__()) as batches,
        contextlib.closing(Profiler(config.profile, book.folder / "tensorboard")) as profiler,
        progress(f"Stage {span.name}", span.steps, "steps", done=begin - span.start) as advance,
    ):
        # Weights from another run are saved at once, so that this run no longer needs that one.
        if saved is None and (span.steps == 0 or (config.init_from and span.start == 0)):
            save(begin, train)
        clock, previous, votes = Clock(begin, config.batch_size, ideal_seconds), None, _agreed(signalled, mesh)
        for step in range(begin + 1, span.stop + 1):
            profiler.before(step, previous)
            train, metrics = update(train, clock.wait_for(batches.__next__), step_key)
            if previous is not None:  # The device always has the next step queued, and no more.
                _finite({name: previous[name] for name in ("loss", "grad_norm")}, step - 1)
            previous, note, stops = metrics, "", next(votes)
            logs, saves = is_due(step, config.log_every), stops or is_due(step, config.checkpoint_every)
            if logs or saves:
                values = _finite(metrics, step)
                note = f"loss {values['loss']:.4f}"
                if logs:
                    book.write({"step": step, "stage": span.name, **values, **clock.lap(step)})
                if saves:
                    save(step, train)
            advance(1, note)
            if stops:
                raise Preempted(f"stopped by SIGTERM, with step {step:,} saved. Run the same command to resume.")


def _replicated(key: jax.Array, mesh: Mesh) -> jax.Array:
    data = np.asarray(jax.random.key_data(key))
    return jax.random.wrap_key_data(jax.make_array_from_process_local_data(NamedSharding(mesh, PartitionSpec()), data))


def _agreed(signalled: Callable[[], bool], mesh: Mesh) -> Iterator[bool]:
    """At each step, whether to stop, the same on every host. Votes are counted on the devices and read a step later."""
    while hosts.group.count == 1:
        yield signalled()
    each = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
    ballots = [jax.make_array_from_process_local_data(each, np.full(len(mesh.local_devices), vote)) for vote in (0, 1)]
    count, counted = jax.jit(jax.numpy.max, out_shardings=NamedSharding(mesh, PartitionSpec())), False
    while True:
        counting = count(ballots[signalled()])
        yield bool(counted)
        counted = counting


def _fresh(init: Any, key: jax.Array, abstract: TrainState) -> Any:
    if jax.device_count() > 1 or jax.default_backend() != "cpu":
        return init(key)
    # Copied one by one, since leaves that shared a buffer could not be donated.
    leaves, tree = jax.tree.flatten(op_by_op(init, key))
    targets = jax.tree.leaves(abstract)
    copies = [jax.device_put(leaves.pop(0), one.sharding, may_alias=False) for one in targets]
    return jax.tree.unflatten(tree, copies)


def _prepared(stage: Stage, fresh: TrainState, abstract: TrainState) -> TrainState:
    def place(leaf: Tree, target: jax.ShapeDtypeStruct) -> jax.Array:
        return leaf if isinstance(leaf, jax.Array) else placed(leaf, target)

    params, state = jax.tree.map(place, stage.prepare(fresh.params, fresh.state), (abstract.params, abstract.state))
    return fresh._replace(params=params, state=state)


def _finite(metrics: Metrics, step: int) -> dict[str, float]:
    values = {name: float(value) for name, value in jax.device_get(metrics).items()}
    if not all(map(math.isfinite, values.values())):
        raise UserError(
            f"Training diverged at step {step:,} (loss {values['loss']}, gradient norm {values['grad_norm']}). Nothing "
            "was saved from it. Lower the learning rate and start in a new workdir."
        )
    return values
