"""The networks of UniVLA's latent action model (Bu et al., arXiv 2505.06111), in the shape of its released weights."""

from __future__ import annotations

from typing import TYPE_CHECKING

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from terra_jax.baselines.config import CODES, FRAMES, UnivlaNetworkConfig
from visuomotor.config import ComputeConfig
from visuomotor.nn.attention import masking
from visuomotor.nn.layers import Dense, layer_norm
from visuomotor.nn.transformer import BlockShape, Transformer

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float

    from terra_jax.interface import Features, Increments, Latents, Start

    Text = Float[Array, "batch words width"]
    Mask = Bool[Array, "batch words"]

_EPSILON = 1e-5


class _Tower(nn.Module):
    config: UnivlaNetworkConfig
    layers: int
    frames: int
    dtype: str
    compute: ComputeConfig

    @nn.compact
    def __call__(
        self, x: Float[Array, "batch*frames tokens inputs"], outputs: slice, text: Text | None, mask: Mask | None
    ) -> Float[Array, "batch*frames outputs width"]:
        """Each frame gets the text after its own tokens, without positions."""
        width, bias = self.config.width, None
        x = Dense(width, self.dtype, name="embed")(layer_norm("input_norm", _EPSILON)(x))
        x = layer_norm("embed_norm", _EPSILON)(x) + sinusoids(x.shape[1], width)
        if text is not None and mask is not None:
            visible = jnp.pad(mask, [(0, 0), (x.shape[1], 0)], constant_values=True)
            bias = masking(visible).repeat(self.frames, 0)[:, None, None]
            x = jnp.concatenate([x, text.repeat(self.frames, 0)], axis=1)
        block = BlockShape(self.config.heads, 4 * width, epsilon=_EPSILON, qkv_bias=False, frames=self.frames)
        layers = Transformer(self.layers, block, self.dtype, self.compute, final_norm=False, name="transformer")
        return layers(x, outputs, bias)


class Network(nn.Module):
    """Each of `kinds` has four queries and its own projections to and from a codebook."""

    config: UnivlaNetworkConfig
    kinds: tuple[str, ...]
    channels: int
    dim: int
    dtype: str
    compute: ComputeConfig

    def setup(self) -> None:
        config = self.config

        def centred(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
            return jax.random.uniform(key, shape, minval=-1, maxval=1)

        self.queries = [self.param(f"queries_{kind}", centred, (CODES, self.channels)) for kind in self.kinds]
        self.encoder = _Tower(config, config.tokenizer_layers, FRAMES, self.dtype, self.compute)
        self.decoder = _Tower(config, config.decoder_layers, 1, self.dtype, self.compute)
        self.to_code = {kind: Dense(self.dim, self.dtype) for kind in self.kinds}
        self.from_code = {kind: Dense(config.width, self.dtype) for kind in self.kinds}
        self.from_patch, self.from_text = Dense(config.width, self.dtype), Dense(config.width, self.dtype)
        gain = 0.01 if config.residual else 1.0
        self.head = Dense(self.channels, self.dtype, nn.initializers.variance_scaling(gain, "fan_in", "uniform"))

    def __call__(self, features: Features, *text: Array) -> Increments:
        return self.decode(features[:, 0], self.encode(features, *text), *text)

    def encode(self, features: Features, text: Text | None = None, mask: Mask | None = None) -> Latents:
        """The second frame's query outputs, kind after kind, before quantisation. `residual` takes off the first's."""
        patches, queries = features.reshape(-1, *features.shape[2:]), jnp.concatenate(self.queries)
        x = jnp.concatenate([jnp.broadcast_to(queries, (len(patches), *queries.shape)), patches], axis=1)
        x = self.encoder(x, slice(len(queries)), self._words(text), mask)
        first, second = x.reshape(-1, FRAMES, *x.shape[1:]).swapaxes(0, 1)
        parts = jnp.split(second - first if self.config.residual else second, len(self.kinds), axis=1)
        vectors = [self.to_code[kind](part) for kind, part in zip(self.kinds, parts, strict=True)]
        return jnp.concatenate(vectors, axis=1).astype(jnp.float32)

    def decode(self, start: Start, latents: Latents, text: Text | None = None, mask: Mask | None = None) -> Increments:
        """The predicted second frame, less the first."""
        start, parts = start.astype(jnp.float32), jnp.split(latents, len(self.kinds), axis=1)
        codes = [self.from_code[kind](part) for kind, part in zip(self.kinds, parts, strict=True)]
        x = jnp.concatenate([*codes, self.from_patch(start)], axis=1)
        y = self.head(self.decoder(x, slice(latents.shape[1], x.shape[1]), self._words(text), mask))
        return (y.astype(jnp.float32) if self.config.residual else y - start)[:, None]

    def _words(self, text: Text | None) -> Text | None:
        return None if text is None else self.from_text(text.astype(jnp.float32))


def sinusoids(tokens: int, width: int) -> Float[np.ndarray, "tokens width"]:
    """Sines in the even columns and cosines in the odd ones."""
    columns = np.arange(width)
    angles = np.arange(tokens)[:, None] / 10_000 ** (columns // 2 * 2 / width)
    return np.where(columns % 2, np.cos(angles), np.sin(angles)).astype(np.float32)
