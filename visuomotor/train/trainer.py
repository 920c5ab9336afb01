"""The one training loop. A run is a list of stages, each of which resumes from its own checkpoints."""

import contextlib
import dataclasses
import logging
import math
import time
from collections.abc import Callable

import jax
from clu import parameter_overview
from jax.sharding import Mesh

from visuomotor.config import OptimizerConfig, TrainConfig
from visuomotor.data.loader import batches_at_once, prefetched
from visuomotor.errors import UserError
from visuomotor.progress import progress
from visuomotor.train import checkpoints
from visuomotor.train.lease import require_held
from visuomotor.train.mesh import batch_sharding
from visuomotor.train.metrics import metrics_writer
from visuomotor.train.run_folder import Run, Span
from visuomotor.train.step import Metrics, Task, TrainState, Tree, make_init, make_optimizer, make_step, shardings_of

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Stage:
    span: Span
    task: Task
    optimizer: OptimizerConfig
    batch: Callable[[int], Tree]  # Batch n of this stage, as NumPy arrays.
    # Called on the task's fresh (params, state) when the stage first starts: to load weights or measure the data.
    prepare: Callable[[Tree, Tree], tuple[Tree, Tree]] = lambda params, state: (params, state)
    is_remote: bool = False  # Whether batches come from a bucket.


def train_stages(run: Run, stages: list[Stage], config: TrainConfig, mesh: Mesh) -> None:
    for number, stage in enumerate(stages):
        if checkpoints.latest_step(run.checkpoints(stage.span)) != stage.span.stop:
            _train(run, stage, config, mesh, jax.random.fold_in(jax.random.key(config.seed), number))


def _train(run: Run, stage: Stage, config: TrainConfig, mesh: Mesh, key: jax.Array) -> None:
    span, folder = stage.span, run.checkpoints(stage.span)
    init_key, step_key = jax.random.split(key)
    optimizer = make_optimizer(stage.optimizer, span.steps)
    init, abstract = make_init(stage.task, optimizer, mesh)
    update = make_step(stage.task, optimizer, abstract)

    saved = checkpoints.latest_step(folder)
    begin = span.start if saved is None else saved
    train = _prepared(stage, init(init_key), abstract) if saved is None else checkpoints.restore(folder, abstract)
    log.info(
        f"Stage {span.name}: {parameter_overview.count_parameters(abstract.params):,} parameters on {mesh.size} "
        f"{jax.default_backend()} device(s), {'starting' if saved is None else 'resuming'} at step {begin:,}."
    )

    def on_device(n: int) -> Tree:
        return jax.device_put(stage.batch(n), batch_sharding(mesh))

    def before_commit() -> None:
        require_held(run.path)
        log_book.send()

    threads = batches_at_once(config.workers, config.batch_size, stage.is_remote)
    loader = prefetched(on_device, range(begin - span.start, span.steps), threads)
    with (
        metrics_writer(run.path, begin) as log_book,
        checkpoints.saver(folder, before_commit) as save,
        contextlib.closing(loader.__iter__()) as batches,
        progress(f"Stage {span.name}", span.steps, "steps", done=begin - span.start) as advance,
    ):
        # Weights from another run are saved at once, so that this run no longer needs that one.
        if saved is None and (span.steps == 0 or (config.init_from and span.start == 0)):
            save(begin, train)
        clock, previous = _Clock(begin), None
        for step in range(begin + 1, span.stop + 1):
            batch = clock.wait_for(batches.__next__)
            train, metrics = update(train, batch, step_key)
            jax.block_until_ready(previous)  # The device always has the next step queued, and no more.
            previous, note = metrics, ""
            logs, saves = (
                step % every == 0 or step == span.stop for every in (config.log_every, config.checkpoint_every)
            )
            if logs or saves:
                values = _finite(metrics, step)
                if logs:
                    log_book.write({"step": step, "stage": span.name, **values, **clock.lap(step)})
                if saves:
                    save(step, train)
                note = f"loss {values['loss']:.4f}"
            advance(1, note)


def _prepared(stage: Stage, fresh: TrainState, abstract: TrainState) -> TrainState:
    params, state = stage.prepare(fresh.params, fresh.state)
    # Through the host, since two leaves that shared a buffer could not both be donated.
    model = jax.device_put(
        jax.device_get((params, state)), shardings_of((abstract.params, abstract.state)), may_alias=False
    )
    return fresh._replace(params=model[0], state=model[1])


def _finite(metrics: Metrics, step: int) -> dict[str, float]:
    values = {name: float(value) for name, value in jax.device_get(metrics).items()}
    if not all(map(math.isfinite, values.values())):
        raise UserError(
            f"Training diverged by step {step:,} (loss {values['loss']}, gradient norm {values['grad_norm']}). Nothing "
            "was saved from it. Lower the learning rate and start in a new workdir."
        )
    return values


class _Clock:
    """Speed, and the share of time spent waiting for a batch, since the last logged step."""

    def __init__(self, step: int) -> None:
        self._step, self._time, self._waited = step, time.perf_counter(), 0.0

    def wait_for(self, fetch: Callable[[], Tree]) -> Tree:
        began = time.perf_counter()
        batch = fetch()
        self._waited += time.perf_counter() - began
        return batch

    def lap(self, step: int) -> dict[str, float]:
        now = time.perf_counter()
        seconds = now - self._time
        rates = {"steps_per_second": (step - self._step) / seconds, "input_wait": self._waited / seconds}
        self._step, self._time, self._waited = step, now, 0.0
        return rates
