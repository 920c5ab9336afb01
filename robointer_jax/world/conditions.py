"""The inputs that RoboInter-World adds to Wan. Each ends in zeros, so that a new model is Wan exactly."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from visuomotor.backbones.vae import VaeShape
from visuomotor.backbones.wan import PATCH
from visuomotor.nn.layers import Dense, in_patches, sinusoids

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float, UInt8

    from visuomotor.backbones.vae import Video

_MOST_HIDDEN, _MOVE_GAIN = 512, 48
_RATES = np.pi / 2 ** np.arange(1.0, 9)  # Radians a token.


class Given(NamedTuple):
    """Which rows have each condition."""

    history: Bool[Array, " batch"]
    text: Bool[Array, " batch"]
    actions: Bool[Array, " batch"]
    control: Bool[Array, " batch"]


class Embedded(NamedTuple):
    """Wan's inputs besides the future's latents and the time. They hold for every step of a sampler."""

    history: Video
    text: Float[Array, "batch context text_width"]
    to_tokens: Float[Array, "batch frames rows columns width"]
    to_context: Float[Array, "batch context width"]


def _only(rows: Bool[Array, " batch"], x: Array) -> Array:
    return jnp.where(rows.reshape(-1, *[1] * (x.ndim - 1)), x, 0).astype(jnp.float32)


def _with_neighbours(x: Video) -> Video:
    rows, columns, padded = *x.shape[2:4], jnp.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1), (0, 0)])
    return jnp.concatenate([padded[:, :, i : i + rows, j : j + columns] for i in range(3) for j in range(3)], -1)


def _drawing(control: UInt8[Array, "batch video height width 3"], vae: VaeShape, present: int) -> Video:
    """For each token: its patch, at half the size; where each colour's centre lies from it; and how that has moved.

    Few patches have anything in them, and attention would take long to learn to pass that on.
    """
    pixels = sum(control[:, :, i::2, j::2].astype(jnp.float32) for i in (0, 1) for j in (0, 1)) / 510
    pixels = jnp.pad(pixels, [(0, 0), (vae.pace - 1, 0), (0, 0), (0, 0), (0, 0)])
    patches = in_patches(pixels, PATCH * vae.side // 2)
    batch, _, rows, columns, _ = patches.shape
    centres, is_drawn = (x[:, :, None, None] for x in _centres(pixels))
    centres, now = centres * np.array([rows, columns]), slice((present + 1) * vae.pace - 1, (present + 1) * vae.pace)
    offsets = centres - (np.moveaxis(np.indices((rows, columns)), 0, -1)[:, :, None] + 0.5)
    moves = (centres - centres[:, now]) * is_drawn[:, now] * _MOVE_GAIN / rows
    parts = offsets * 2 / rows, jnp.tanh(offsets), jnp.broadcast_to(moves, offsets.shape)
    x = jnp.concatenate([patches, *((part * is_drawn).reshape(*patches.shape[:4], -1) for part in parts)], -1)
    x = jnp.moveaxis(x.reshape(batch, -1, vae.pace, *x.shape[2:]), 2, -2)
    return x.reshape(*x.shape[:4], -1)


def _centres(pixels: Video) -> tuple[Float[Array, "batch frames 3 2"], Bool[Array, "batch frames 3 1"]]:
    """Each colour's, as y and x in fractions of the image, and whether there is any of it."""
    profiles = pixels.sum(3), pixels.sum(2)
    moments = [((np.arange(x.shape[2])[:, None] + 0.5) / x.shape[2] * x).sum(2) for x in profiles]
    mass = profiles[0].sum(2)[..., None]
    return jnp.stack(moments, -1) / jnp.maximum(mass, 1e-6), mass > 0


class Conditions(nn.Module):
    width: int
    context: int  # Wan pads its text with zeros to this length, and attends to the padding.
    vae: VaeShape
    dtype: str

    @nn.compact
    def __call__(
        self,
        history: Video,
        text: Float[Array, "batch tokens text_width"],
        actions: Float[Array, "batch future values"],
        control: Array | None,
        given: Given,
    ) -> Embedded:
        """`control` is the window's control video, as uint8 frames or as latents."""
        (batch, past, height, width, _), future = history.shape, actions.shape[1]
        history, frames = _only(given.history, history), np.arange(past + future)

        def last(name: str, x: Array) -> Array:
            return Dense(self.width, self.dtype, nn.initializers.zeros, use_bias=False, name=name)(x)

        def hidden(name: str, x: Array) -> Array:
            return jax.nn.gelu(Dense(min(self.width, _MOST_HIDDEN), self.dtype, name=name)(x))

        # Joining inputs along channels is adding their products with the patch embedding's new rows.
        mask = (given.history[:, None] & (frames < past))[..., None, None, None].astype(jnp.float32)
        places = np.stack(np.meshgrid(frames - past, *(np.arange(x // PATCH) for x in (height, width)), indexing="ij"))
        waves = sinusoids(jnp.asarray(np.moveaxis(places, 0, -1)[..., None] * _RATES)).reshape(*places.shape[1:], -1)
        to_tokens = last("mask", mask) + last("places", waves)
        if past:  # So that a model from scratch need not first learn to copy the present.
            to_tokens += last("present", _with_neighbours(in_patches(history[:, -1:], PATCH)))
        if control is not None and control.dtype == np.uint8:
            drawn = hidden("drawing_first", _drawing(control, self.vae, max(past - 1, 0)))
            to_tokens += _only(given.control, last("drawing_second", drawn))
        elif control is not None:
            to_tokens += _only(given.control, last("control", in_patches(control.astype(jnp.float32), PATCH)))

        # Each future frame's actions, and their sum so far, are a token after the text and a part of that frame.
        sums, when = actions.cumsum(1) / future**0.5, jnp.tile(waves[past:, 0, 0, : 2 * len(_RATES)], (batch, 1, 1))
        moves = hidden("actions_first", jnp.concatenate([actions, sums, when], -1))
        in_context, in_frames = (_only(given.actions, last(f"actions_{name}", moves)) for name in ("context", "frames"))
        to_tokens += jnp.pad(in_frames, [(0, 0), (past, 0), (0, 0)])[:, :, None, None]
        length = max(self.context, text.shape[1] + future)
        text = jnp.pad(_only(given.text, text), [(0, 0), (0, length - text.shape[1]), (0, 0)])
        return Embedded(history, text, to_tokens, jnp.pad(in_context, [(0, 0), (length - future, 0), (0, 0)]))
