"""Codebooks that are learned by gradient, with their dead entries revived, or fixed as in FSQ."""

from __future__ import annotations

import dataclasses
import itertools
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient

from terra_jax.baselines.config import CodebookConfig
from terra_jax.interface import State
from visuomotor.nn.precision import matmul

if TYPE_CHECKING:
    from jaxtyping import Array, Float, PRNGKeyArray, Scalar

    from terra_jax.interface import Codes, Latents
    from visuomotor.train.step import Metrics

    Codebook = Float[Array, "entries dim"]

_COMMITMENT = 0.25
_DEAD_BELOW = 0.05  # Of an even share of the codes since the last revival.


class Quantized(NamedTuple):
    latents: Latents
    penalty: Scalar
    codes: Codes


@dataclasses.dataclass(frozen=True)
class Quantizer:
    """A codebook is its parameter plus the state's `offset`, through which a step can move an entry anywhere."""

    config: CodebookConfig

    @property
    def dim(self) -> int:
        return len(fsq_levels(self.config.entries)) if self.config.method == "fsq" else self.config.dim

    def init(self, key: PRNGKeyArray) -> tuple[Codebook, State]:
        entries = self.config.entries
        if self.config.method == "fsq":
            axes = [(2 * np.arange(levels) + 1) / levels - 1 for levels in fsq_levels(entries)]
            learned = jnp.array(list(itertools.product(*axes)), jnp.float32)
        else:
            learned = jax.random.uniform(key, (entries, self.dim), minval=-1 / entries, maxval=1 / entries)
        return learned, {"offset": jnp.zeros_like(learned), "usage": jnp.zeros(entries), "age": jnp.zeros((), int)}

    def codebook(self, learned: Codebook, state: State) -> Codebook:
        return stop_gradient(learned) if self.config.method == "fsq" else learned + state["offset"]

    def codes(self, codebook: Codebook, x: Latents) -> Codes:
        """The nearest entries."""
        x, centre = jnp.tanh(x) if self.config.method == "fsq" else x, codebook.mean(0)
        centred = codebook - centre  # Or rounding would hide the differences between entries that lie close together.
        return (jnp.square(centred).sum(-1) - 2 * matmul(x - centre, centred.T, "float32")).argmin(-1)

    def quantize(self, codebook: Codebook, x: Latents, key: PRNGKeyArray) -> Quantized:
        """As in training: the decoder's gradient reaches `x`."""
        nearest = codebook[codes := self.codes(codebook, x)]
        if self.config.method == "nsvq":  # Noise of the quantisation error's length stands in for that error.
            noise = jax.random.normal(key, x.shape)
            return Quantized(x + _length(x - nearest) * noise / _length(noise), jnp.zeros(()), codes)
        if self.config.method == "fsq":
            return Quantized(jnp.tanh(x) + stop_gradient(nearest - jnp.tanh(x)), jnp.zeros(()), codes)
        pull, commitment = jnp.square(stop_gradient(x) - nearest), jnp.square(x - stop_gradient(nearest))
        return Quantized(x + stop_gradient(nearest - x), pull.mean() + _COMMITMENT * commitment.mean(), codes)

    def counted(self, learned: Codebook, state: State, x: Latents, codes: Codes, key: PRNGKeyArray) -> State:
        """After a global batch. Dead entries move onto some of its vectors: often at first, then every 500 steps."""
        usage, age = state["usage"] + self._counts(codes).sum(0), state["age"] + 1
        is_due = age % jnp.select([age <= 100, age <= 1000], [10, 100], 500) == 0
        can_move = self.config.revive and self.config.method != "fsq"
        dead = can_move & is_due & (usage < _DEAD_BELOW * usage.mean())
        vectors = x.reshape(-1, self.dim)
        chosen = jax.random.choice(key, vectors, (len(usage),), replace=len(usage) > len(vectors))
        offset = jnp.where(dead[:, None], stop_gradient(chosen - learned), state["offset"])
        return {"offset": offset, "usage": jnp.where(is_due, 0, usage), "age": age}

    def metrics(self, codes: Codes) -> Metrics:
        """The perplexity is each position's own: a model that always gives the same four codes has 1."""
        shares = self._counts(codes) / len(codes)
        perplexity = jnp.exp(jax.scipy.special.entr(shares).sum(-1)).mean()
        return {"codes_used": (shares.sum(0) > 0).mean(), "code_perplexity": perplexity}

    def _counts(self, codes: Codes) -> Float[Array, "positions entries"]:
        return jax.nn.one_hot(codes, self.config.entries).sum(0)


def fsq_levels(entries: int) -> list[int]:
    """Small factors of the codebook's size."""
    if entries == 1:
        return []
    levels = next(factor for factor in (4, *range(2, entries + 1)) if entries % factor == 0)
    return [levels, *fsq_levels(entries // levels)]


def _length(x: Latents) -> Latents:
    return jnp.sqrt(jnp.square(x).sum(-1, keepdims=True) + 1e-12)
