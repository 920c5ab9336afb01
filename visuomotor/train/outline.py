"""A stage's step as shapes alone, on a mesh that need not exist. Only JAX is needed here."""

import dataclasses
from typing import Any, NamedTuple

import jax

from visuomotor.config import OptimizerConfig
from visuomotor.nn.placement import targeting
from visuomotor.train.mesh import AnyMesh, batch_sharding
from visuomotor.train.step import Task, TrainState, Tree, make_init, make_optimizer, make_step


class Program(NamedTuple):
    """A stage's two jitted functions, and the shapes and shardings that its step takes."""

    init: Any
    step: Any
    state: TrainState
    batch: Tree

    def trace(self) -> Any:
        return self.step.trace(self.state, self.batch, jax.eval_shape(jax.random.key, 0))


@dataclasses.dataclass(frozen=True)
class Outline:
    """What a system says of each stage, without data or weights."""

    name: str
    steps: int
    task: Task
    optimizer: OptimizerConfig
    microbatches: int
    batch: Tree  # The shapes of a global batch.
    long: bool = False  # Whether the mesh's `tensor` axis splits all activations, by tokens.

    def program(self, mesh: AnyMesh) -> Program:
        optimizer = make_optimizer(self.optimizer, self.steps)
        init, state = make_init(self.task, optimizer, mesh)
        batch = jax.tree.map(lambda leaf: leaf.update(sharding=batch_sharding(mesh)), self.batch)
        return Program(init, make_step(self.task, optimizer, state, self.microbatches), state, batch)

    def trace(self, mesh: AnyMesh, platform: str) -> Any:
        """`lower(lowering_platforms=...)` of the result is the program for those devices."""
        with targeting(platform):
            return self.program(mesh).trace()
