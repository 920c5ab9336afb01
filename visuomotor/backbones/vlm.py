"""The one vision-language model: a vision tower whose merged patches stand among the words of a causal decoder."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

import flax.linen as nn
import jax.numpy as jnp

from visuomotor.backbones.tower import TowerShape, VisionTower
from visuomotor.config import ComputeConfig
from visuomotor.nn.attention import masking
from visuomotor.nn.layers import Dense
from visuomotor.nn.transformer import BlockShape, Setting, Trace, Transformer

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float, Int, UInt8

    Ids = Int[Array, "batch tokens"]
    Visible = Bool[Array, "batch tokens"]
    Frames = UInt8[Array, "batch images size size 3"]


@dataclasses.dataclass(frozen=True)
class VlmShape:
    tower: TowerShape
    merge: int  # Side of the square of patches that becomes one token.
    image_token: int
    vocabulary: int
    width: int
    layers: int
    block: BlockShape

    @property
    def token_side(self) -> int:
        """In pixels."""
        return self.tower.patch * self.merge


class Vlm(nn.Module):
    shape: VlmShape
    dtype: str = "float32"
    compute: ComputeConfig = ComputeConfig()

    def setup(self) -> None:
        shape = self.shape
        self.tower = VisionTower(shape.tower, self.dtype, self.compute)
        self.connector = Dense(shape.width, self.dtype, use_bias=False)
        self.words = self.param("words", nn.initializers.normal(), (shape.vocabulary, shape.width))
        self.decoder = Transformer(shape.layers, shape.block, self.dtype, self.compute)
        self.unembed = Dense(shape.vocabulary, self.dtype, use_bias=False)

    def __call__(self, ids: Ids, visible: Visible, frames: Frames) -> Float[Array, "batch tokens vocabulary"]:
        """The logits of each token's successor."""
        return self.unembed(self.read(self.embed(ids, frames), visible).final)

    def embed(self, ids: Ids, frames: Frames) -> Float[Array, "batch tokens width"]:
        """Each row's image tokens take the tokens of its frames, in order."""
        x, shape = jnp.asarray(self.words)[ids], self.shape
        if not frames.shape[1]:
            return x
        side, merge = frames.shape[2] // shape.token_side, shape.merge
        patches = self.tower.patch_states(frames.reshape(-1, *frames.shape[2:]))
        squares = patches.reshape(-1, side, merge, side, merge * shape.tower.width).swapaxes(2, 3)
        seen = self.connector(squares.reshape(len(ids), -1, merge**2 * shape.tower.width))
        is_image = (ids == shape.image_token)[..., None]
        return jnp.where(is_image, jnp.take_along_axis(seen, is_image.cumsum(1) - 1, axis=1, mode="clip"), x)

    def read(self, x: Float[Array, "batch tokens width"], visible: Visible) -> Trace:
        """Hidden tokens, wherever they lie, take up no position."""
        bias = masking(jnp.tri(x.shape[1], dtype=bool) & visible[:, None, None])
        return self.decoder.trace(x, Setting(bias, visible.cumsum(1) - 1))
