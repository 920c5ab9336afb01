"""The precision policy: float32 weights, residuals and statistics; matrix products in the compute dtype."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

from visuomotor.nn.placement import platform

if TYPE_CHECKING:
    from jaxtyping import Array, Float

# Of a product with one row: its independent parts, and the rows of weights that each adds at once.
_STRANDS, _UNROLLED = 2, 8
_FEW_ROWS = 64


def resolve_dtype(name: str) -> str:
    """Turns `auto` into bfloat16 where the hardware multiplies it natively, and into float32 elsewhere."""
    if name != "auto":
        return name
    return "bfloat16" if platform() != "cpu" or _cpu_has_bfloat16() else "float32"


@functools.cache
def _cpu_has_bfloat16() -> bool:
    info = Path("/proc/cpuinfo")
    return info.exists() and "avx512_bf16" in info.read_text()


def matmul(
    left: Float[Array, "... n k"], right: Float[Array, "... k m"], dtype: str, wide: bool = False
) -> Float[Array, "... n m"]:
    """A product with operands in `dtype`, in the backward pass too. With `wide`, the result is always float32."""
    if dtype == "float32":  # Accelerators would otherwise round the operands.
        return jnp.matmul(left, right, precision="highest")
    if (
        platform() == "cpu"
        and right.dtype == dtype
        and left.shape[:-1] == (1,)
        and len(right) % (_STRANDS * _UNROLLED) == 0
    ):
        return _row_product(left[0], right)
    if wide or platform() == "cpu":  # CPUs have bfloat16 products but no other bfloat16 arithmetic.
        return _bfloat16_product(left.astype(jnp.float32), right.astype(jnp.float32))
    return jnp.matmul(left.astype(dtype), right.astype(dtype))


def matmul_transposed(left: Float[Array, "n k"], right: Float[Array, "m k"], dtype: str) -> Float[Array, "n m"]:
    """A CPU's kernel first copies its right operand, so with few rows the weights go on the left."""
    if platform() != "cpu" or dtype != "float32" or len(left) > _FEW_ROWS:
        return matmul(left, right.T, dtype)
    return jax.lax.optimization_barrier(matmul(right, jax.lax.optimization_barrier(left.T), dtype)).T


def _row_product(row: Float[Array, " k"], weights: Float[Array, "k m"]) -> Float[Array, "1 m"]:
    """For generation on a CPU, whose bfloat16 kernel would first copy the weights. This reads them once."""
    parts, total = (_STRANDS, _UNROLLED, -1), jnp.zeros((1, weights.shape[1]))
    for xs, ws in zip(row.reshape(*parts, 1), weights.reshape(*parts, weights.shape[1]), strict=True):
        sums: Any = sum(x * w.astype(jnp.float32) for x, w in zip(xs, ws, strict=True))
        total += jax.lax.optimization_barrier(jnp.ones((1, len(sums))) @ sums)
    return total


@jax.custom_vjp
def _bfloat16_product(left: Float[Array, "... n k"], right: Float[Array, "... k m"]) -> Float[Array, "... n m"]:
    # XLA's CPU kernel cannot take a transposed left operand, and fails if it folds one in, from either side.
    fenced = jax.lax.optimization_barrier if platform() == "cpu" else lambda x: x
    left, right = fenced(left.astype(jnp.bfloat16)), right.astype(jnp.bfloat16)
    return fenced(jnp.matmul(left, right, preferred_element_type=jnp.float32))


_bfloat16_product.defvjp(
    lambda left, right: (_bfloat16_product(left, right), (left, right)),
    lambda saved, grad: (_bfloat16_product(grad, saved[1].mT), _bfloat16_product(saved[0].mT, grad)),
)
