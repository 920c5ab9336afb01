"""What the families of VLMs share: how one is described, and the SigLIP tower and Llama-like decoder of several."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import PIL.Image
from jaxtyping import Int

from visuomotor.backbones import hub
from visuomotor.backbones.hub import Params
from visuomotor.backbones.stored import Stored
from visuomotor.backbones.tower import TowerShape
from visuomotor.backbones.vlm import VlmShape
from visuomotor.data.images import Image
from visuomotor.nn.transformer import BlockShape

Config = dict[str, Any]
Size = tuple[int, int]  # Height and width.

ACTIVATIONS = {"gelu_pytorch_tanh": "gelu_tanh", "gelu": "gelu", "silu": "silu"}
SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
# transformers leaves out of a config.json what equals its defaults.
_DECODER_DEFAULTS: Config = {
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
}
_SIGLIP_DEFAULTS: Config = {"num_hidden_layers": 12, "image_size": 224, "hidden_act": "gelu_pytorch_tanh"}

dense, norm = functools.partial(hub.dense, Stored.take), functools.partial(hub.norm, Stored.take)


class View(NamedTuple):
    """How an image of some size enters a prompt."""

    markup: str  # In place of the template's image token.
    cells: Int[np.ndarray, "tokens 3"]  # Each image token's tile, row and column. A newline's tile is -1.
    tiles: int
    size: Size  # Of a tile.
    cut: Callable[[Image], list[Image]]


class Family(NamedTuple):
    name: str
    model_types: tuple[str, ...]
    published: Mapping[str, Config]  # The presets' models, which are known without a download.
    shape: Callable[[Config], VlmShape]
    layout: Callable[[VlmShape], Params]
    renames: Mapping[str, str]  # From the tensor names of other releases of transformers.
    # Of an image's size, the setting `image_size`, and whether the image is its prompt's only one.
    view: Callable[[VlmShape, Size, int, bool], View]
    # What to change in each of a folder's JSON files, so that transformers sees images as `view` does.
    processing: Callable[[VlmShape, int], Mapping[str, Config]]


def resize(image: Image, size: Size, method: int = PIL.Image.Resampling.BICUBIC) -> Image:
    return np.asarray(PIL.Image.fromarray(image).resize(size[::-1], method))


def squares(image: Image, side: int) -> list[Image]:
    return list(image.reshape(len(image) // side, side, -1, side, 3).swapaxes(1, 2).reshape(-1, side, side, 3))


def cells(*counts: int) -> Int[np.ndarray, "tokens 3"]:
    """Of so many tiles, rows and columns, in order."""
    return np.indices(counts).reshape(3, -1).T


def decoder_shape(text: Config, kind: str) -> Config:
    """The fields of a `VlmShape` that its text model decides. `kind` is `llama` or `qwen2`."""
    text = _DECODER_DEFAULTS | text
    rotary = text | (text.get("rope_parameters") or text.get("rope_scaling") or {})
    if not text.get("model_type", kind).startswith(kind) or text.get("use_sliding_window"):
        raise KeyError(f"the text model must be a {kind} with full attention")
    if rotary.get("rope_type", rotary.get("type", "default")) not in ("default", "mrope"):
        raise KeyError("rotary positions must be unscaled")
    block = BlockShape(
        heads := text["num_attention_heads"],
        text["intermediate_size"],
        ACTIVATIONS[text["hidden_act"]],
        gated=True,
        epsilon=text["rms_norm_eps"],
        rms_norm=True,
        head_dim=text.get("head_dim") or text["hidden_size"] // heads,
        key_heads=text.get("num_key_value_heads") or heads,
        rotary_base=float(rotary.get("rope_theta", 1e4)),
        rotary_sections=tuple(rotary.get("mrope_section", ())),
        qkv_bias=kind == "qwen2",
        bias=False,
    )
    sizes = {"vocabulary": text["vocab_size"], "width": text["hidden_size"], "layers": text["num_hidden_layers"]}
    return sizes | {"block": block, "context": text.get("max_position_embeddings", 2048 if kind == "llama" else 32768)}


def siglip_shape(vision: Config, final_norm: bool = True) -> TowerShape:
    vision = _SIGLIP_DEFAULTS | vision
    sizes = vision["num_attention_heads"], vision["intermediate_size"], ACTIVATIONS[vision["hidden_act"]]
    return TowerShape(
        vision["hidden_size"],
        vision["num_hidden_layers"],
        BlockShape(*sizes, epsilon=vision.get("layer_norm_eps", 1e-6)),
        patch=vision["patch_size"],
        side=vision["image_size"],
        positions=vision["image_size"] // vision["patch_size"],
        resampling="nearest",
        class_token=False,
        mean=(0.5,) * 3,
        std=(0.5,) * 3,
        final_norm=final_norm,
    )


def siglip_layout(shape: TowerShape, prefix: str) -> Params:
    width, hidden, side = shape.width, shape.block.mlp_width, shape.positions
    projections = {"query": "q", "key": "k", "value": "v", "out": "out"}

    def block(name: str) -> Params:
        return {
            "attention_norm": norm(f"{name}.layer_norm1", width),
            **{ours: dense(f"{name}.self_attn.{theirs}_proj", width, width) for ours, theirs in projections.items()},
            "mlp_norm": norm(f"{name}.layer_norm2", width),
            "up": dense(f"{name}.mlp.fc1", width, hidden),
            "down": dense(f"{name}.mlp.fc2", hidden, width),
        }

    grid = Stored.take(f"{prefix}.embeddings.position_embedding.weight", side**2, width)
    return {
        "patches": hub.patches(Stored.take, f"{prefix}.embeddings.patch_embedding", width, shape.patch),
        "positions": grid.reshape(side, side, width),
        "encoder": {f"block_{i}": block(f"{prefix}.encoder.layers.{i}") for i in range(shape.layers)}
        | {"norm": norm(f"{prefix}.post_layernorm", width)},
    }


def gated_layout(name: str, width: int, block: BlockShape) -> Params:
    """A block's gated MLP."""
    inward = {part: dense(f"{name}.{part}_proj", width, block.mlp_width, block.bias) for part in ("gate", "up")}
    return inward | {"down": dense(f"{name}.down_proj", block.mlp_width, width, block.bias)}


def decoder_layout(shape: VlmShape, prefix: str, head: str) -> Params:
    """With the embeddings at both of its ends."""
    width, bias = shape.width, shape.block.qkv_bias
    inner, shared = (count * shape.block.head_dim for count in (shape.block.heads, shape.block.key_heads))

    def block(name: str) -> Params:
        return {
            "attention_norm": norm(f"{name}.input_layernorm", width, bias=False),
            "query": dense(f"{name}.self_attn.q_proj", width, inner, bias),
            "key": dense(f"{name}.self_attn.k_proj", width, shared, bias),
            "value": dense(f"{name}.self_attn.v_proj", width, shared, bias),
            "out": dense(f"{name}.self_attn.o_proj", inner, width, bias=False),
            "mlp_norm": norm(f"{name}.post_attention_layernorm", width, bias=False),
            **gated_layout(f"{name}.mlp", width, shape.block),
        }

    blocks = {f"block_{i}": block(f"{prefix}.layers.{i}") for i in range(shape.layers)}
    return {
        "words": Stored.take(f"{prefix}.embed_tokens.weight", shape.vocabulary, width),
        "decoder": blocks | {"norm": norm(f"{prefix}.norm", width, bias=False)},
    } | ({} if shape.tied else {"unembed": dense(head, width, shape.vocabulary, bias=False)})
