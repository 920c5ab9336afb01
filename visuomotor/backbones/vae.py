"""The VAEs of Stable Diffusion (Rombach et al. 2022), for single frames, and of Wan 2.1, which is causal in time.

They are frozen, so they are functions that ask for each weight by its name and shape in diffusers.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from visuomotor.nn.attention import attend
from visuomotor.nn.convolution import convolved
from visuomotor.nn.precision import matmul

if TYPE_CHECKING:
    from jaxtyping import Array, Float, UInt8

    Video = Float[Array, "batch frames height width channels"]


@dataclasses.dataclass(frozen=True)
class VaeShape:
    widths: tuple[int, ...]
    blocks: int
    mean: tuple[float, ...]  # Of each latent channel.
    spread: tuple[float, ...]
    groups: int = 0  # Of Stable Diffusion's norms. Wan has none.
    halves_time: tuple[bool, ...] = ()  # Which of Wan's halvings of the sides do.

    @property
    def channels(self) -> int:
        return len(self.mean)

    @property
    def side(self) -> int:
        """Pixels to a latent's side."""
        return 2 ** (len(self.widths) - 1)

    @property
    def pace(self) -> int:
        """Frames to each latent frame but the first, which has one."""
        return 2 ** sum(self.halves_time)

    def frames(self, latents: int) -> int:
        return 1 + (latents - 1) * self.pace


@dataclasses.dataclass(frozen=True)
class Vae:
    """`weight` gives a convolution's as a list of kernels, one for each of the frames that it sees."""

    shape: VaeShape
    weight: Callable[..., Any]
    dtype: str = "float32"

    def encode(self, frames: UInt8[Array, "batch frames height width 3"]) -> Video:
        """The posterior's mean, standardised."""
        shape, is_wan = self.shape, not self.shape.groups
        x = self._conv("encoder.conv_in", frames / np.float32(127.5) - 1, shape.widths[0])
        for level, width in enumerate(shape.widths):
            first = level * (shape.blocks + 1)
            for n in range(shape.blocks):
                x = self._residual(f"encoder.down_blocks.{first + n if is_wan else f'{level}.resnets.{n}'}", x, width)
            if level + 1 < len(shape.widths):
                name = f"encoder.down_blocks.{first + shape.blocks if is_wan else f'{level}.downsamplers.0'}"
                x = self._conv(f"{name}.{'resample.1' if is_wan else 'conv'}", x, width, (3, 3), stride=2)
                if is_wan and shape.halves_time[level]:
                    x = jnp.hstack([x[:, :1], self._conv(f"{name}.time_conv", x, width, (3, 1, 1))[:, 2::2]])
        x = self._ending("encoder", self._middle("encoder", x), 2 * shape.channels)
        x = self._conv("quant_conv", x, 2 * shape.channels, self._sizes(1))[..., : shape.channels]
        return (x - jnp.array(shape.mean)) / jnp.array(shape.spread)

    def decode(self, latents: Video) -> Float[Array, "batch frames height width 3"]:
        """From -1 to 1."""
        shape, is_wan = self.shape, not self.shape.groups
        x = latents * jnp.array(shape.spread) + jnp.array(shape.mean)
        x = self._conv("post_quant_conv", x, shape.channels, self._sizes(1))
        x = self._middle("decoder", self._conv("decoder.conv_in", x, shape.widths[-1]))
        for level, width in enumerate(shape.widths[::-1]):
            for n in range(shape.blocks + 1):
                x = self._residual(f"decoder.up_blocks.{level}.resnets.{n}", x, width)
            if level + 1 < len(shape.widths):
                name = f"decoder.up_blocks.{level}.upsamplers.0"
                if is_wan and shape.halves_time[-1 - level]:
                    pairs = jnp.split(self._conv(f"{name}.time_conv", x[:, 1:], 2 * width, (3, 1, 1)), 2, -1)
                    x = jnp.hstack([x[:, :1], jnp.stack(pairs, 2).reshape(len(x), 2 * x.shape[1] - 2, *x.shape[2:])])
                name, width = (f"{name}.resample.1", width // 2) if is_wan else (f"{name}.conv", width)
                x = self._conv(name, _doubled(x), width, (3, 3))
        return self._ending("decoder", x, 3).clip(-1, 1)

    def _sizes(self, size: int) -> tuple[int, ...]:
        return (size,) * (2 if self.shape.groups else 3)

    def _conv(self, name: str, x: Video, features: int, sizes: tuple[int, ...] = (), stride: int = 1) -> Video:
        """A frame sees itself and earlier ones."""
        kernels = self.weight(f"{name}.weight", features, x.shape[-1], *(sizes or self._sizes(3)))
        total = self.weight(f"{name}.bias", features)
        for lag, kernel in enumerate(kernels[::-1][: max(x.shape[1], 1)]):
            y = convolved(x.reshape(len(x) * x.shape[1], *x.shape[2:]), kernel, self.dtype, stride)
            total = _added(total, y, x.shape[:2], lag)
        return total

    def _norm(self, name: str, x: Video, is_activated: bool = True) -> Video:
        if self.shape.groups:
            scale, bias = (self.weight(f"{name}.{part}", x.shape[-1]) for part in ("weight", "bias"))
        else:
            scale, bias = self.weight(f"{name}.gamma", x.shape[-1], *[1] * (2 + is_activated)), 0
        return _normed(x, scale, bias, self.shape.groups, is_activated)

    def _residual(self, name: str, x: Video, width: int) -> Video:
        y = self._conv(f"{name}.conv1", self._norm(f"{name}.norm1", x), width)
        y = self._conv(f"{name}.conv2", self._norm(f"{name}.norm2", y), width)
        return y + (x if x.shape[-1] == width else self._conv(f"{name}.conv_shortcut", x, width, self._sizes(1)))

    def _middle(self, half: str, x: Video) -> Video:
        name, width = f"{half}.mid_block.attentions.0", x.shape[-1]

        def dense(layer: str, y: Video, features: int = width) -> Video:
            if not self.shape.groups:
                return self._conv(f"{name}.{layer}", y, features, (1, 1))
            kernel = self.weight(f"{name}.{layer}.weight", features, width)
            return matmul(y, kernel.T, self.dtype) + self.weight(f"{name}.{layer}.bias", features)

        x = self._residual(f"{half}.mid_block.resnets.0", x, width)
        y = self._norm(f"{name}.{'group_norm' if self.shape.groups else 'norm'}", x, is_activated=False)
        if self.shape.groups:
            parts = [dense(layer, y) for layer in ("to_q", "to_k", "to_v")]
        else:
            parts = jnp.split(dense("to_qkv", y, 3 * width), 3, -1)
        x += dense("to_out.0" if self.shape.groups else "proj", _within_frames(parts, self.dtype))
        return self._residual(f"{half}.mid_block.resnets.1", x, width)

    def _ending(self, half: str, x: Video, features: int) -> Video:
        x = self._norm(f"{half}.{'conv_norm_out' if self.shape.groups else 'norm_out'}", x)
        return self._conv(f"{half}.conv_out", x, features)


# Layers are compiled one by one, since most repeat and a whole VAE takes a minute.
@functools.partial(jax.jit, static_argnums=(2, 3))
def _added(total: Array, maps: Array, counts: tuple[int, int], lag: int) -> Video:
    video = maps.reshape(*counts, *maps.shape[1:])
    return total + jnp.pad(video, [(0, 0), (lag, 0), (0, 0), (0, 0), (0, 0)])[:, : counts[1]]


@functools.partial(jax.jit, static_argnums=(3, 4))
def _normed(x: Video, scale: Array, bias: Array | int, groups: int, is_activated: bool) -> Video:
    def by_groups(values: Video) -> Video:
        means = values.mean((2, 3)).reshape(*x.shape[:2], 1, 1, groups, -1).mean(-1)
        return means.repeat(x.shape[-1] // groups, -1)

    if groups:
        x -= by_groups(x)
        x = x * (jax.lax.rsqrt(by_groups(jnp.square(x)) + 1e-6) * scale) + bias
    else:
        x *= jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + 1e-24) * scale.ravel()
    return jax.nn.silu(x) if is_activated else x


@functools.partial(jax.jit, static_argnums=1)
def _within_frames(parts: list[Video], dtype: str) -> Video:
    batch, frames, _, _, width = size = parts[0].shape
    query, key, value = (part.reshape(batch * frames, -1, 1, width) for part in parts)
    return attend(query, key, value, dtype, "xla").reshape(size)


@jax.jit
def _doubled(x: Video) -> Video:
    return x.repeat(2, 2).repeat(2, 3)
