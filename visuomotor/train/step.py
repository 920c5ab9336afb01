"""The training step: pure, jitted, sharded, with its state donated."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, cast, runtime_checkable

import jax
import jax.numpy as jnp
import optax

from visuomotor.config import OptimizerConfig
from visuomotor.nn.placement import in_microbatches
from visuomotor.train.mesh import AnyMesh, shard_state

if TYPE_CHECKING:
    from jaxtyping import Array, Int, PRNGKeyArray, Scalar

Tree = Any
Metrics = dict[str, "Scalar"]


class Task(Protocol):
    """What the trainer needs of a model. `state` is whatever changes, or must be kept, without a gradient."""

    def init(self, key: PRNGKeyArray) -> tuple[Tree, Tree]: ...

    def loss(
        self, params: Tree, state: Tree, batch: Tree, key: PRNGKeyArray
    ) -> tuple[Scalar, tuple[Tree, Metrics]]: ...


@runtime_checkable
class Separable(Protocol):
    """A task whose loss is a mean of terms that each come from one row, and that leaves its state alone.

    The trainer accumulates its gradients. Any other task sees the whole batch, and splits its own networks' calls.
    """

    def count(self, batch: Tree) -> Any:
        """How many terms the mean is over."""


@runtime_checkable
class Weighing(Protocol):
    """A task whose terms have different counts. It notes them in each row, before a batch is split."""

    def weighed(self, batch: Tree) -> Tree: ...


@runtime_checkable
class Averaging(Protocol):
    """A task whose state follows its weights."""

    def averaged(self, state: Tree, params: Tree, step: Int[Array, ""]) -> Tree:
        """The state after that step, counted from 0, has made `params`."""


def followed(average: Tree, params: Tree, step: Int[Array, ""], decay: float) -> Tree:
    """A moving average. Its decay starts low, so that a short run's is not mostly its first weights."""
    return optax.incremental_update(params, average, 1 - jnp.minimum(decay, step / (10 + step)))


class TrainState(NamedTuple):
    step: Int[Array, ""]  # Updates made in this stage.
    params: Tree
    state: Tree
    optimizer: Tree


def make_optimizer(config: OptimizerConfig, steps: int) -> optax.GradientTransformation:
    peak, warmup = config.learning_rate, int(steps * config.warmup_fraction)
    schedule = optax.warmup_cosine_decay_schedule(
        peak / (warmup + 1), peak, warmup, max(steps, warmup + 1), peak * config.final_fraction
    )

    def kernels(params: Tree) -> Tree:
        return jax.tree.map_with_path(lambda path, _: jax.tree_util.keystr(path[-1:], simple=True) == "kernel", params)

    return optax.chain(
        optax.clip_by_global_norm(config.clip_norm),
        optax.adamw(schedule, b2=0.95, weight_decay=config.weight_decay, mask=kernels),
    )


def make_init(
    task: Task, optimizer: optax.GradientTransformation, mesh: AnyMesh
) -> tuple[Callable[[PRNGKeyArray], TrainState], TrainState]:
    """A function that builds the state straight into its shardings, and that state's shapes and shardings."""

    def init(key: PRNGKeyArray) -> TrainState:
        params, state = task.init(key)
        return TrainState(jnp.zeros((), jnp.int32), params, state, optimizer.init(params))

    abstract = shard_state(jax.eval_shape(init, jax.random.key(0)), mesh)
    return jax.jit(init, out_shardings=shardings_of(abstract)), abstract


def make_step(task: Task, optimizer: optax.GradientTransformation, abstract: TrainState, microbatches: int = 1) -> Any:
    """A jitted function of (train, batch, key) that gives the next `train` and the metrics."""
    mesh = cast(Any, abstract.step.sharding).mesh

    def step(train: TrainState, batch: Tree, key: PRNGKeyArray) -> tuple[TrainState, Metrics]:
        differentiate: Any = jax.value_and_grad(task.loss, has_aux=True)
        batch = task.weighed(batch) if isinstance(task, Weighing) else batch
        if microbatches > 1 and isinstance(task, Separable):
            differentiate = functools.partial(_accumulate, differentiate, task.count, microbatches)
        with jax.sharding.use_abstract_mesh(getattr(mesh, "abstract_mesh", mesh)):
            (loss, (state, metrics)), grads = differentiate(
                train.params, train.state, batch, jax.random.fold_in(key, train.step)
            )
        updates, moments = optimizer.update(grads, train.optimizer, train.params)
        metrics = {"loss": loss, **metrics, "grad_norm": optax.tree.norm(grads)}
        params = optax.apply_updates(train.params, updates)
        state = task.averaged(state, params, train.step) if isinstance(task, Averaging) else state
        return TrainState(train.step + 1, params, state, moments), metrics

    return jax.jit(step, donate_argnums=0, out_shardings=(shardings_of(abstract), abstract.step.sharding))


def _accumulate(
    differentiate: Any,
    count: Callable[[Tree], Any],
    parts: int,
    params: Tree,
    state: Tree,
    batch: Tree,
    key: PRNGKeyArray,
) -> Any:
    """Each part counts by its share of the whole batch's terms, so a masked mean comes out as it would in one piece."""
    total = count(batch)

    def add(sums: Tree, inputs: tuple[Tree, PRNGKeyArray]) -> tuple[Tree, Metrics]:
        (loss, (_, metrics)), grads = differentiate(params, state, *inputs)
        share = count(inputs[0]) / total
        weighted = jax.tree.map(lambda x: jnp.where(share > 0, share * x, 0), (grads, (loss, metrics)))
        return optax.tree.add(sums, weighted[0]), weighted[1]

    inputs = in_microbatches(batch, parts), jax.random.split(key, parts)
    grads, values = jax.lax.scan(add, optax.tree.zeros_like(params), inputs)
    loss, metrics = jax.tree.map(lambda x: x.sum(0), values)
    return (loss, (state, metrics)), grads


def shardings_of(abstract: Tree) -> Tree:
    return jax.tree.map(lambda leaf: leaf.sharding, abstract)
