"""What the families of VLMs share: how one is described, and the SigLIP tower and Llama-like decoder of several."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from visuomotor.backbones import hub
from visuomotor.backbones.hub import Params
from visuomotor.backbones.stored import Stored
from visuomotor.backbones.tower import TowerShape
from visuomotor.backbones.vlm import VlmShape
from visuomotor.backbones.vlm_views import Prompting, Size, View
from visuomotor.errors import UserError
from visuomotor.nn.transformer import BlockShape

Config = dict[str, Any]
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


def _no_view(*_: object) -> View:
    raise UserError("This model answers no questions: it is a policy's backbone. Give a SmolVLM, Qwen or LLaVA.")


class Family(NamedTuple):
    name: str
    model_types: tuple[str, ...]
    published: Mapping[str, Config]  # The presets' models, which are known without a download.
    shape: Callable[[Config], VlmShape]
    layout: Callable[[VlmShape], Params]
    renames: Mapping[str, str]  # From the tensor names of other releases of transformers.
    # Of an image's size, the setting `image_size`, and whether the image is its prompt's only one.
    view: Callable[[VlmShape, Size, int, bool], View] = _no_view
    # What to change in each of a folder's JSON files, so that transformers sees images as `view` does.
    processing: Callable[[VlmShape, int], Mapping[str, Config]] = lambda *_: {}
    prompting: Callable[[VlmShape], Prompting] | None = None  # For one that can be a policy's backbone.
    spare: tuple[str, ...] = ()  # Tensors that only some checkpoints have, and that are not read.
    tokenizer: str = ""  # The hub model whose tokenizer serves a folder that has none.


def require_settings(config: Config, only: Config) -> None:
    """For those of which one value is supported."""
    if others := [key for key, value in only.items() if config.get(key, value) != value]:
        raise KeyError(f"{others[0]} must be {only[others[0]]}")


def decoder_shape(text: Config, kind: str) -> Config:
    """The fields of a `VlmShape` that its text model decides. `kind` is `llama`, `qwen2` or `gemma`."""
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


def fused_attention_layout(name: str, width: int) -> Params:
    """With the queries, keys and values in one tensor, as timm has them."""
    kernel, bias = Stored.take(f"{name}.qkv.weight", 3 * width, width), Stored.take(f"{name}.qkv.bias", 3 * width)
    return {
        part: {"kernel": kernel.share(number, 3).T, "bias": bias.share(number, 3)}
        for number, part in enumerate(("query", "key", "value"))
    } | {"out": dense(f"{name}.proj", width, width)}


def gated_layout(name: str, width: int, block: BlockShape) -> Params:
    """A block's gated MLP."""
    inward = {part: dense(f"{name}.{part}_proj", width, block.mlp_width, block.bias) for part in ("gate", "up")}
    return inward | {"down": dense(f"{name}.down_proj", block.mlp_width, width, block.bias)}


def _rms_norm(name: str, width: int) -> Params:
    return norm(name, width, bias=False)


def layers_layout(shape: VlmShape, prefix: str, normed: Callable[[str, int], Params]) -> Params:
    width, bias = shape.width, shape.block.qkv_bias
    inner, shared = (count * shape.block.head_dim for count in (shape.block.heads, shape.block.key_heads))

    def block(name: str) -> Params:
        return {
            "attention_norm": normed(f"{name}.input_layernorm", width),
            "query": dense(f"{name}.self_attn.q_proj", width, inner, bias),
            "key": dense(f"{name}.self_attn.k_proj", width, shared, bias),
            "value": dense(f"{name}.self_attn.v_proj", width, shared, bias),
            "out": dense(f"{name}.self_attn.o_proj", inner, width, bias=False),
            "mlp_norm": normed(f"{name}.post_attention_layernorm", width),
            **gated_layout(f"{name}.mlp", width, shape.block),
        }

    blocks = {f"block_{i}": block(f"{prefix}.layers.{i}") for i in range(shape.layers)}
    return blocks | {"norm": normed(f"{prefix}.norm", width)}


def decoder_layout(shape: VlmShape, prefix: str, head: str, normed: Callable[[str, int], Params] = _rms_norm) -> Params:
    """With the embeddings at both of its ends."""
    return {
        "words": Stored.take(f"{prefix}.embed_tokens.weight", shape.vocabulary, shape.width),
        "decoder": layers_layout(shape, prefix, normed),
    } | ({} if shape.tied else {"unembed": dense(head, shape.width, shape.vocabulary, bias=False)})
