"""Convolutions of frozen networks. On a CPU, 3x3 kernels go through Winograd's F(4, 3) (Lavin and Gray 2016)."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from visuomotor.nn.placement import platform
from visuomotor.nn.precision import resolve_dtype

if TYPE_CHECKING:
    from jaxtyping import Array, Float

    Maps = Float[Array, "batch height width channels"]

Kernel = Any  # [size, size, inputs, features], or six stacks of six of Winograd's matrices.

_INPUT = (
    (4, 0, -5, 0, 1, 0),
    (0, -4, -4, 1, 1, 0),
    (0, 4, -4, -1, 1, 0),
    (0, -2, -1, 2, 1, 0),
    (0, 2, -1, -2, 1, 0),
    (0, 4, 0, -5, 0, 1),
)
_KERNEL = np.array([(6, 0, 0), (-4, -4, -4), (-4, 4, -4), (1, 2, 4), (1, -2, 4), (0, 0, 24)], np.float32) / 24
_OUTPUT = ((1, 1, 1, 1, 1, 0), (0, 1, -1, 2, -2, 0), (0, 1, 1, 4, 4, 0), (0, 1, -1, 8, -8, 1))
_FEWEST_CHANNELS = 96  # With fewer, the transforms cost what the products save.


def convolution_dtype(name: str) -> str:
    """A CPU's is float32, which Winograd's transforms need."""
    return "float32" if platform() == "cpu" else resolve_dtype(name)


def from_torch(weight: Float[np.ndarray, "features inputs size size"], fast: bool = False) -> Kernel:
    """`fast` is for stride 1. It takes four times the memory, and on a CPU about half the time."""
    kernel = weight.transpose(2, 3, 1, 0)
    if not fast or platform() != "cpu" or len(kernel) != 3 or min(kernel.shape[2:]) < _FEWEST_CHANNELS:
        return kernel
    by_columns = np.kron(_KERNEL, _KERNEL).reshape(6, 6, 9).swapaxes(0, 1).reshape(36, 9)
    return list((by_columns @ kernel.reshape(9, -1)).reshape(6, 6, *kernel.shape[2:]))


@functools.partial(jax.jit, static_argnums=(2, 3))
def convolved(x: Maps, kernel: Kernel, dtype: str = "float32", stride: int = 1) -> Maps:
    """Padded to keep the size. At stride 2 the padding is below and to the right."""
    if isinstance(kernel, list):
        return _winograd(x, kernel)
    operands, precision = (x.astype(dtype), kernel.astype(dtype)), "highest" if dtype == "float32" else None
    return jax.lax.conv_general_dilated(
        *operands, (stride, stride), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"), precision=precision
    ).astype(jnp.float32)


def _mixed(weights: Sequence[Sequence[int]], parts: Sequence[Array]) -> list[Any]:
    return [sum(weight * part for weight, part in zip(row, parts, strict=True) if weight) for row in weights]


def _winograd(x: Maps, matrices: Sequence[Array]) -> Maps:
    """Without the fences XLA fuses each pass into the next, and so repeats it.

    Six batched products run as fast as 36 plain ones and compile in under half the time. A single one runs slower.
    """
    (batch, height, width, channels), fence = x.shape, jax.lax.optimization_barrier
    down, across = -(-height // 4), -(-width // 4)
    x = fence(jnp.pad(x, [(0, 0), (1, 4 * down - height + 1), (1, 4 * across - width + 1), (0, 0)]))
    rows = fence(jnp.stack(_mixed(_INPUT, [x[:, i : i + 4 * down - 3 : 4] for i in range(6)])))
    tiles = fence(_mixed(_INPUT, [rows[:, :, :, j : j + 4 * across - 3 : 4] for j in range(6)]))
    products = [
        (tile.reshape(6, -1, channels) @ stack).reshape(6, batch, down, across, -1)
        for tile, stack in zip(tiles, matrices, strict=True)
    ]
    columns = [_mixed(_OUTPUT, list(column)) for column in fence(_mixed(_OUTPUT, products))]
    y = jnp.stack([jnp.stack([column[i] for column in columns], 3) for i in range(4)], 2)
    return y.reshape(batch, 4 * down, 4 * across, -1)[:, :height, :width]
