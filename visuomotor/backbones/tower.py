"""The one vision transformer, at any input size: DINOv2, with or without registers, and SigLIP are shapes of it."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Literal

import chex
import flax.linen as nn
import jax.numpy as jnp
import numpy as np

from visuomotor.config import ComputeConfig
from visuomotor.nn.layers import Dense
from visuomotor.nn.transformer import BlockShape, Transformer

if TYPE_CHECKING:
    from jaxtyping import Array, Float, UInt8


@dataclasses.dataclass(frozen=True)
class TowerShape:
    width: int
    layers: int
    block: BlockShape
    registers: int = 0
    patch: int = 14
    positions: int = 37  # Side of the learned grid of position embeddings.
    resampling: Literal["bicubic", "antialiased", "nearest"] = "bicubic"  # Of that grid, as in the model's training.
    class_token: bool = True
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)

    @property
    def prefix(self) -> int:
        return self.class_token + self.registers

    def resampled(self, side: int) -> Float[np.ndarray, "side positions"]:
        if self.resampling != "nearest":
            return bicubic_weights(self.positions, side, self.resampling == "antialiased")
        places = np.arange(side, dtype=np.float32) * np.float32(1 / side)  # Ties fall as in PyTorch's float32.
        return np.eye(self.positions, dtype=np.float32)[(places * self.positions).astype(int)]


class VisionTower(nn.Module):
    shape: TowerShape
    dtype: str = "float32"
    compute: ComputeConfig = ComputeConfig()

    @nn.compact
    def __call__(
        self, pixels: Float[Array, "batch height width 3"], outputs: slice = slice(None)
    ) -> Float[Array, "batch tokens channels"]:
        """Any class token and registers, then the patches row by row. Pixels past the last whole patch are unused."""
        chex.assert_shape(pixels, (None, None, None, 3))
        shape, patch, batch = self.shape, self.shape.patch, len(pixels)
        rows, columns = pixels.shape[1] // patch, pixels.shape[2] // patch
        patches = pixels[:, : rows * patch, : columns * patch].reshape(batch, rows, patch, columns, patch * 3)
        patches = patches.swapaxes(2, 3).reshape(batch, rows * columns, -1)

        init = nn.initializers.normal(0.02)
        prefix = (
            self.param("prefix", init, (shape.prefix, shape.width)) if shape.prefix else jnp.zeros((0, shape.width))
        )
        grid = self.param("positions", init, (shape.positions, shape.positions, shape.width))
        if (rows, columns) != grid.shape[:2]:
            down, across = map(shape.resampled, (rows, columns))
            grid = jnp.einsum("yi,xj,ijc->yxc", down, across, grid, precision="highest")

        x = Dense(shape.width, self.dtype, name="patches")(patches) + grid.reshape(rows * columns, -1)
        x = jnp.concatenate([jnp.broadcast_to(prefix, (batch, *prefix.shape)), x], axis=1)
        return Transformer(shape.layers, shape.block, self.dtype, self.compute, name="encoder")(x, outputs)

    def patch_states(self, frames: UInt8[Array, "batch size size 3"]) -> Float[Array, "batch patches channels"]:
        pixels = (frames / 255 - jnp.array(self.shape.mean)) / jnp.array(self.shape.std)
        return self(pixels, slice(self.shape.prefix, None))

    def pooled(self, frames: UInt8[Array, "batch size size 3"], grid: int) -> Float[Array, "batch cells channels"]:
        """Patch features averaged over grid x grid cells."""
        side = pooling_weights(frames.shape[1] // self.shape.patch, grid)
        return jnp.einsum("sp,bpc->bsc", np.kron(side, side), self.patch_states(frames), precision="highest")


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
