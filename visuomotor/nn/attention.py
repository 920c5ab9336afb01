"""The one attention function."""

from __future__ import annotations

from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp

from visuomotor.nn.precision import matmul

if TYPE_CHECKING:
    from jaxtyping import Array, Float


def attend(
    query: Float[Array, "batch queries heads dim"],
    key: Float[Array, "batch keys heads dim"],
    value: Float[Array, "batch keys heads dim"],
    dtype: str,
) -> Float[Array, "batch queries heads dim"]:
    """Scaled dot-product attention, with the softmax in float32."""
    query = query.transpose(0, 2, 1, 3) * query.shape[-1] ** -0.5
    logits = matmul(query, key.transpose(0, 2, 3, 1), dtype, wide=True)
    weights = jnp.exp(logits - jax.lax.stop_gradient(logits.max(-1, keepdims=True)))
    # Dividing afterwards saves a pass over the weights, the largest array here.
    mixed = matmul(weights, value.transpose(0, 2, 1, 3), dtype) / weights.sum(-1, keepdims=True)
    return mixed.transpose(0, 2, 1, 3)
