"""The one vision transformer, at any input size. DINOv2, SigLIP and Qwen2.5-VL's tower are shapes of it."""

from __future__ import annotations

import dataclasses
import itertools
from typing import TYPE_CHECKING, Any, Literal

import chex
import flax.linen as nn
import jax.numpy as jnp
import numpy as np

from visuomotor.config import ComputeConfig
from visuomotor.nn.attention import masking
from visuomotor.nn.layers import Dense, in_patches
from visuomotor.nn.transformer import BlockShape, Setting, Transformer

if TYPE_CHECKING:
    from jaxtyping import Array, Float, Int, UInt8

    Extents = Int[Array, "batch 2"]  # Rows and columns of patches.


@dataclasses.dataclass(frozen=True)
class TowerShape:
    width: int
    layers: int
    block: BlockShape
    registers: int = 0
    patch: int = 14
    side: int = 0  # In pixels, of the images that it was made for, where a family needs it.
    # Side of the learned grid of position embeddings. Without one, positions are rotary.
    positions: int = dataclasses.field(default=37, metadata={"ge": 0})
    resampling: Literal["bicubic", "antialiased", "nearest"] = "bicubic"  # Of that grid, as in the model's training.
    class_token: bool = True
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    final_norm: bool = True  # Otherwise its weights are kept and not used.
    repeats: int = 1  # How many frames a patch spans. An image is repeated to fill them.
    window: int = 0  # Side of the squares of patches within which a layer attends, unless it is among `whole_layers`.
    whole_layers: tuple[int, ...] = ()

    @property
    def stages(self) -> list[tuple[bool, list[int]]]:
        """Runs of layers that attend alike: whether in windows, and their numbers."""
        runs = itertools.groupby(range(self.layers), lambda layer: layer not in self.whole_layers)
        return [(is_windowed, list(layers)) for is_windowed, layers in runs]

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
        self, pixels: Float[Array, "batch height width 3"], outputs: slice = slice(None), extents: Extents | None = None
    ) -> Float[Array, "batch tokens channels"]:
        """Any class token and registers, then the patches row by row. Pixels past the last whole patch are unused.

        A tower with rotary positions takes images of several sizes, each at the top left with its `extents`.
        """
        chex.assert_shape(pixels, (None, None, None, 3))
        shape, patch, batch = self.shape, self.shape.patch, len(pixels)
        rows, columns = pixels.shape[1] // patch, pixels.shape[2] // patch
        patches = in_patches(pixels[:, : rows * patch, : columns * patch], patch).reshape(batch, rows * columns, -1)
        if not shape.positions:
            x = Dense(shape.width, self.dtype, use_bias=False, name="patches")(jnp.tile(patches, shape.repeats))
            return self._rotary(x, rows, columns, extents)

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
        encoder = Transformer(shape.layers, shape.block, self.dtype, self.compute, name="encoder")
        trace = encoder.trace(x, Setting(), outputs)
        return trace.final if shape.final_norm else trace.states[-1]

    def _rotary(self, x: Float[Array, "batch patches channels"], rows: int, columns: int, extents: Any) -> Array:
        shape, places = self.shape, np.indices((rows, columns)).reshape(2, -1).T[None]
        bias = masking((places < extents[:, None]).all(-1))[:, None, None]
        for number, (is_windowed, layers) in enumerate(shape.stages):
            setting = Setting(
                bias, jnp.array(places), windows=windows(rows, columns, shape.window) if is_windowed else None
            )
            stage = Transformer(len(layers), shape.block, self.dtype, self.compute, False, name=f"stage_{number}")
            x = stage.trace(x, setting).final
        return shape.block.norm("norm")(x)

    def patch_states(
        self, frames: UInt8[Array, "batch height width 3"], extents: Extents | None = None
    ) -> Float[Array, "batch patches channels"]:
        pixels = (frames / 255 - jnp.array(self.shape.mean)) / jnp.array(self.shape.std)
        return self(pixels, slice(self.shape.prefix, None), extents)

    def pooled(self, frames: UInt8[Array, "batch size size 3"], grid: int) -> Float[Array, "batch cells channels"]:
        """Patch features averaged over grid x grid cells."""
        side = pooling_weights(frames.shape[1] // self.shape.patch, grid)
        return jnp.einsum("sp,bpc->bsc", np.kron(side, side), self.patch_states(frames), precision="highest")


def windows(rows: int, columns: int, side: int) -> Int[np.ndarray, "windows side*side"]:
    """The patches of each square, from the top left, with -1 for what lies past an edge."""
    grid = np.arange(rows * columns).reshape(rows, columns)
    grid = np.pad(grid, [(0, -rows % side), (0, -columns % side)], constant_values=-1)
    return grid.reshape(len(grid) // side, side, -1, side).swapaxes(1, 2).reshape(-1, side**2)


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
