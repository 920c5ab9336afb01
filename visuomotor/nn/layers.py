"""Dense and normalisation layers under the precision policy."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from visuomotor.nn import lora
from visuomotor.nn.precision import matmul, matmul_transposed

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float, Int


TRANSPOSED = "transposed"  # For inference, in place of a `kernel`.


class Dense(nn.Module):
    features: int
    dtype: str = "float32"
    kernel_init: nn.initializers.Initializer = nn.initializers.lecun_uniform()
    use_bias: bool = True

    @nn.compact
    def __call__(self, x: Float[Array, "... inputs"]) -> Float[Array, "... features"]:
        rows = x.reshape(-1, x.shape[-1])
        if self.has_variable("params", TRANSPOSED):
            y = matmul_transposed(rows, self.variables["params"][TRANSPOSED], self.dtype)
        else:
            y = matmul(rows, self.param("kernel", self.kernel_init, (x.shape[-1], self.features)), self.dtype)
        if self.has_variable("params", lora.DOWN):
            down, up = (self.variables["params"][name] for name in (lora.DOWN, lora.UP))
            y += matmul(matmul(rows, down, self.dtype), up, self.dtype)
        if self.use_bias:
            y += self.param("bias", nn.initializers.zeros, (self.features,)).astype(y.dtype)
        return y.reshape(*x.shape[:-1], self.features)


def layer_norm(name: str, epsilon: float = 1e-6) -> nn.LayerNorm:
    return nn.LayerNorm(epsilon, dtype=jnp.float32, use_fast_variance=False, name=name)


def sinusoids(angles: Float[Array, "... half"]) -> Float[Array, "... 2*half"]:
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=-1)


def in_patches(x: Float[Array, "... height width channels"], side: int) -> Float[Array, "... rows columns values"]:
    *lead, height, width, channels = x.shape
    x = x.reshape(*lead, height // side, side, width // side, side * channels).swapaxes(-3, -2)
    return x.reshape(*lead, height // side, width // side, -1)


def from_patches(x: Float[Array, "... rows columns values"], side: int) -> Float[Array, "... height width channels"]:
    *lead, rows, columns, _ = x.shape
    return x.reshape(*lead, rows, columns, side, -1).swapaxes(-3, -2).reshape(*lead, rows * side, columns * side, -1)


def rotated(
    x: Float[Array, "batch tokens heads dim"],
    positions: Int[Array, "#batch tokens *axes"],
    base: float,
    sections: tuple[int, ...] = (),
    axial: bool = False,
) -> Float[Array, "batch tokens heads dim"]:
    """Rotary positions (Su et al. 2021). Channel i turns with channel i + dim / 2, as in transformers.

    With `sections`, each axis of the positions turns that many pairs. If `axial`, each has all the frequencies.
    """
    first, second = jnp.split(x, 2, axis=-1)
    ladders = [jnp.linspace(0, 1, size, endpoint=False) for size in (sections if axial else first.shape[-1:])]
    places = positions[..., None] if positions.ndim == 2 else positions
    if sections and places.shape[-1] > 1:
        places = places[..., np.arange(len(sections)).repeat(sections)]
    angles = places[:, :, None] * base ** -jnp.concatenate(ladders)
    sin, cos = jnp.sin(angles), jnp.cos(angles)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def masked_mean(
    values: Float[Array, "*shape"], mask: Bool[Array, "*#shape"], density: Float[Array, ""] | None = None
) -> Float[Array, ""]:
    """For a part of a batch, `density` is the share of the whole batch's mask that is set, so that parts average."""
    return jnp.where(mask, values, 0).mean() / jnp.maximum(mask.mean() if density is None else density, 1e-12)


def gelu(x: Float[Array, "..."]) -> Float[Array, "..."]:
    """The exact GELU. Written with erf, since XLA's erfc, which `jax.nn.gelu` uses, is much slower."""
    wide = x.astype(jnp.float32)
    return (0.5 * wide * (1 + jax.lax.erf(wide * 0.5**0.5))).astype(x.dtype)


ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu": gelu,
    "gelu_tanh": jax.nn.gelu,
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
}
