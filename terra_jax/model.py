"""The tokenizer, from temporal evidence to a latent action, and the decoder, from a latent action to increments."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp

from terra_jax import evidence
from terra_jax.config import FRAMES, INCREMENTS, ModelConfig, NetworkConfig
from terra_jax.interface import Encoding, Params, State
from visuomotor.config import ComputeConfig
from visuomotor.nn.layers import Dense
from visuomotor.nn.precision import matmul
from visuomotor.nn.transformer import BlockShape, Transformer

if TYPE_CHECKING:
    from jaxtyping import PRNGKeyArray, Scalar

    from terra_jax.interface import Features, Increments, Latents, Start

# As large as the tokens. Increments do not say where they are, and a small embedding takes thousands of steps to grow.
EMBEDDING_INIT = nn.initializers.normal(1.0)


def _transformer(config: NetworkConfig, layers: int, dtype: str, compute: ComputeConfig) -> Transformer:
    return Transformer(layers, BlockShape(config.heads, 4 * config.width), dtype, compute, name="transformer")


class Tokenizer(nn.Module):
    config: ModelConfig
    dtype: str
    compute: ComputeConfig = ComputeConfig()

    @nn.compact
    def __call__(self, features: Features, sigma: Scalar) -> Latents:
        chex.assert_shape(features, (None, FRAMES, None, None))
        config, (batch, _, cells, _) = self.config, features.shape
        effect = evidence.effect(evidence.increments(features), config.modes)
        tokens = jnp.concatenate([features[:, :1], effect / sigma], axis=1)
        if config.token_per_cell:
            tokens = tokens.swapaxes(1, 2).reshape(batch, 1, cells, -1)
        x = Dense(config.width, self.dtype, name="embed")(tokens)
        x += self.param("cells", EMBEDDING_INIT, (cells, config.width))
        x += self.param("types", EMBEDDING_INIT, (tokens.shape[1], 1, config.width))
        queries = self.param("queries", EMBEDDING_INIT, (config.latent_tokens, config.width))
        x = jnp.concatenate([jnp.broadcast_to(queries, (batch, *queries.shape)), x.reshape(batch, -1, config.width)], 1)
        x = _transformer(config, config.tokenizer_layers, self.dtype, self.compute)(x, slice(config.latent_tokens))
        return Dense(config.latent_dim, self.dtype, name="head")(x).astype(jnp.float32)


class Decoder(nn.Module):
    config: NetworkConfig
    dtype: str
    compute: ComputeConfig = ComputeConfig()
    increments: int = INCREMENTS

    @nn.compact
    def __call__(self, start: Start, latents: Latents) -> Increments:
        """T(F0, z)."""
        config, (batch, cells, channels) = self.config, start.shape
        scene = Dense(config.width, self.dtype, name="embed")(start.astype(jnp.float32))
        action = Dense(config.width, self.dtype, name="embed_latent")(latents)
        x = jnp.concatenate([scene, action], axis=1)
        x += self.param("positions", EMBEDDING_INIT, (x.shape[1], config.width))
        x = _transformer(config, config.decoder_layers, self.dtype, self.compute)(x, slice(cells))
        quiet = nn.initializers.variance_scaling(0.01, "fan_in", "uniform")
        y = Dense(self.increments * channels, self.dtype, quiet, name="head")(x).astype(jnp.float32)
        return y.reshape(batch, cells, self.increments, channels).swapaxes(1, 2)


@dataclasses.dataclass(frozen=True)
class Terra:
    """Both networks, over the parameters {"tokenizer": ..., "decoder": ...}, and the constants that are measured.

    `encode` and `decode` work on `whitened` features, which for the paper's model are the backbone's own.
    """

    config: ModelConfig
    cells: int
    channels: int
    dtype: str
    compute: ComputeConfig = dataclasses.field(default_factory=ComputeConfig)

    frames, entries = FRAMES, 0

    @property
    def inner_channels(self) -> int:
        return min(self.config.whitened_channels or self.channels, self.channels)

    def constants(self, state: State | None = None) -> State:
        """Those in a state, or placeholders."""
        shapes: dict[str, tuple[int, ...]] = {"sigma": ()}
        if self.config.whitened_channels:
            outer, inner = self.channels, self.inner_channels
            shapes |= {"centre": (outer,), "whitening": (outer, inner), "colouring": (inner, outer)}
        return {name: state[name] if state else jnp.ones(shape) for name, shape in shapes.items()}

    def whitened(self, constants: State, features: Any) -> Any:
        if not self.config.whitened_channels:
            return features
        return matmul(features - constants["centre"], constants["whitening"], "float32")

    def init(self, key: PRNGKeyArray) -> Params:
        features = jnp.zeros((1, FRAMES, self.cells, self.inner_channels))
        tokenizer_key, decoder_key = jax.random.split(key)
        latents, tokenizer = Tokenizer(self.config, self.dtype).init_with_output(tokenizer_key, features, 1.0)
        decoder = Decoder(self.config, self.dtype).init(decoder_key, features[:, 0], latents)
        return {"tokenizer": tokenizer["params"], "decoder": decoder["params"]}

    def encode(self, tokenizer: Params, features: Features, sigma: Scalar) -> Any:
        return Tokenizer(self.config, self.dtype, self.compute).apply({"params": tokenizer}, features, sigma)

    def decode(self, decoder: Params, start: Start, latents: Latents) -> Any:
        """In units of sigma."""
        return Decoder(self.config, self.dtype, self.compute).apply({"params": decoder}, start, latents)

    def variables(self, params: Params, state: State) -> Params:
        return {name: params[name] for name in ("tokenizer", "decoder")} | self.constants(state)

    def untrained(self, key: PRNGKeyArray, trained: Params | None = None) -> Params:
        return self.variables(self.init(key), self.constants(trained))

    def infer(self, variables: Params, features: Features) -> Encoding:
        latents = self.encode(variables["tokenizer"], self.whitened(variables, features), variables["sigma"])
        return Encoding(latents, jnp.zeros((len(latents), 0), int), latents)

    def predict(self, variables: Params, start: Start, conditions: Latents) -> Increments:
        changes = variables["sigma"] * self.decode(variables["decoder"], self.whitened(variables, start), conditions)
        return matmul(changes, variables["colouring"], "float32") if self.config.whitened_channels else changes
