"""T5's encoder (Raffel et al. 2020)."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

import flax.linen as nn
import numpy as np

from visuomotor.nn.attention import masking
from visuomotor.nn.transformer import BlockShape, Transformer

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float, Int


@dataclasses.dataclass(frozen=True)
class T5Shape:
    vocabulary: int
    width: int
    layers: int
    block: BlockShape
    buckets: int = 32
    max_distance: int = 128


class T5Encoder(nn.Module):
    shape: T5Shape
    dtype: str = "float32"

    @nn.compact
    def __call__(
        self, tokens: Int[Array, "batch tokens"], mask: Bool[Array, "batch tokens"]
    ) -> Float[Array, "batch tokens width"]:
        shape, init = self.shape, nn.initializers.normal(1.0)
        x = self.param("words", init, (shape.vocabulary, shape.width))[tokens]
        by_offset = self.param("offsets", init, (shape.buckets, shape.block.heads))
        bias = by_offset.T[None, :, offset_buckets(tokens.shape[1], shape.buckets, shape.max_distance)]
        encoder = Transformer(shape.layers, shape.block, self.dtype, name="encoder")
        return encoder(x, slice(None), bias + masking(mask)[:, None, None])


def offset_buckets(tokens: int, buckets: int, max_distance: int) -> Int[np.ndarray, "queries keys"]:
    """Half the buckets are for later keys. In each half, near offsets have their own and far ones share them."""
    offsets, half, near = np.arange(tokens) - np.arange(tokens)[:, None], buckets // 2, buckets // 4
    distances = np.abs(offsets)
    reach = np.log2(np.maximum(distances, near) / near) / np.log2(max_distance / near)
    far = np.minimum(near + (reach * (half - near)).astype(int), half - 1)
    return half * (offsets > 0) + np.where(distances < near, distances, far)
