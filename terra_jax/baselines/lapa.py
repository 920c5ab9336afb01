"""LAPA's quantiser of differences (Ye et al., arXiv 2410.11758), on DINOv2 features in place of pixels."""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import TYPE_CHECKING, Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from terra_jax import evidence
from terra_jax.baselines.config import CODES, FRAMES
from terra_jax.baselines.quantizer import Quantizer
from terra_jax.config import NetworkConfig
from terra_jax.interface import Batch, Encoding, Params, State
from terra_jax.model import EMBEDDING_INIT, Decoder
from visuomotor.config import ComputeConfig
from visuomotor.nn.layers import Dense, gelu
from visuomotor.nn.placement import mapped
from visuomotor.nn.transformer import BlockShape, Transformer

if TYPE_CHECKING:
    from jaxtyping import PRNGKeyArray, Scalar

    from terra_jax.interface import Features, Increments, Latents, Start
    from visuomotor.train.step import Metrics


class Encoder(nn.Module):
    config: NetworkConfig
    dim: int
    dtype: str
    compute: ComputeConfig

    @nn.compact
    def __call__(self, features: Features) -> Latents:
        """For each quadrant, the last frame's summary less the first one's."""
        config, (batch, _, cells, channels) = self.config, features.shape
        x = Dense(config.width, self.dtype, name="embed")(features.reshape(-1, cells, channels).astype(jnp.float32))
        x += self.param("cells", EMBEDDING_INIT, (cells, config.width))
        block = BlockShape(config.heads, 4 * config.width, frames=FRAMES)
        x = Transformer(config.tokenizer_layers, block, self.dtype, self.compute, name="transformer")(x, slice(None))
        x, half = Dense(self.dim, self.dtype, name="narrow")(x), math.isqrt(cells) // 2
        quadrants = x.reshape(batch, FRAMES, 2, half, 2, -1).swapaxes(3, 4).reshape(batch, FRAMES, CODES, -1)
        hidden = gelu(Dense(config.width, self.dtype, name="merge")(quadrants))
        summaries = Dense(self.dim, self.dtype, name="head")(hidden).astype(jnp.float32)
        return summaries[:, 1] - summaries[:, 0]


@dataclasses.dataclass(frozen=True)
class Lapa:
    """The model, and the task that trains it."""

    config: NetworkConfig
    quantizer: Quantizer
    cells: int
    channels: int
    dtype: str
    compute: ComputeConfig = dataclasses.field(default_factory=ComputeConfig)

    frames = FRAMES

    @property
    def entries(self) -> int:
        return self.quantizer.config.entries

    @property
    def _encoder(self) -> Encoder:
        return Encoder(self.config, self.quantizer.dim, self.dtype, self.compute)

    @property
    def _decoder(self) -> Decoder:
        return Decoder(self.config, self.dtype, self.compute, increments=1)

    def init(self, key: PRNGKeyArray) -> tuple[Params, State]:
        features, keys = jnp.zeros((1, FRAMES, self.cells, self.channels)), jax.random.split(key, 3)
        latents, encoder = self._encoder.init_with_output(keys[0], features)
        decoder = self._decoder.init(keys[1], features[:, 0], latents)
        codebook, state = self.quantizer.init(keys[2])
        return {"encoder": encoder["params"], "decoder": decoder["params"], "codebook": codebook}, state

    def loss(
        self, params: Params, state: State, batch: Batch, key: PRNGKeyArray
    ) -> tuple[Scalar, tuple[State, Metrics]]:
        features, parts, (noise_key, revival_key) = batch["features"], self.compute.microbatches, jax.random.split(key)
        x = mapped(functools.partial(self._encode, params), parts, features)
        latents, penalty, codes = self.quantizer.quantize(self.variables(params, state)["codebook"], x, noise_key)
        predicted = mapped(functools.partial(self.predict, params), parts, features[:, 0], latents)
        error = jnp.square(predicted - evidence.increments(features)).mean()
        state = self.quantizer.counted(params["codebook"], state, x, codes, revival_key)
        return error + penalty, (state, {"self": error} | self.quantizer.metrics(codes))

    def variables(self, params: Params, state: State) -> Params:
        return params | {"codebook": self.quantizer.codebook(params["codebook"], state)}

    def untrained(self, key: PRNGKeyArray, trained: Params | None = None) -> Params:
        return self.variables(*self.init(key))

    def infer(self, variables: Params, features: Features) -> Encoding:
        codes = self.quantizer.codes(variables["codebook"], self._encode(variables, features))
        return Encoding(latents := variables["codebook"][codes], codes, latents)

    def predict(self, variables: Params, start: Start, conditions: Latents) -> Increments:
        increments: Any = self._decoder.apply({"params": variables["decoder"]}, start, conditions)
        return increments

    def _encode(self, variables: Params, features: Features) -> Any:
        return self._encoder.apply({"params": variables["encoder"]}, features)
