"""VLA-Adapter's regression head and pi0.5's flow expert. Each predicts named groups of tokens."""

from __future__ import annotations

import dataclasses
import functools
from typing import TYPE_CHECKING

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from visuomotor.config import ComputeConfig
from visuomotor.nn import flow
from visuomotor.nn.attention import attend, masking
from visuomotor.nn.layers import Dense, layer_norm, rotated
from visuomotor.nn.transformer import BlockShape, Setting, Transformer
from visuomotor.policy.backbones import Reading
from visuomotor.policy.config import HeadConfig

if TYPE_CHECKING:
    from jaxtyping import Array, Float, PRNGKeyArray

    Tokens = Float[Array, "batch tokens width"]
    Values = dict[str, Float[Array, "batch tokens dim"]]

Groups = tuple[tuple[str, int, int], ...]  # Each one's name, tokens and values a token.
_ROTARY_BASE = 10_000.0


def layers_read(head: int, backbone: int) -> list[int]:
    """For each of the head's layers, one of the backbone's: evenly spaced, and ending with the last."""
    return [-(-(number + 1) * backbone // head) - 1 for number in range(head)]


def _read_out(x: Tokens, groups: Groups) -> Values:
    ends = np.cumsum([tokens for _, tokens, _ in groups])
    return {
        name: Dense(dim, name=f"{name}_out")(x[:, end - tokens : end])
        for (name, tokens, dim), end in zip(groups, ends, strict=True)
    }


class BridgeBlock(nn.Module):
    """One softmax over three groups of keys: the block's own tokens, the conditions, and a gated scene."""

    heads: int
    dtype: str

    @nn.compact
    def __call__(self, x: Tokens, groups: dict[str, Tokens], bias: Array) -> Tokens:
        width, keys, values = x.shape[-1], [], []

        def heads(name: str, tokens: Tokens) -> Array:
            return Dense(width, self.dtype, name=name)(tokens).reshape(*tokens.shape[:2], self.heads, -1)

        def placed(y: Array) -> Array:
            return rotated(y, jnp.arange(y.shape[1])[None], _ROTARY_BASE)

        for name, tokens in sorted(({"own": x} | groups).items()):
            gate = jnp.tanh(self.param("gate", nn.initializers.zeros, ())) if name == "scene" else 1
            keys.append(gate * placed(heads(f"{name}_key", tokens)))
            values.append(heads(f"{name}_value", tokens))
        mixed = attend(placed(heads("query", x)), jnp.hstack(keys), jnp.hstack(values), self.dtype, bias=bias)
        x += Dense(width, self.dtype, name="out")(mixed.reshape(x.shape))
        return nn.relu(Dense(width, self.dtype, name="mlp")(layer_norm("norm")(x))).astype(jnp.float32)


class RegressionHead(nn.Module):
    config: HeadConfig
    groups: Groups
    horizon: int  # It has at least this many tokens, whatever it predicts.
    reads_scene: bool
    dtype: str
    compute: ComputeConfig

    @nn.compact
    def __call__(self, reading: Reading, state: Float[Array, "batch state"], key: PRNGKeyArray | None) -> Values:
        """Its input is zero, with noise if it is given a `key`, as in training."""
        config, trace, scene = self.config, reading.trace, reading.scene * self.reads_scene
        size = len(state), max(self.horizon, sum(tokens for _, tokens, _ in self.groups)), config.width
        x = jnp.zeros(size) if key is None else 0.02 * jax.random.normal(key, size)
        x = nn.relu(Dense(config.width, self.dtype, name="start")(layer_norm("start_norm")(x))).astype(jnp.float32)

        body, width = [], trace.final.shape[-1]
        if state.shape[1]:
            body = [Dense(width, name="body")(nn.gelu(Dense(width, name="state")(state)))[:, None]]
        always = size[1] + reading.queries + len(body)
        bias = masking(jnp.pad(reading.visible[:, :scene], [(0, 0), (always, 0)], constant_values=True))[:, None, None]
        block = functools.partial(
            nn.remat(BridgeBlock) if self.compute.remat else BridgeBlock, config.heads, self.dtype
        )
        states = [*trace.states[:-1], trace.final]
        for number, layer in enumerate(layers_read(config.layers, len(states))):
            groups = {
                "conditions": jnp.hstack([reading.of_queries(states[layer]), *body]),
                "scene": states[layer][:, :scene],
            }
            x = block(name=f"block_{number}")(x, {name: y for name, y in groups.items() if y.shape[1]}, bias)
        return _read_out(layer_norm("norm")(x), self.groups)


class FlowExpert(nn.Module):
    """Its tokens attend to each other and to the backbone's own keys and values, so it has the backbone's heads."""

    config: HeadConfig
    groups: Groups
    backbone: BlockShape
    reads_scene: bool  # Otherwise the queries' final states are its only conditions.
    dtype: str
    compute: ComputeConfig

    @nn.compact
    def __call__(self, reading: Reading, noisy: Values, times: Float[Array, " batch"]) -> Values:
        """The velocity."""
        width, trace = self.config.width, reading.trace
        x = jnp.hstack([Dense(width, name=f"{name}_in")(noisy[name]) for name, _, _ in self.groups])
        count, condition = x.shape[1], flow.embed_times(times, width)
        for name in ("time_in", "time_out"):
            condition = nn.silu(Dense(width, name=name)(condition))
        if not self.backbone.rotary_base:
            x += self.param("places", nn.initializers.normal(1.0), x.shape[1:])

        earlier = [trace.memories[n] for n in layers_read(self.config.layers, len(trace.states))]
        visible = reading.visible
        if not self.reads_scene:
            x = jnp.hstack([Dense(width, self.dtype, name="readouts")(reading.of_queries(trace.final)), x])
            earlier, visible = [], visible[:, :0]
        bias = masking(jnp.pad(visible, [(0, 0), (0, x.shape[1])], constant_values=True))[:, None, None]
        setting = Setting(bias, visible.sum(1, keepdims=True) + jnp.arange(x.shape[1]), condition)
        shape = dataclasses.replace(
            self.backbone, mlp_width=4 * width, activation="gelu_tanh", gated=True, qkv_bias=False, bias=False
        )
        expert = Transformer(self.config.layers, shape, self.dtype, self.compute, name="expert")
        return _read_out(expert.trace(x, setting, slice(-count, None), earlier).final, self.groups)
