"""DINOv2 (Oquab et al. 2023), with or without registers (Darcet et al. 2023), at any input size."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

import chex
import flax.linen as nn
import jax.numpy as jnp
import numpy as np

from visuomotor.nn.layers import Dense
from visuomotor.nn.transformer import BlockShape, Transformer

if TYPE_CHECKING:
    from jaxtyping import Array, Float, UInt8

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


@dataclasses.dataclass(frozen=True)
class Dinov2Shape:
    width: int
    layers: int
    block: BlockShape
    registers: int = 0
    patch: int = 14
    positions: int = 37  # Side of the learned grid of position embeddings.
    antialias: bool = False  # How that grid is resampled; the models with registers were trained with it.


class Dinov2(nn.Module):
    shape: Dinov2Shape
    dtype: str = "float32"

    @nn.compact
    def __call__(
        self, pixels: Float[Array, "batch height width 3"], outputs: slice = slice(None)
    ) -> Float[Array, "batch tokens channels"]:
        """The class token, the registers, then the patches row by row. Pixels past the last whole patch are unused."""
        chex.assert_shape(pixels, (None, None, None, 3))
        shape, patch, batch = self.shape, self.shape.patch, len(pixels)
        rows, columns = pixels.shape[1] // patch, pixels.shape[2] // patch
        patches = pixels[:, : rows * patch, : columns * patch].reshape(batch, rows, patch, columns, patch * 3)
        patches = patches.swapaxes(2, 3).reshape(batch, rows * columns, -1)

        init = nn.initializers.normal(0.02)
        prefix = self.param("prefix", init, (1 + shape.registers, shape.width))
        grid = self.param("positions", init, (shape.positions, shape.positions, shape.width))
        if (rows, columns) != grid.shape[:2]:
            down, across = (bicubic_weights(shape.positions, side, shape.antialias) for side in (rows, columns))
            grid = jnp.einsum("yi,xj,ijc->yxc", down, across, grid, precision="highest")

        x = Dense(shape.width, self.dtype, name="patches")(patches) + grid.reshape(rows * columns, -1)
        x = jnp.concatenate([jnp.broadcast_to(prefix, (batch, *prefix.shape)), x], axis=1)
        return Transformer(shape.layers, shape.block, self.dtype, name="encoder")(x, outputs)

    def pooled(self, frames: UInt8[Array, "batch size size 3"], grid: int) -> Float[Array, "batch cells channels"]:
        """Patch features averaged over grid x grid cells."""
        pixels = (frames / 255 - jnp.array(IMAGENET_MEAN)) / jnp.array(IMAGENET_STD)
        patches = self(pixels, slice(1 + self.shape.registers, None))
        side = pooling_weights(frames.shape[1] // self.shape.patch, grid)
        return jnp.einsum("sp,bpc->bsc", np.kron(side, side), patches, precision="highest")


def bicubic_weights(source: int, target: int, antialias: bool) -> Float[np.ndarray, "target source"]:
    """PyTorch's bicubic resampling as a matrix. `jax.image.resize` has another kernel and other edges."""
    scale = source / target
    stretch, a = (max(scale, 1.0), -0.5) if antialias else (1.0, -0.75)
    taps = np.arange(source) if antialias else np.arange(-2, source + 2)  # Without antialiasing, edges repeat.
    x = np.abs(taps + 0.5 - (np.arange(target)[:, None] + 0.5) * scale) / stretch
    kernel = np.select([x < 1, x < 2], [((a + 2) * x - a - 3) * x**2 + 1, a * (((x - 5) * x + 8) * x - 4)])
    weights = kernel @ np.eye(source)[taps.clip(0, source - 1)]
    return (weights / weights.sum(1, keepdims=True)).astype(np.float32)


def pooling_weights(source: int, target: int) -> Float[np.ndarray, "target source"]:
    """Adaptive average pooling as a matrix: a cell averages every patch that it touches."""
    cells, patches = np.arange(target)[:, None], np.arange(source)
    touches = ((patches + 1) * target > cells * source) & (patches * target < (cells + 1) * source)
    return (touches / touches.sum(1, keepdims=True)).astype(np.float32)
