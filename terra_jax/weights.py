"""A model with its variables, over any number of clips' features."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, Float32

from terra_jax.interface import Encoding, LatentActionModel, Params
from visuomotor.nn.calls import in_calls
from visuomotor.train.compilation import op_by_op

CLIPS_PER_CALL = 32


@functools.partial(jax.jit, static_argnums=(0, 1))
def _call(model: LatentActionModel, method: str, *arguments: Any) -> Any:
    return getattr(model, method)(*arguments)


@dataclasses.dataclass(frozen=True)
class Weights:
    model: LatentActionModel
    variables: Params

    def untrained(self, seed: int) -> "Weights":
        return Weights(self.model, op_by_op(jax.jit(self.model.untrained), jax.random.key(seed), self.variables))

    def encode(self, features: Float[np.ndarray, "clips frames cells channels"]) -> Encoding:
        return _in_calls(functools.partial(_call, self.model, "infer", self.variables), features)

    def decode(
        self, starts: Float[np.ndarray, "clips cells channels"], conditions: Float[np.ndarray, "clips tokens dim"]
    ) -> Float32[np.ndarray, "clips increments cells channels"]:
        return _in_calls(functools.partial(_call, self.model, "predict", self.variables), starts, conditions)


def _in_calls(function: Callable[..., Any], *arrays: np.ndarray) -> Any:
    """Pads to one of two batch sizes, so that no other is compiled."""
    return in_calls(function, 1 if len(arrays[0]) == 1 else CLIPS_PER_CALL, *arrays)
