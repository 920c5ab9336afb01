"""The tokenizer, from temporal evidence to a latent action, and the decoder, from a latent action to increments."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp

from terra_jax import evidence
from terra_jax.config import FRAMES, INCREMENTS, ModelConfig
from visuomotor.config import ComputeConfig
from visuomotor.nn.layers import Dense
from visuomotor.nn.transformer import BlockShape, Transformer

if TYPE_CHECKING:
    from jaxtyping import Array, Float, PRNGKeyArray, Scalar

    Features = Float[Array, "batch frames cells channels"]
    Start = Float[Array, "batch cells channels"]
    Increments = Float[Array, "batch increments cells channels"]
    Latents = Float[Array, "batch latent_tokens latent_dim"]

Params = dict[str, Any]

_EMBEDDING_INIT = nn.initializers.normal(0.02)


def _transformer(config: ModelConfig, layers: int, dtype: str, compute: ComputeConfig) -> Transformer:
    return Transformer(layers, BlockShape(config.heads, 4 * config.width), dtype, compute, name="transformer")


class Tokenizer(nn.Module):
    config: ModelConfig
    dtype: str
    compute: ComputeConfig = ComputeConfig()

    @nn.compact
    def __call__(self, features: Features, sigma: Scalar) -> Latents:
        chex.assert_shape(features, (None, FRAMES, None, None))
        config, (batch, _, cells, _) = self.config, features.shape
        tokens = jnp.concatenate([features[:, :1], evidence.effect(evidence.increments(features)) / sigma], axis=1)
        x = Dense(config.width, self.dtype, name="embed")(tokens)
        x += self.param("cells", _EMBEDDING_INIT, (cells, config.width))
        x += self.param("types", _EMBEDDING_INIT, (3, 1, config.width))
        queries = self.param("queries", _EMBEDDING_INIT, (config.latent_tokens, config.width))
        x = jnp.concatenate([jnp.broadcast_to(queries, (batch, *queries.shape)), x.reshape(batch, 3 * cells, -1)], 1)
        x = _transformer(config, config.tokenizer_layers, self.dtype, self.compute)(x, slice(config.latent_tokens))
        return Dense(config.latent_dim, self.dtype, name="head")(x).astype(jnp.float32)


class Decoder(nn.Module):
    config: ModelConfig
    dtype: str
    compute: ComputeConfig = ComputeConfig()

    @nn.compact
    def __call__(self, start: Start, latents: Latents) -> Increments:
        """T(F0, z), in units of sigma."""
        config, (batch, cells, channels) = self.config, start.shape
        scene = Dense(config.width, self.dtype, name="embed")(start.astype(jnp.float32))
        action = Dense(config.width, self.dtype, name="embed_latent")(latents)
        x = jnp.concatenate([scene, action], axis=1)
        x += self.param("positions", _EMBEDDING_INIT, (x.shape[1], config.width))
        x = _transformer(config, config.decoder_layers, self.dtype, self.compute)(x, slice(cells))
        quiet = nn.initializers.variance_scaling(0.01, "fan_in", "uniform")
        y = Dense(INCREMENTS * channels, self.dtype, quiet, name="head")(x).astype(jnp.float32)
        return y.reshape(batch, cells, INCREMENTS, channels).swapaxes(1, 2)


@dataclasses.dataclass(frozen=True)
class Terra:
    """Both networks, over the parameters {"tokenizer": ..., "decoder": ...}."""

    config: ModelConfig
    cells: int
    channels: int
    dtype: str
    compute: ComputeConfig = dataclasses.field(default_factory=ComputeConfig)

    def init(self, key: PRNGKeyArray) -> Params:
        features = jnp.zeros((1, FRAMES, self.cells, self.channels))
        tokenizer_key, decoder_key = jax.random.split(key)
        latents, tokenizer = Tokenizer(self.config, self.dtype).init_with_output(tokenizer_key, features, 1.0)
        decoder = Decoder(self.config, self.dtype).init(decoder_key, features[:, 0], latents)
        return {"tokenizer": tokenizer["params"], "decoder": decoder["params"]}

    def encode(self, tokenizer: Params, features: Features, sigma: Scalar) -> Any:
        return Tokenizer(self.config, self.dtype, self.compute).apply({"params": tokenizer}, features, sigma)

    def decode(self, decoder: Params, start: Start, latents: Latents) -> Any:
        return Decoder(self.config, self.dtype, self.compute).apply({"params": decoder}, start, latents)
