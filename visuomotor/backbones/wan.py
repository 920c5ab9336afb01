"""The video transformer of Wan 2.1 (Wan Team 2025), which gives the velocity of noisy latents."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from visuomotor.config import ComputeConfig
from visuomotor.nn.layers import Dense, from_patches, in_patches
from visuomotor.nn.transformer import BlockShape, Setting, Transformer, modulated

if TYPE_CHECKING:
    from jaxtyping import Array, Float

    from visuomotor.backbones.vae import Video
    from visuomotor.nn.flow import Times

PATCH = 2
_ZEROS = nn.initializers.zeros


@dataclasses.dataclass(frozen=True)
class WanShape:
    width: int
    layers: int
    heads: int
    mlp_width: int
    channels: int
    text_width: int
    time_width: int = 256

    @property
    def block(self) -> BlockShape:
        side = (head := self.width // self.heads) // 6
        rotary = {"rotary_base": 1e4, "rotary_sections": (head // 2 - 2 * side, side, side), "rotary_axial": True}
        return BlockShape(self.heads, self.mlp_width, "gelu_tanh", qk_norm=True, tabled=True, long=True, **rotary)  # type: ignore[arg-type]


class Wan(nn.Module):
    shape: WanShape
    dtype: str = "float32"
    compute: ComputeConfig = ComputeConfig()

    @nn.compact
    def __call__(
        self,
        latents: Video,
        times: Times,
        text: Float[Array, "batch context text_width"],
        first: int = 0,
        to_tokens: Float[Array, "#batch #frames #rows #columns width"] | float = 0.0,
        to_context: Float[Array, "batch context width"] | float = 0.0,
    ) -> Video:
        """Of the frames from `first` on. `to_tokens` and `to_context` are added to the embedded latents and text."""
        shape, width = self.shape, self.shape.width
        x = Dense(width, self.dtype, name="patches")(in_patches(latents, PATCH)) + to_tokens
        batch, *grid, _ = x.shape
        angles = 1000 * times[:, None] * 1e4 ** -np.linspace(0, 1, shape.time_width // 2, endpoint=False)
        time = Dense(width, name="time_first")(jnp.hstack([jnp.cos(angles), jnp.sin(angles)]))
        time = Dense(width, name="time_second")(nn.silu(time))
        context = jax.nn.gelu(Dense(width, self.dtype, name="text_first")(text))
        setting = Setting(
            positions=jnp.asarray(np.indices(grid).reshape(3, -1).T[None]),
            condition=Dense(6 * width, kernel_init=_ZEROS, name="modulation")(nn.silu(time)),
            context=Dense(width, self.dtype, name="text_second")(context) + to_context,
        )
        encoder = Transformer(shape.layers, shape.block, self.dtype, self.compute, final_norm=False, name="encoder")
        x = encoder.trace(x.reshape(batch, -1, width), setting, slice(first * grid[1] * grid[2], None)).final
        shift, scale = (self.param("table", _ZEROS, (1, 2, width)) + time[:, None]).swapaxes(0, 1)
        x = modulated(x, shift, scale, shape.block.epsilon)
        x = Dense(PATCH**2 * shape.channels, kernel_init=_ZEROS, name="head")(x)
        return from_patches(x.reshape(batch, -1, *grid[1:], x.shape[-1]), PATCH)
