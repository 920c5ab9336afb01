"""SmolVLM's weights, from the Idefics3 layout that transformers publishes."""

import functools
from pathlib import Path
from typing import Any

from visuomotor.backbones import hub, vocabulary
from visuomotor.backbones.hub import Params
from visuomotor.backbones.smolvlm_prompt import SPECIAL_TOKENS
from visuomotor.backbones.tower import TowerShape
from visuomotor.backbones.vlm import VlmShape
from visuomotor.files import local_cache
from visuomotor.nn.transformer import BlockShape

_ACTIVATIONS = {"gelu_pytorch_tanh": "gelu_tanh", "gelu": "gelu", "silu": "silu"}
# transformers leaves out of a config.json what equals its defaults.
_VISION_DEFAULTS = {
    "hidden_size": 1152,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 16,
    "image_size": 224,
    "patch_size": 32,
    "hidden_act": "gelu_pytorch_tanh",
    "layer_norm_eps": 1e-6,
}
_TEXT_DEFAULTS = {"num_hidden_layers": 32, "num_attention_heads": 32, "hidden_act": "silu", "rms_norm_eps": 1e-6}
_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")


def _config(vision: tuple[int, ...], text: tuple[int, ...], image_size: int, words: int, image: int) -> dict[str, Any]:
    return {
        "model_type": "idefics3",
        "scale_factor": 4,
        "image_token_id": image,
        "vision_config": dict(zip(_SIZES, vision, strict=False), image_size=image_size, patch_size=16),
        "text_config": dict(zip(_SIZES, text, strict=True), vocab_size=words, rope_theta=1e5, rms_norm_eps=1e-5),
    }


_PUBLISHED = {
    "HuggingFaceTB/SmolVLM-256M-Instruct": _config((768, 3072, 12, 12), (576, 1536, 30, 9, 3), 512, 49280, 49190)
}
_RANDOM_CONFIG = _config((16, 32, 1, 2), (32, 64, 2, 4, 2), 128, 256 + len(SPECIAL_TOKENS), 256)


def find_smolvlm(name: str) -> Path:
    """The folder of a hub name, a local folder, or `random`: a tiny untrained model that reads bytes."""
    if name != hub.RANDOM:
        return vocabulary.find_with_vocabulary(name)
    if not hub.has_model(folder := local_cache() / "random-smolvlm-v1"):
        vocabulary.write_byte_vocabulary(folder, SPECIAL_TOKENS)
        hub.write_random(folder, _RANDOM_CONFIG, functools.partial(_convert, _shape(_RANDOM_CONFIG)))
    return folder


def smolvlm_shape(name: str) -> VlmShape:
    """The presets' model is known without a download."""
    return _shape(_PUBLISHED[name]) if name in _PUBLISHED else read_shape(find_smolvlm(name))


def read_shape(folder: Path) -> VlmShape:
    return hub.read_shape(folder, "SmolVLM", ("idefics3", "smolvlm"), _shape)


def load_smolvlm(folder: Path) -> tuple[VlmShape, Params]:
    shape = read_shape(folder)
    with hub.open_tensors(folder) as tensors:
        return shape, _convert(shape, tensors.take)


def _shape(config: dict[str, Any]) -> VlmShape:
    vision, text = _VISION_DEFAULTS | config["vision_config"], _TEXT_DEFAULTS | config["text_config"]
    rotary = text.get("rope_parameters") or text.get("rope_scaling") or {}
    if (
        text.get("model_type", "llama") != "llama"
        or rotary.get("rope_type", rotary.get("type", "default")) != "default"
    ):
        raise KeyError("the text model must be a Llama with unscaled rotary positions")
    tower = TowerShape(
        vision["hidden_size"],
        vision["num_hidden_layers"],
        BlockShape(
            vision["num_attention_heads"],
            vision["intermediate_size"],
            _ACTIVATIONS[vision["hidden_act"]],
            epsilon=vision["layer_norm_eps"],
        ),
        patch=vision["patch_size"],
        positions=vision["image_size"] // vision["patch_size"],
        resampling="nearest",
        class_token=False,
        mean=(0.5,),
        std=(0.5,),
    )
    block = BlockShape(
        heads := text["num_attention_heads"],
        text["intermediate_size"],
        _ACTIVATIONS[text["hidden_act"]],
        gated=True,
        epsilon=text["rms_norm_eps"],
        rms_norm=True,
        head_dim=text.get("head_dim") or text["hidden_size"] // heads,
        key_heads=text.get("num_key_value_heads") or heads,
        rotary_base=float((text | rotary).get("rope_theta", 1e4)),
        qkv_bias=False,
        bias=False,
    )
    sizes = text["vocab_size"], text["hidden_size"], text["num_hidden_layers"]
    return VlmShape(tower, config.get("scale_factor", 2), config["image_token_id"], *sizes, block)


def _convert(shape: VlmShape, take: hub.Take) -> Params:
    merged, width = shape.merge**2 * shape.tower.width, shape.width
    return {
        "tower": _siglip(shape.tower, take, "model.vision_model"),
        "connector": hub.dense(take, "model.connector.modality_projection.proj", merged, width, bias=False),
        "words": take("model.text_model.embed_tokens.weight", shape.vocabulary, width),
        "decoder": _llama(shape, take, "model.text_model"),
        "unembed": hub.dense(take, "lm_head", width, shape.vocabulary, bias=False),
    }


def _siglip(shape: TowerShape, take: hub.Take, prefix: str) -> Params:
    width, hidden, side = shape.width, shape.block.mlp_width, shape.positions
    dense, norm = functools.partial(hub.dense, take), functools.partial(hub.norm, take, width=width)
    projections = {"query": "q", "key": "k", "value": "v", "out": "out"}

    def block(name: str) -> Params:
        return {
            "attention_norm": norm(f"{name}.layer_norm1"),
            **{ours: dense(f"{name}.self_attn.{theirs}_proj", width, width) for ours, theirs in projections.items()},
            "mlp_norm": norm(f"{name}.layer_norm2"),
            "up": dense(f"{name}.mlp.fc1", width, hidden),
            "down": dense(f"{name}.mlp.fc2", hidden, width),
        }

    return {
        "patches": hub.patches(take, f"{prefix}.embeddings.patch_embedding", width, shape.patch),
        "positions": take(f"{prefix}.embeddings.position_embedding.weight", side**2, width).reshape(side, side, width),
        "encoder": {f"block_{i}": block(f"{prefix}.encoder.layers.{i}") for i in range(shape.layers)}
        | {"norm": norm(f"{prefix}.post_layernorm")},
    }


def _llama(shape: VlmShape, take: hub.Take, prefix: str) -> Params:
    width, hidden = shape.width, shape.block.mlp_width
    inner, shared = (count * shape.block.head_dim for count in (shape.block.heads, shape.block.key_heads))
    dense = functools.partial(hub.dense, take, bias=False)
    norm = functools.partial(hub.norm, take, width=width, bias=False)

    def block(name: str) -> Params:
        return {
            "attention_norm": norm(f"{name}.input_layernorm"),
            "query": dense(f"{name}.self_attn.q_proj", width, inner),
            "key": dense(f"{name}.self_attn.k_proj", width, shared),
            "value": dense(f"{name}.self_attn.v_proj", width, shared),
            "out": dense(f"{name}.self_attn.o_proj", inner, width),
            "mlp_norm": norm(f"{name}.post_attention_layernorm"),
            **{part: dense(f"{name}.mlp.{part}_proj", width, hidden) for part in ("gate", "up")},
            "down": dense(f"{name}.mlp.down_proj", hidden, width),
        }

    return {f"block_{i}": block(f"{prefix}.layers.{i}") for i in range(shape.layers)} | {"norm": norm(f"{prefix}.norm")}
