"""A vision-language model's greedy answer, with each layer's keys and values kept."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

from visuomotor.backbones.vlm import Vlm
from visuomotor.nn.attention import masking
from visuomotor.nn.transformer import Setting

if TYPE_CHECKING:
    from jaxtyping import Array, Int

    from visuomotor.backbones.vlm import Frames, Ids, Visible


@functools.partial(jax.jit, static_argnames=("model", "stop", "most"))
def generate(
    model: Vlm, params: Any, ids: Ids, visible: Visible, frames: Frames, stop: int, most: int
) -> Int[Array, "batch most"]:
    """Prompts are padded on the left. From where a row's answer ends, it holds `stop`."""
    (batch, prompt), variables = ids.shape, {"params": params}

    def begin(vlm: Vlm) -> tuple[Array, Any]:
        trace = vlm.read(vlm.embed(ids, frames), visible)
        return vlm.unembed(trace.final[:, -1]).argmax(-1), trace.memories

    def extend(vlm: Vlm, count: Array, token: Array, cache: Any) -> tuple[Array, Any]:
        written = jnp.broadcast_to(jnp.arange(most + 1) < count - 1, (batch, most + 1)).at[:, -1].set(True)
        setting = Setting(masking(jnp.c_[visible, written])[:, None, None], visible.sum(1, keepdims=True) + count - 1)
        trace = vlm.decoder.trace(vlm.embed(token[:, None], frames[:, :0]), setting, earlier=cache)
        return vlm.unembed(trace.final[:, 0]).argmax(-1), trace.memories

    def step(state: tuple[Array, Array, Any]) -> tuple[Array, Array, Any]:
        count, answer, cache = state
        token, memories = model.apply(variables, count, last := answer[:, count - 1], cache, method=extend)
        cache = jax.tree.map(lambda old, new: old.at[:, prompt + count - 1].set(new[:, 0]), cache, memories)
        return count + 1, answer.at[:, count].set(jnp.where(last == stop, stop, token)), cache

    def goes_on(state: tuple[Array, Array, Any]) -> Array:
        return (state[0] < most) & (state[1][:, state[0] - 1] != stop).any()

    first, memories = model.apply(variables, method=begin)
    cache = jax.tree.map(lambda x: jnp.pad(x, [(0, 0), (0, most), (0, 0), (0, 0)]), memories)
    return jax.lax.while_loop(goes_on, step, (jnp.array(1), jnp.full((batch, most), stop).at[:, 0].set(first), cache))[
        1
    ]
