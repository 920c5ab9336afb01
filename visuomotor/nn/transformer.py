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
from visuomotor.nn.attention import attend, masking
from visuomotor.nn.layers import ACTIVATIONS, Dense, layer_norm
from visuomotor.nn.placement import BATCH, TENSOR, split

if TYPE_CHECKING:
    from jaxtyping import Array, Float

    from visuomotor.nn.attention import Bias

    Tokens = Float[Array, "batch tokens width"]
    Outputs = Float[Array, "batch outputs width"]


@dataclasses.dataclass(frozen=True)
class BlockShape:
    heads: int
    mlp_width: int
    activation: str = "gelu"
    gated: bool = False
    layer_scale: bool = False
    epsilon: float = 1e-6
    rms_norm: bool = False
    head_dim: int = 0  # By default the heads share out the width.
    qkv_bias: bool = True
    bias: bool = True  # In the other dense layers.
    # With several, consecutive rows of the batch are a clip's frames, and a token also attends to its earlier selves.
    frames: int = 1

    def norm(self, name: str) -> nn.Module:
        return nn.RMSNorm(self.epsilon, jnp.float32, name=name) if self.rms_norm else layer_norm(name, self.epsilon)


class Block(nn.Module):
    shape: BlockShape
    dtype: str
    attention: str = "auto"

    @nn.compact
    def __call__(self, x: Tokens, outputs: slice, bias: Bias | None = None) -> Outputs:
        """Every token is attended to, but only those in `outputs` are computed."""
        shape, width, x = self.shape, x.shape[-1], split(x, BATCH)

        def dense(name: str, features: int, inputs: Array, use_bias: bool = shape.bias) -> Array:
            return Dense(features, self.dtype, use_bias=use_bias, name=name)(inputs)

        def attention(prefix: str, queries: Array, keys: Array, bias: Bias | None) -> Array:
            def heads(name: str, inputs: Array) -> Array:
                y = dense(prefix + name, shape.heads * shape.head_dim or width, inputs, shape.qkv_bias)
                return split(y.reshape(*inputs.shape[:2], shape.heads, -1), BATCH, None, TENSOR)

            operands = heads("query", queries), heads("key", keys), heads("value", keys)
            mixed = attend(*operands, self.dtype, self.attention, bias)
            return dense(prefix + "out", width, mixed.reshape(*queries.shape[:2], -1))

        def scaled(name: str, update: Array) -> Array:
            return update * self.param(name, nn.initializers.ones, (width,)) if shape.layer_scale else update

        y, x = shape.norm("attention_norm")(x), x[:, outputs]
        bias = bias[:, :, outputs] if bias is not None and bias.shape[2] > 1 else bias
        x += scaled("attention_scale", attention("", y[:, outputs], y, bias))

        if shape.frames > 1:
            y = _regrouped(shape.norm("time_norm")(x), shape.frames)
            causal = masking(jnp.tri(shape.frames, dtype=bool))[None, None]
            x += _regrouped(attention("time_", y, y, causal), x.shape[1])

        y, activation = shape.norm("mlp_norm")(x), ACTIVATIONS[shape.activation]
        hidden = split(dense("up", shape.mlp_width, y), BATCH, None, TENSOR)
        hidden = activation(dense("gate", shape.mlp_width, y)) * hidden if shape.gated else activation(hidden)
        return x + scaled("mlp_scale", dense("down", width, hidden))


def _regrouped(x: Float[Array, "groups*rows tokens width"], rows: int) -> Float[Array, "groups*tokens rows width"]:
    return x.reshape(-1, rows, *x.shape[1:]).swapaxes(1, 2).reshape(-1, rows, x.shape[-1])


class Transformer(nn.Module):
    layers: int
    shape: BlockShape
    dtype: str
    compute: ComputeConfig = ComputeConfig()
    final_norm: bool = True

    @nn.compact
    def __call__(self, x: Tokens, outputs: slice, bias: Bias | None = None) -> Outputs:
        """The final states of the tokens in `outputs`. The last layer computes no others."""
        x, names = x.astype(jnp.float32), [f"block_{layer}" for layer in range(self.layers)]
        block = functools.partial(Block, self.shape, self.dtype, self.compute.attention)
        finish = self.shape.norm("norm") if self.final_norm else lambda x: x
        if self.is_initializing() or not (self.compute.scan or self.compute.remat):
            for name in names:
                x = block(name=name)(x, outputs if name == names[-1] else slice(None), bias)
            return finish(x)

        def layer(wanted: slice) -> Callable[[Array, Any], Array]:
            def apply(x: Array, params: Any) -> Any:
                return block(parent=None).apply({"params": params}, x, wanted, bias)

            return jax.checkpoint(apply) if self.compute.remat else apply

        # Weights are stored by layer and stacked here, so that a checkpoint does not depend on `scan`.
        *inner, last = (self.variables["params"][name] for name in names)
        whole = layer(slice(None))
        if self.compute.scan and inner:
            stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *inner)
            x = jax.lax.scan(lambda x, params: (whole(x, params), None), x, stacked)[0]
        else:
            x = functools.reduce(whole, inner, x)
        return finish(layer(outputs)(x, last))
