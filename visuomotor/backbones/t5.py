"""The encoder of T5 (Raffel et al. 2020) and of umT5 (Chung et al. 2023)."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

import flax.linen as nn
import numpy as np

from visuomotor.nn.attention import masking
from visuomotor.nn.transformer import Block, BlockShape, Setting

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
    shares_offsets: bool = True  # In umT5 each layer has its own.


class T5Encoder(nn.Module):
    shape: T5Shape
    dtype: str = "float32"

    @nn.compact
    def __call__(
        self, tokens: Int[Array, "batch tokens"], mask: Bool[Array, "batch tokens"]
    ) -> Float[Array, "batch tokens width"]:
        shape, init = self.shape, nn.initializers.normal(1.0)
        x = self.param("words", init, (shape.vocabulary, shape.width))[tokens].astype(np.float32)
        tables = 1 if shape.shares_offsets else shape.layers
        by_offset = self.param("offsets", init, (tables, shape.buckets, shape.block.heads))
        buckets = offset_buckets(tokens.shape[1], shape.buckets, shape.max_distance)
        for layer in range(shape.layers):
            bias = by_offset[layer % tables].T[None, :, buckets] + masking(mask)[:, None, None]
            x = Block(shape.block, self.dtype, name=f"block_{layer}")(x, slice(None), Setting(bias), None)[0]
        return shape.block.norm("norm")(x)


def offset_buckets(tokens: int, buckets: int, max_distance: int) -> Int[np.ndarray, "queries keys"]:
    """Half the buckets are for later keys. In each half, near offsets have their own and far ones share them."""
    offsets, half, near = np.arange(tokens) - np.arange(tokens)[:, None], buckets // 2, buckets // 4
    distances = np.abs(offsets)
    reach = np.log2(np.maximum(distances, near) / near) / np.log2(max_distance / near)
    far = np.minimum(near + (reach * (half - near)).astype(int), half - 1)
    return half * (offsets > 0) + np.where(distances < near, distances, far)
