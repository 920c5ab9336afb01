"""The Q-Former, which sums up a VLM's states in a few tokens, and the DiT, which denoises a chunk of actions."""

from __future__ import annotations

from typing import TYPE_CHECKING

import flax.linen as nn
import jax.numpy as jnp

from robointer_jax.executor.config import HeadConfig
from visuomotor.config import ComputeConfig
from visuomotor.nn import diffusion, flow
from visuomotor.nn.attention import masking
from visuomotor.nn.layers import Dense, in_patches, layer_norm
from visuomotor.nn.transformer import BlockShape, Memory, Setting, Transformer

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float

    from visuomotor.nn.diffusion import Levels, Values

    Summary = Float[Array, "batch queries width"]

_PLACES = 256  # Tokens further than this from an end share that end's embedding.
_CHANGE_GAIN = 4
_UNIT = nn.initializers.normal(1.0)


class QFormer(nn.Module):
    config: HeadConfig
    dtype: str
    patch: int = 1  # Of a glimpse.

    @nn.compact
    def __call__(
        self,
        states: Float[Array, "batch tokens channels"],
        visible: Bool[Array, "batch tokens"],
        state: Array,
        glimpse: Float[Array, "batch frames rows columns channels"] | None = None,
    ) -> Summary:
        """A VLM's positions are relative, so each token is told how far it is from both ends."""
        config, batch, before = self.config, len(visible), visible.cumsum(1)
        x = Dense(config.width, self.dtype, name="states")(states)
        for name, places in (("from_start", before), ("from_end", before[:, -1:] - before)):
            x += self.param(name, _UNIT, (_PLACES, config.width))[places.clip(0, _PLACES - 1)]
        if glimpse is not None:
            x = jnp.hstack([x, self._foreseen(glimpse.astype(jnp.float32))])
            visible = jnp.pad(visible, [(0, 0), (0, x.shape[1] - visible.shape[1])], constant_values=True)
        x, heads = layer_norm("norm")(x), (*visible.shape, config.query_heads, -1)
        memory = Memory(*(Dense(config.width, self.dtype, name=name)(x).reshape(heads) for name in ("key", "value")))
        queries = jnp.tile(self.param("queries", _UNIT, (config.queries, config.width)), (batch, 1, 1))
        if state.shape[1]:
            queries += Dense(config.width, name="state")(state)[:, None]
        bias = masking(jnp.pad(visible, [(0, 0), (0, config.queries)], constant_values=True))[:, None, None]
        block = Transformer(1, BlockShape(config.query_heads, 4 * config.width), self.dtype, name="encoder")
        return block.trace(queries, Setting(bias), earlier=[memory]).final

    def _foreseen(self, glimpse: Array) -> Float[Array, "batch patches width"]:
        """A token for each patch: its present, and how each later frame differs from that."""
        frames = jnp.hstack([glimpse[:, :1], _CHANGE_GAIN * (glimpse[:, 1:] - glimpse[:, :1])])
        patches = jnp.moveaxis(in_patches(frames, min(self.patch, glimpse.shape[2])), 1, -2)
        x = patches.reshape(len(patches), patches.shape[1] * patches.shape[2], -1)
        places = self.param("foresight_places", _UNIT, (2, x.shape[1], self.config.width))
        hidden = nn.gelu(Dense(self.config.width, self.dtype, name="foresight_first")(x) + places[0])
        return Dense(self.config.width, self.dtype, name="foresight_second")(hidden) + places[1]


class Dit(nn.Module):
    config: HeadConfig
    dtype: str
    compute: ComputeConfig

    @nn.compact
    def __call__(self, summary: Summary, is_shown: Bool[Array, " batch"], noisy: Values, levels: Levels) -> Values:
        """The summary's tokens stand before the actions', and also set each norm, with the noise's level."""
        config, (_, horizon, dim) = self.config, noisy.shape
        summary = jnp.where(is_shown[:, None, None], summary, self.param("nothing", _UNIT, summary.shape[1:]))
        condition = Dense(config.width, name="time_in")(flow.embed_times(levels / diffusion.LEVELS, config.width))
        condition = nn.silu(Dense(config.width, name="time_out")(nn.silu(condition)) + summary.mean(1))
        x = Dense(config.width, name="actions_in")(noisy) + self.param("places", _UNIT, (horizon, config.width))
        shape = BlockShape(config.heads, 4 * config.width, "gelu_tanh")
        encoder = Transformer(config.layers, shape, self.dtype, self.compute, name="encoder")
        x = encoder.trace(jnp.hstack([summary, x]), Setting(condition=condition), slice(-horizon, None)).final
        return Dense(dim, kernel_init=nn.initializers.zeros, name="actions_out")(x)
