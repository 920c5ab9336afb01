"""What a policy makes of an observation: a pretrained VLM's states, or those of a small transformer."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import flax.linen as nn
import jax.numpy as jnp

from visuomotor.backbones.vlm import PADDING, Prompt, Vlm, VlmShape
from visuomotor.config import ComputeConfig
from visuomotor.nn.attention import masking
from visuomotor.nn.layers import Dense
from visuomotor.nn.transformer import BlockShape, Setting, Trace, Transformer
from visuomotor.policy.config import BackboneConfig

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float

# `cameras` [batch, cameras, ...], `filmed` [batch, cameras], `text` [batch, tokens or words], `state` [batch, state],
# and the action dimensions that the robot has, `dimensions` [batch, action].
Observation = dict[str, Any]


class Reading(NamedTuple):
    trace: Trace
    visible: Bool[Array, "batch tokens"]
    scene: int  # How many tokens, from the first, the regression head takes as the scene.
    queries: int  # These are the last.

    def of_queries(self, states: Float[Array, "batch tokens width"]) -> Float[Array, "batch queries width"]:
        return states[:, states.shape[1] - self.queries :]


def _followed(
    module: nn.Module, x: Float[Array, "batch tokens width"], visible: Array, state: Array, queries: int, spread: float
) -> tuple[Array, Array]:
    """The tokens, then one for the state if there is any, then the learned queries."""
    batch, _, width = x.shape
    more = [Dense(width, name="state")(state)[:, None]] if state.shape[1] else []
    if queries:
        learned = module.param("queries", nn.initializers.normal(spread), (queries, width))
        more.append(jnp.broadcast_to(learned, (batch, queries, width)))
    x = jnp.concatenate([x, *more], axis=1)
    return x, jnp.pad(visible, [(0, 0), (0, x.shape[1] - visible.shape[1])], constant_values=True)


class VlmBackbone(nn.Module):
    shape: VlmShape
    scene: int  # The tokens before the question.
    queries: int
    takes_state: bool  # VLA-Adapter gives it to the head alone, and pi0.5 writes it into the prompt.
    dtype: str
    compute: ComputeConfig

    @property
    def block(self) -> BlockShape:
        return self.shape.block

    @nn.compact
    def __call__(self, observation: Observation) -> Reading:
        vlm, ids = Vlm(self.shape, self.dtype, self.compute, name="vlm"), observation["text"]
        # An absent camera has no image tokens, so its frame goes last.
        order = jnp.argsort(~observation["filmed"], axis=1)[..., None, None, None]
        frames = jnp.take_along_axis(observation["cameras"], order, axis=1)
        words = vlm.embed(Prompt.in_order(ids, frames, self.shape))
        state = observation["state"]
        x, visible = _followed(
            self, words, ids != PADDING, state[:, : None if self.takes_state else 0], self.queries, 0.1
        )
        # Without queries, nothing else would bring the instruction to the head.
        scene = self.scene if self.queries else ids.shape[1]
        return Reading(vlm.read(x, visible), visible, scene, self.queries)


class FeatureBackbone(nn.Module):
    """Each cell of each camera is a token, and so is the instruction's bag of words. All see each other."""

    config: BackboneConfig
    queries: int
    dtype: str
    compute: ComputeConfig

    @property
    def block(self) -> BlockShape:
        return BlockShape(self.config.heads, 2 * self.config.width, head_dim=self.config.width // self.config.heads)

    @nn.compact
    def __call__(self, observation: Observation) -> Reading:
        features, width, unit = observation["cameras"], self.config.width, nn.initializers.normal(1.0)
        cameras = [
            Dense(width, self.dtype, name=f"camera_{n}")(cells)
            + self.param(f"camera_{n}_cells", unit, (cells.shape[1], width))
            for n, cells in enumerate(features.swapaxes(0, 1))
        ]
        text = Dense(width, self.dtype, unit, name="words")(observation["text"])[:, None]
        visible = jnp.pad(observation["filmed"].repeat(features.shape[2], 1), [(0, 0), (0, 1)], constant_values=True)
        x, visible = _followed(
            self, jnp.concatenate([*cameras, text], 1), visible, observation["state"], self.queries, 1.0
        )
        encoder = Transformer(self.config.layers, self.block, self.dtype, self.compute, name="encoder")
        trace = encoder.trace(x, Setting(masking(visible[:, None, None])))
        return Reading(trace, visible, x.shape[1] - self.queries, self.queries)
