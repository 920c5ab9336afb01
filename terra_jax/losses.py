"""The distances that EAT's terms are made of."""

from __future__ import annotations

from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp

from visuomotor.nn.precision import matmul

if TYPE_CHECKING:
    from jaxtyping import Array, Float, Scalar

BANDWIDTH_MULTIPLES = (0.125, 0.25, 0.5, 1.0, 2.0)
TEMPERATURE = 0.2


def cosine_distance(left: Float[Array, "batch ..."], right: Float[Array, "batch ..."]) -> Scalar:
    """The batch mean of 1 - cos."""
    return 1 - (_unit(left) * _unit(right)).sum(-1).mean()


def info_nce(left: Float[Array, "batch dim"], right: Float[Array, "batch dim"]) -> Scalar:
    """The cross-entropy of finding each row's partner among the other side's, by the cosines of the centred rows."""
    logits = matmul(_unit(left - left.mean(0)), _unit(right - right.mean(0)).T, "float32") / TEMPERATURE
    return -(jax.nn.log_softmax(logits, 0) + jax.nn.log_softmax(logits, 1)).diagonal().mean() / 2


def _unit(x: Float[Array, "batch ..."]) -> Float[Array, "batch values"]:
    """With a finite gradient at zero vectors."""
    x = x.reshape(len(x), -1)
    return x * jax.lax.rsqrt(jnp.square(x).sum(-1, keepdims=True) + 1e-12)


def squared_mmd(generated: Float[Array, "batch dim"], real: Float[Array, "batch dim"], spread: Scalar) -> Scalar:
    """Unbiased, under the mean of the kernels exp(-|x - y|^2 / (m * spread)).

    Row i of `generated` was made from row i of `real`, so those pairs are left out of the cross term too.
    """

    def mean_kernel(x: Float[Array, "batch dim"], y: Float[Array, "batch dim"]) -> Scalar:
        distances = jnp.square(x).sum(-1)[:, None] + jnp.square(y).sum(-1) - 2 * matmul(x, y.T, "float32")
        kernel = jnp.exp(-distances[..., None] / (spread * jnp.array(BANDWIDTH_MULTIPLES))).mean(-1)
        return kernel.mean(where=~jnp.eye(len(x), dtype=bool))

    return mean_kernel(generated, generated) + mean_kernel(real, real) - 2 * mean_kernel(generated, real)
