"""The training step: pure, jitted, sharded, with its state donated."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh

from visuomotor.config import OptimizerConfig
from visuomotor.train.mesh import shard_state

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


class TrainState(NamedTuple):
    step: Int[Array, ""]  # Updates made in this stage.
    params: Tree
    state: Tree
    optimizer: Tree


Step = Callable[[TrainState, Tree, "PRNGKeyArray"], tuple[TrainState, Metrics]]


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
    task: Task, optimizer: optax.GradientTransformation, mesh: Mesh
) -> tuple[Callable[[PRNGKeyArray], TrainState], TrainState]:
    """A function that builds the state straight into its shardings, and that state's shapes and shardings."""

    def init(key: PRNGKeyArray) -> TrainState:
        params, state = task.init(key)
        return TrainState(jnp.zeros((), jnp.int32), params, state, optimizer.init(params))

    abstract = shard_state(jax.eval_shape(init, jax.random.key(0)), mesh)
    return jax.jit(init, out_shardings=shardings_of(abstract)), abstract


def make_step(task: Task, optimizer: optax.GradientTransformation, abstract: TrainState) -> Step:
    def step(train: TrainState, batch: Tree, key: PRNGKeyArray) -> tuple[TrainState, Metrics]:
        differentiate = jax.value_and_grad(task.loss, has_aux=True)
        (loss, (state, metrics)), grads = differentiate(
            train.params, train.state, batch, jax.random.fold_in(key, train.step)
        )
        updates, moments = optimizer.update(grads, train.optimizer, train.params)
        metrics = {"loss": loss, **metrics, "grad_norm": optax.tree.norm(grads)}
        return TrainState(train.step + 1, optax.apply_updates(train.params, updates), state, moments), metrics

    return jax.jit(step, donate_argnums=0, out_shardings=(shardings_of(abstract), None))


def shardings_of(abstract: Tree) -> Tree:
    return jax.tree.map(lambda leaf: leaf.sharding, abstract)
