"""Supervised fine-tuning as a task for the trainer: cross-entropy on the answers' tokens alone."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import optax
from flax.traverse_util import flatten_dict, unflatten_dict

from robointer_jax.planner.config import VlmConfig
from visuomotor.backbones.vlm import PADDING, Prompt, Vlm
from visuomotor.nn import lora
from visuomotor.nn.layers import masked_mean
from visuomotor.nn.trees import Params, joined

if TYPE_CHECKING:
    from jaxtyping import Array, Float, Int, PRNGKeyArray, Scalar

    Targets = Int[Array, "batch answer"]  # The last tokens of each row, with PADDING for those of the question.

Batch = dict[str, Any]  # `prompt` and `targets`.


def blank_weights(key: PRNGKeyArray, shapes: Params, config: VlmConfig) -> tuple[Params, Params]:
    """What trains and what is fixed of a VLM whose weights are still to be loaded."""
    leaves = {path: jnp.zeros(leaf.shape) for path, leaf in flatten_dict(shapes).items()}
    trained, fixed = lora.divided(
        key, leaves, lambda path: config.tune_vision or "tower" not in path, config.tuning, config.lora_rank
    )
    return unflatten_dict(trained), unflatten_dict(fixed)


def answer_losses(
    vlm: Vlm, states: Float[Array, "batch tokens width"], targets: Targets
) -> tuple[Float[Array, "batch answer"], Array]:
    """Each target's loss, and whether it was the likeliest, from the states of the last tokens."""
    logits = vlm.logits(states[:, -targets.shape[1] - 1 : -1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, targets.clip(0)), logits.argmax(-1) == targets


def prompt_shapes(batch: int, tokens: int, tiles: int, size: tuple[int, int], axes: int) -> Prompt:
    shapes = (tokens,), (tokens,), (tokens, axes), (tiles, *size, 3), (tiles, 2)
    arrays: Any = (jax.ShapeDtypeStruct((batch, *shape), "uint8" if len(shape) == 4 else "int32") for shape in shapes)
    return Prompt(*arrays)


@dataclasses.dataclass(frozen=True)
class Tuning:
    vlm: Vlm
    shapes: Params
    config: VlmConfig

    def init(self, key: PRNGKeyArray) -> tuple[Params, Params]:
        return blank_weights(key, self.shapes, self.config)

    def count(self, batch: Batch) -> Any:
        return (batch["targets"] != PADDING).sum()

    def loss(self, params: Params, state: Params, batch: Batch, key: PRNGKeyArray) -> tuple[Scalar, tuple[Params, Any]]:
        targets = batch["targets"]

        def losses(vlm: Vlm) -> tuple[Array, Array]:
            return answer_losses(vlm, vlm.trace(batch["prompt"], slice(-targets.shape[1] - 1, None)).final, targets)

        values: Any = self.vlm.apply({"params": joined(params, state)}, method=losses)
        loss, accuracy = (masked_mean(x.astype(jnp.float32), targets != PADDING) for x in values)
        return loss, (state, {"token_accuracy": accuracy})
