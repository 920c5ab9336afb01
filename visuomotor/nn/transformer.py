"""The pre-norm transformer."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

import flax.linen as nn
import jax.numpy as jnp

from visuomotor.nn.attention import attend
from visuomotor.nn.layers import Dense, gelu, layer_norm

if TYPE_CHECKING:
    from jaxtyping import Array, Float


@dataclasses.dataclass(frozen=True)
class BlockShape:
    heads: int
    mlp_width: int
    gated: bool = False  # SwiGLU in place of GELU.
    layer_scale: bool = False
    epsilon: float = 1e-6


class Block(nn.Module):
    shape: BlockShape
    dtype: str

    @nn.compact
    def __call__(self, x: Float[Array, "batch tokens width"], outputs: slice) -> Float[Array, "batch outputs width"]:
        """Every token is attended to, but only those in `outputs` are computed."""
        shape, width = self.shape, x.shape[-1]

        def dense(name: str, features: int, inputs: Array) -> Array:
            return Dense(features, self.dtype, name=name)(inputs)

        def heads(name: str, inputs: Array) -> Array:
            return dense(name, width, inputs).reshape(*inputs.shape[:2], shape.heads, -1)

        def scaled(name: str, update: Array) -> Array:
            return update * self.param(name, nn.initializers.ones, (width,)) if shape.layer_scale else update

        y, x = layer_norm("attention_norm", shape.epsilon)(x), x[:, outputs]
        y = attend(heads("query", y[:, outputs]), heads("key", y), heads("value", y), self.dtype)
        x += scaled("attention_scale", dense("out", width, y.reshape(x.shape)))

        y = layer_norm("mlp_norm", shape.epsilon)(x)
        hidden = dense("up", shape.mlp_width, y)
        hidden = nn.silu(dense("gate", shape.mlp_width, y)) * hidden if shape.gated else gelu(hidden)
        return x + scaled("mlp_scale", dense("down", width, hidden))


class Transformer(nn.Module):
    layers: int
    shape: BlockShape
    dtype: str

    @nn.compact
    def __call__(self, x: Float[Array, "batch tokens width"], outputs: slice) -> Float[Array, "batch outputs width"]:
        """The normalised final states of the tokens in `outputs`. The last layer computes no others."""
        x = x.astype(jnp.float32)
        for layer in range(self.layers):
            wanted = outputs if layer == self.layers - 1 else slice(None)
            x = Block(self.shape, self.dtype, name=f"block_{layer}")(x, wanted)
        return layer_norm("norm", self.shape.epsilon)(x)
