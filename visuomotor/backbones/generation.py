"""A vision-language model's greedy answer, with each layer's keys and values kept."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp

from visuomotor.backbones.vlm import PADDING, Prompt, Vlm
from visuomotor.nn.attention import masking
from visuomotor.nn.transformer import Memory, Setting, as_kept, as_used

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Int


class Begun(NamedTuple):
    """What a prompt leaves for its answer."""

    token: Int[Array, " batch"]  # The answer's first.
    position: Int[Array, " batch"]  # Of that token.
    visible: Bool[Array, "batch slots"]
    cache: list[Memory]  # Each `as_kept`.


def generate(model: Vlm, params: Any, prompt: Prompt, stop: int, most: int) -> Int[Array, "batch most"]:
    """Prompts are padded on the left. From where a row's answer ends, it holds `stop`."""
    return _extend(model, params, _begin(model, params, prompt, most), stop, most)


@functools.partial(jax.jit, static_argnames=("model", "most"))
def _begin(model: Vlm, params: Any, prompt: Prompt, most: int) -> Begun:
    def begin(vlm: Vlm) -> Begun:
        trace, room = vlm.trace(prompt, slice(-1, None)), [(0, 0), (0, most)]
        cache = jax.tree.map(lambda x: as_kept(jnp.pad(x, [*room, (0, 0), (0, 0)])), trace.memories)
        token, position = vlm.logits(trace.final[:, 0]).argmax(-1), prompt.positions.max((1, 2)) + 1
        return Begun(token, position, jnp.pad(prompt.ids != PADDING, room, constant_values=True), cache)

    return model.apply({"params": params}, method=begin)  # type: ignore[return-value]


@functools.partial(jax.jit, static_argnames=("model", "most"))
def _extend(model: Vlm, params: Any, begun: Begun, stop: int, most: int) -> Int[Array, "batch most"]:
    batch, slots = begun.visible.shape

    def following(vlm: Vlm, count: Array, token: Array, cache: list[Memory]) -> tuple[Array, list[Memory]]:
        slot = slots - most + count - 1
        bias = masking(begun.visible & (jnp.arange(slots) <= slot))[:, None, None]
        setting = Setting(bias, begun.position[:, None] + count - 1, slot=slot)
        earlier = jax.tree.map(lambda x: as_used(x, batch), cache)
        trace = vlm.decoder.trace(vlm.embed_words(token[:, None]), setting, earlier=earlier)
        return vlm.logits(trace.final[:, 0]).argmax(-1), jax.tree.map(as_kept, trace.memories)

    def step(state: tuple[Array, Array, Any]) -> tuple[Array, Array, Any]:
        count, answer, cache = state
        token, cache = model.apply({"params": params}, count, last := answer[:, count - 1], cache, method=following)
        return count + 1, answer.at[:, count].set(jnp.where(last == stop, stop, token)), cache

    def goes_on(state: tuple[Array, Array, Any]) -> Array:
        return (state[0] < most) & (state[1][:, state[0] - 1] != stop).any()

    answer = jnp.full((batch, most), stop).at[:, 0].set(begun.token)
    return jax.lax.while_loop(goes_on, step, (jnp.array(1), answer, begun.cache))[1]
