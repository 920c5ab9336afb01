"""The pre-norm transformer."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from visuomotor.config import ComputeConfig
from visuomotor.nn.attention import attend
from visuomotor.nn.layers import Dense, gelu, layer_norm
from visuomotor.nn.placement import BATCH, TENSOR, split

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
    attention: str = "auto"

    @nn.compact
    def __call__(self, x: Float[Array, "batch tokens width"], outputs: slice) -> Float[Array, "batch outputs width"]:
        """Every token is attended to, but only those in `outputs` are computed."""
        shape, width, x = self.shape, x.shape[-1], split(x, BATCH)

        def dense(name: str, features: int, inputs: Array) -> Array:
            return Dense(features, self.dtype, name=name)(inputs)

        def heads(name: str, inputs: Array) -> Array:
            return split(dense(name, width, inputs).reshape(*inputs.shape[:2], shape.heads, -1), BATCH, None, TENSOR)

        def scaled(name: str, update: Array) -> Array:
            return update * self.param(name, nn.initializers.ones, (width,)) if shape.layer_scale else update

        y, x = layer_norm("attention_norm", shape.epsilon)(x), x[:, outputs]
        y = attend(heads("query", y[:, outputs]), heads("key", y), heads("value", y), self.dtype, self.attention)
        x += scaled("attention_scale", dense("out", width, y.reshape(x.shape)))

        y = layer_norm("mlp_norm", shape.epsilon)(x)
        hidden = split(dense("up", shape.mlp_width, y), BATCH, None, TENSOR)
        hidden = nn.silu(dense("gate", shape.mlp_width, y)) * hidden if shape.gated else gelu(hidden)
        return x + scaled("mlp_scale", dense("down", width, hidden))


class Transformer(nn.Module):
    layers: int
    shape: BlockShape
    dtype: str
    compute: ComputeConfig = ComputeConfig()

    @nn.compact
    def __call__(self, x: Float[Array, "batch tokens width"], outputs: slice) -> Float[Array, "batch outputs width"]:
        """The normalised final states of the tokens in `outputs`. The last layer computes no others."""
        x, names = x.astype(jnp.float32), [f"block_{layer}" for layer in range(self.layers)]
        block = functools.partial(Block, self.shape, self.dtype, self.compute.attention)
        if self.is_initializing() or not (self.compute.scan or self.compute.remat):
            for name in names:
                x = block(name=name)(x, outputs if name == names[-1] else slice(None))
            return layer_norm("norm", self.shape.epsilon)(x)

        def layer(wanted: slice) -> Callable[[Array, Any], Array]:
            def apply(x: Array, params: Any) -> Any:
                return block(parent=None).apply({"params": params}, x, wanted)

            return jax.checkpoint(apply) if self.compute.remat else apply

        # Weights are stored by layer and stacked here, so that a checkpoint does not depend on `scan`.
        *inner, last = (self.variables["params"][name] for name in names)
        whole = layer(slice(None))
        if self.compute.scan and inner:
            stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *inner)
            x = jax.lax.scan(lambda x, params: (whole(x, params), None), x, stacked)[0]
        else:
            x = functools.reduce(whole, inner, x)
        return layer_norm("norm", self.shape.epsilon)(layer(outputs)(x, last))
