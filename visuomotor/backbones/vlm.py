"""The one vision-language model: a vision tower whose merged patches stand among the words of a decoder."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any, NamedTuple

import flax.linen as nn
import jax.numpy as jnp

from visuomotor.backbones.tower import TowerShape, VisionTower
from visuomotor.config import ComputeConfig
from visuomotor.nn.attention import masking
from visuomotor.nn.layers import Dense, gelu
from visuomotor.nn.precision import matmul_transposed
from visuomotor.nn.transformer import BlockShape, Setting, Trace, Transformer

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float, Int, UInt8

    Ids = Int[Array, "batch tokens"]
    Tokens = Float[Array, "batch tokens width"]
    Patches = Float[Array, "batch tiles rows columns channels"]

PADDING = -1  # Among `ids`.
UNNAMED_IMAGE = -2  # Among `ids`, for a model whose vocabulary has no image token.
WORD, NEWLINE = -1, -2  # Among `sources`.
EXPERT = "expert"  # Among published weights, those of a flow expert.
EXPERT_ACTION = 32  # The width of its actions.
CONNECTORS = ("connector_in", "connector_middle")


@dataclasses.dataclass(frozen=True)
class VlmShape:
    tower: TowerShape
    merge: int  # Side of the square of patches that becomes one token.
    image_token: int = dataclasses.field(metadata={"ge": UNNAMED_IMAGE})
    vocabulary: int
    width: int
    layers: int
    block: BlockShape
    context: int  # The most tokens that it was made for.
    connector_widths: tuple[int, ...] = ()  # Of up to two hidden layers between the tower and the decoder.
    connector_bias: bool = True
    second_tower: TowerShape | None = None  # Its channels follow the first one's, patch by patch.
    word_scale: float = 1.0
    causal: bool = True
    expert_width: int = 0  # Of a flow expert that is published with it.
    newline: bool = False  # Whether a learned token ends each row of an image.
    tied: bool = False  # Whether the words' embeddings also give the logits.

    @property
    def token_side(self) -> int:
        """In pixels."""
        return self.tower.patch * self.merge


class Prompt(NamedTuple):
    """A batch of texts with their images, each cut into tiles. A tile lies at the top left of its array."""

    ids: Ids
    sources: Ids  # Which of its row's image tokens stands here, counted over whole arrays; or WORD or NEWLINE.
    positions: Int[Array, "batch tokens axes"]
    tiles: UInt8[Array, "batch tiles height width 3"]
    extents: Int[Array, "batch tiles 2"]  # Each tile's rows and columns of patches.

    @classmethod
    def in_order(cls, ids: Ids, frames: Array, shape: VlmShape) -> Prompt:
        """For a model whose image tokens are those of whole frames, one after another."""
        is_image, extent = ids == shape.image_token, jnp.array(frames.shape[2:4]) // shape.tower.patch
        positions = (ids != PADDING).cumsum(1)[..., None] - 1
        sources = jnp.where(is_image, is_image.cumsum(1) - 1, WORD)
        return cls(ids, sources, positions, frames, jnp.broadcast_to(extent, (*frames.shape[:2], 2)))


class Vlm(nn.Module):
    shape: VlmShape
    dtype: str = "float32"
    compute: ComputeConfig = ComputeConfig()

    def setup(self) -> None:
        shape = self.shape
        self.tower = VisionTower(shape.tower, self.dtype, self.compute)
        self.second_tower = shape.second_tower and VisionTower(shape.second_tower, self.dtype, self.compute)
        for name, width in zip(CONNECTORS, shape.connector_widths, strict=False):
            setattr(self, name, Dense(width, self.dtype))
        self.connector = Dense(shape.width, self.dtype, use_bias=shape.connector_bias)
        self.words = self.param("words", nn.initializers.normal(), (shape.vocabulary, shape.width))
        self.newline = self.param("newline", nn.initializers.normal(), (shape.width,)) if shape.newline else 0.0
        self.decoder = Transformer(shape.layers, shape.block, self.dtype, self.compute)
        self.unembed = Dense(shape.vocabulary, self.dtype, use_bias=False)

    def __call__(self, prompt: Prompt, outputs: slice = slice(None)) -> Float[Array, "batch outputs vocabulary"]:
        """The logits of each token's successor."""
        return self.logits(self.trace(prompt, outputs).final)

    def trace(self, prompt: Prompt, outputs: slice = slice(None), patches: Patches | None = None) -> Trace:
        """`patches` is what `see` makes of the prompt, if that is at hand."""
        return self.read(self.embed(prompt, patches), prompt.ids != PADDING, prompt.positions, outputs)

    def see(self, tiles: UInt8[Array, "batch tiles height width 3"], extents: Int[Array, "batch tiles 2"]) -> Patches:
        inputs = tiles.reshape(-1, *tiles.shape[2:]), extents.reshape(-1, 2)
        patches = jnp.dstack([tower.patch_states(*inputs) for tower in (self.tower, self.second_tower) if tower])
        return patches.reshape(*tiles.shape[:2], tiles.shape[2] // self.shape.tower.patch, -1, patches.shape[-1])

    def embed(self, prompt: Prompt, patches: Patches | None = None) -> Tokens:
        x, merge, sources = self.embed_words(prompt.ids), self.shape.merge, prompt.sources[..., None]
        if not prompt.extents.shape[1]:
            return x
        patches = self.see(prompt.tiles, prompt.extents) if patches is None else patches
        columns, channels = patches.shape[3:]
        squares = patches.reshape(-1, merge, columns // merge, merge * channels).swapaxes(1, 2)
        seen: Any = squares.reshape(len(x), -1, merge**2 * channels)
        for name in CONNECTORS[: len(self.shape.connector_widths)]:
            seen = gelu(getattr(self, name)(seen))
        seen = self.connector(seen)
        x = jnp.where(sources == NEWLINE, self.newline, x)
        return jnp.where(sources >= 0, jnp.take_along_axis(seen, sources, axis=1, mode="clip"), x)

    def embed_words(self, ids: Ids) -> Tokens:
        return jnp.asarray(self.words)[ids.clip(0)].astype(jnp.float32) * self.shape.word_scale

    def read(
        self,
        x: Tokens,
        visible: Bool[Array, "batch tokens"],
        positions: Array | None = None,
        outputs: slice = slice(None),
    ) -> Trace:
        """Hidden tokens, wherever they lie, take up no position."""
        bias = masking((jnp.tri(x.shape[1], dtype=bool) if self.shape.causal else True) & visible[:, None, None])
        return self.decoder.trace(x, Setting(bias, visible.cumsum(1) - 1 if positions is None else positions), outputs)

    def logits(self, states: Float[Array, "... width"]) -> Float[Array, "... vocabulary"]:
        rows = states.reshape(-1, states.shape[-1])
        logits = matmul_transposed(rows, self.words, self.dtype) if self.shape.tied else self.unembed(rows)
        return logits.astype(jnp.float32).reshape(*states.shape[:-1], -1)
