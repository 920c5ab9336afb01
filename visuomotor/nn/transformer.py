"""The pre-norm transformer."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from visuomotor.config import ComputeConfig
from visuomotor.nn.attention import attend, in_windows, masking
from visuomotor.nn.layers import ACTIVATIONS, Dense, layer_norm, rotated
from visuomotor.nn.placement import BATCH, TENSOR, platform, split, ways

if TYPE_CHECKING:
    from jaxtyping import Array, Float, Int

    from visuomotor.nn.attention import Bias, Keys, Windows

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
    key_heads: int = 0  # By default each head has its own keys and values.
    rotary_base: float = 0.0
    rotary_sections: tuple[int, ...] = ()  # For positions on several axes.
    rotary_axial: bool = False
    qkv_bias: bool = True
    bias: bool = True  # In the other dense layers.
    # With several, consecutive rows of the batch are a clip's frames, and a token also attends to its earlier selves.
    frames: int = 1
    qk_norm: bool = False  # Over all heads together.
    tabled: bool = False  # The `condition` is each norm's modulation already, to which a layer adds its own table.
    long: bool = False  # The mesh's `tensor` axis splits the tokens, and within attention the heads.

    def norm(self, name: str) -> nn.Module:
        return nn.RMSNorm(self.epsilon, jnp.float32, name=name) if self.rms_norm else layer_norm(name, self.epsilon)


class Setting(NamedTuple):
    """What all layers share, besides their input."""

    bias: Bias | None = None
    positions: Int[Array, "#batch tokens *axes"] | None = None  # For a shape with a `rotary_base`.
    condition: Float[Array, "batch width"] | None = None  # Sets each norm's scale and shift, and gates each update.
    windows: Windows | None = None
    slot: Int[Array, ""] | None = (
        None  # Where among the `earlier` keys these tokens' own are written, if not after them.
    )
    context: Float[Array, "batch context width"] | None = None  # Attended to after the tokens themselves.


class Memory(NamedTuple):
    """A layer's keys, already rotated, and its values: what later tokens need in order to attend to these."""

    keys: Keys
    values: Keys


class Trace(NamedTuple):
    final: Outputs
    states: list[Tokens]  # After each layer.
    memories: list[Memory]


def _normed(shape: BlockShape, name: str, x: Tokens, condition: Array | None) -> tuple[Tokens, Array | float]:
    """The normalised tokens, and the gate on the update that is made from them."""
    if condition is None:
        return shape.norm(name)(x), 1.0
    modulation = Dense(3 * x.shape[-1], kernel_init=nn.initializers.zeros, name=name)(condition)
    scale, shift, gate = jnp.split(modulation[:, None], 3, axis=-1)
    return x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + shape.epsilon) * (1 + scale) + shift, gate


def modulated(x: Tokens, shift: Array, scale: Array, epsilon: float) -> Tokens:
    """A layer norm whose shift and scale are each row's own."""
    x -= x.mean(-1, keepdims=True)
    return x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + epsilon) * (1 + scale[:, None]) + shift[:, None]


def _open_gates(key: Array, shape: tuple[int, ...]) -> Array:
    return jnp.zeros(shape).at[:, 2::3].set(1)


def as_kept(x: Keys) -> Float[Array, "... tokens dim"]:
    """A cache's own layout, in which XLA never copies it: by heads, which on a CPU share an axis with the batch."""
    x = x.swapaxes(1, 2)
    return x.reshape(-1, *x.shape[2:]) if platform() == "cpu" else x


def as_used(kept: Float[Array, "... tokens dim"], batch: int) -> Keys:
    return kept.reshape(batch, -1, *kept.shape[-2:]).swapaxes(1, 2)


def _written(slot: Array, kept: Keys, new: Keys) -> Keys:
    return as_used(jax.lax.dynamic_update_slice_in_dim(as_kept(kept), as_kept(new), slot, axis=-2), len(kept))


class Block(nn.Module):
    shape: BlockShape
    dtype: str
    attention: str = "auto"

    @nn.compact
    def __call__(self, x: Tokens, outputs: slice, setting: Setting, earlier: Memory | None) -> tuple[Outputs, Memory]:
        """Every token is attended to, after any `earlier` ones, but only those in `outputs` are computed."""
        shape, width, (bias, positions, condition, windows, slot, context) = self.shape, x.shape[-1], setting
        x = split(x, BATCH, by_tokens := TENSOR if shape.long else None)
        table = self.param("table", _open_gates, (1, 6, width)) if shape.tabled else None

        def normed(name: str, number: int, x: Tokens) -> tuple[Tokens, Array | float]:
            if table is None or condition is None:
                return _normed(shape, name, x, condition)
            shift, scale, gate = (table + condition.reshape(-1, 6, width)).swapaxes(0, 1)[3 * number :][:3]
            return modulated(x, shift, scale, shape.epsilon), gate[:, None]

        def dense(name: str, features: int, inputs: Array, use_bias: bool = shape.bias) -> Array:
            return Dense(features, self.dtype, use_bias=use_bias, name=name)(inputs)

        def heads(name: str, inputs: Array, count: int = shape.key_heads or shape.heads) -> Array:
            y = dense(name, count * (shape.head_dim or width // shape.heads), inputs, shape.qkv_bias)
            if shape.qk_norm and not name.endswith("value"):
                y = nn.RMSNorm(shape.epsilon, jnp.float32, name=f"{name}_norm")(y)
            y = y.reshape(*inputs.shape[:2], count, -1)
            if shape.long:  # Empty heads make up a whole number for each device, since no fused kernel splits tokens.
                y = jnp.pad(y, [(0, 0), (0, 0), (0, -count % ways(TENSOR)), (0, 0)])
            return split(y, BATCH, None, TENSOR)

        def mixed(name: str, query: Array, memory: Memory, bias: Bias | None) -> Array:
            attention = functools.partial(attend, dtype=self.dtype, kernel=self.attention)
            y = (attention if windows is None else functools.partial(in_windows, attention, windows))(
                query, *memory, bias=bias
            )
            y = split(y, BATCH, TENSOR)[:, :, : shape.heads] if shape.long else y
            return dense(name, width, y.reshape(*query.shape[:2], -1))

        def scaled(name: str, update: Array) -> Array:
            return update * self.param(name, nn.initializers.ones, (width,)) if shape.layer_scale else update

        (y, gate), x = normed("attention_norm", 0, x), x[:, outputs]
        query, key = heads("query", y[:, outputs], shape.heads), heads("key", y)
        if shape.rotary_base and positions is not None:
            rotary = shape.rotary_base, shape.rotary_sections, shape.rotary_axial
            query, key = rotated(query, positions[:, outputs], *rotary), rotated(key, positions, *rotary)
        own = Memory(key, heads("value", y))
        if slot is None:
            memory = jax.tree.map(lambda *parts: jnp.concatenate(parts, axis=1), earlier, own) if earlier else own
        else:
            memory = own = jax.tree.map(functools.partial(_written, slot), earlier, own)
        bias = bias[:, :, outputs] if bias is not None and bias.shape[2] > 1 else bias
        x += gate * scaled("attention_scale", mixed("out", query, memory, bias))

        if shape.frames > 1:
            y = _regrouped(shape.norm("time_norm")(x), shape.frames)
            causal = masking(jnp.tri(shape.frames, dtype=bool))[None, None]
            query, memory = heads("time_query", y, shape.heads), Memory(heads("time_key", y), heads("time_value", y))
            x += _regrouped(mixed("time_out", query, memory, causal), x.shape[1])

        if context is not None:
            query = heads("cross_query", shape.norm("cross_norm")(x), shape.heads)
            x += mixed("cross_out", query, Memory(heads("cross_key", context), heads("cross_value", context)), None)

        (y, gate), activation = normed("mlp_norm", 1, x), ACTIVATIONS[shape.activation]
        hidden = split(dense("up", shape.mlp_width, y), BATCH, by_tokens, None if shape.long else TENSOR)
        hidden = activation(dense("gate", shape.mlp_width, y)) * hidden if shape.gated else activation(hidden)
        return x + gate * scaled("mlp_scale", dense("down", width, hidden)), own


def _regrouped(x: Float[Array, "groups*rows tokens width"], rows: int) -> Float[Array, "groups*tokens rows width"]:
    return x.reshape(-1, rows, *x.shape[1:]).swapaxes(1, 2).reshape(-1, rows, x.shape[-1])


class _Form(NamedTuple):
    """All that a layer's trace depends on, besides its arrays' shapes."""

    shape: BlockShape
    dtype: str
    compute: ComputeConfig
    outputs: range
    windows: tuple[tuple[int, ...], ...] | None
    platform: str


@functools.partial(jax.jit, static_argnums=0)
def _applied(form: _Form, x: Tokens, params: Any, earlier: Memory | None, setting: Setting) -> Any:
    """Jitted so that layers of one form are traced, differentiated and lowered once."""
    block, outputs = Block(form.shape, form.dtype, form.compute.attention, parent=None), form.outputs
    setting = setting._replace(windows=None if form.windows is None else np.array(form.windows))

    def apply(x: Tokens, params: Any, earlier: Memory | None) -> Any:
        return block.apply({"params": params}, x, slice(outputs.start, outputs.stop, outputs.step), setting, earlier)

    return (jax.checkpoint(apply) if form.compute.remat else apply)(x, params, earlier)


class Transformer(nn.Module):
    layers: int
    shape: BlockShape
    dtype: str
    compute: ComputeConfig = ComputeConfig()
    final_norm: bool = True

    def __call__(self, x: Tokens, outputs: slice, bias: Bias | None = None) -> Outputs:
        """The final states of the tokens in `outputs`. The last layer computes no others."""
        return self.trace(x, Setting(bias), outputs).final

    @nn.compact
    def trace(self, x: Tokens, setting: Setting, outputs: slice = slice(None), earlier: Sequence[Memory] = ()) -> Trace:
        """With what each layer leaves. `earlier` has a memory for each layer to attend to as well."""
        is_new = self.is_initializing()
        windows = None if setting.windows is None else tuple(map(tuple, setting.windows.tolist()))

        def layer(x: Array, own: tuple[Any, Memory | None], wanted: slice = slice(None)) -> tuple[Array, Any]:
            if is_new:
                block = Block(self.shape, self.dtype, self.compute.attention, name=own[0])
                x, memory = block(x, wanted, setting, own[1])
            else:
                form = _Form(self.shape, self.dtype, self.compute, range(x.shape[1])[wanted], windows, platform())
                x, memory = _applied(form, x, *own, setting._replace(windows=None))
            return x, (x, memory)

        names = [f"block_{number}" for number in range(self.layers)]
        weights = names if is_new else [self.variables["params"][name] for name in names]
        *inner, last = itertools.zip_longest(weights, earlier)
        x, left = x.astype(jnp.float32), []
        if self.compute.scan and inner and not is_new:
            # Weights are stored by layer and stacked here, so that a checkpoint does not depend on `scan`.
            x, stacked = jax.lax.scan(layer, x, jax.tree.map(lambda *leaves: jnp.stack(leaves), *inner))
            left = [jax.tree.map(operator.itemgetter(number), stacked) for number in range(len(inner))]
        else:
            for own in inner:
                x, result = layer(x, own)
                left.append(result)
        x, result = layer(x, last, outputs)
        final = _normed(self.shape, "norm", x, setting.condition)[0] if self.final_norm else x
        return Trace(final, *map(list, zip(*left, result, strict=True)))
