"""A stage's step as shapes alone, on a mesh that need not exist. Only JAX is needed here."""

import dataclasses
from typing import Any

import jax

from visuomotor.config import OptimizerConfig
from visuomotor.nn.placement import targeting
from visuomotor.train.mesh import AnyMesh, batch_sharding
from visuomotor.train.step import Task, TrainState, Tree, make_init, make_optimizer, make_step


@dataclasses.dataclass(frozen=True)
class Outline:
    """What a system says of each stage, without data or weights."""

    name: str
    steps: int
    task: Task
    optimizer: OptimizerConfig
    microbatches: int
    batch: Tree  # The shapes of a global batch.

    def program(self, mesh: AnyMesh) -> tuple[Any, tuple[TrainState, Tree, Any]]:
        """The trainer's own step, and its arguments' shapes and shardings."""
        optimizer = make_optimizer(self.optimizer, max(self.steps, 1))
        _, state = make_init(self.task, optimizer, mesh)
        batch = jax.tree.map(lambda leaf: leaf.update(sharding=batch_sharding(mesh)), self.batch)
        return make_step(self.task, optimizer, state, self.microbatches), (
            state,
            batch,
            jax.eval_shape(jax.random.key, 0),
        )

    def trace(self, mesh: AnyMesh, platform: str) -> Any:
        """`lower(lowering_platforms=...)` of the result is the program for those devices."""
        with targeting(platform):
            step, arguments = self.program(mesh)
            return step.trace(*arguments)
