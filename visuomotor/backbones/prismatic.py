"""Prismatic, in the layout in which OpenVLA and VLA-Adapter are published: DINOv2 beside SigLIP, under timm's names."""

import dataclasses
import re

import numpy as np

from visuomotor.backbones import hub
from visuomotor.backbones import vlm_parts as parts
from visuomotor.backbones import vlm_views as views
from visuomotor.backbones.hub import Params
from visuomotor.backbones.stored import UNUSED, Stored, derived
from visuomotor.backbones.tower import TowerShape
from visuomotor.backbones.vlm import CONNECTORS, UNNAMED_IMAGE, VlmShape
from visuomotor.backbones.vlm_parts import Config, dense, norm
from visuomotor.backbones.vlm_views import Prompting
from visuomotor.nn.transformer import BlockShape

OPENVLA, ADAPTER = "openvla/openvla-7b", "Stanford-ILIAD/prism-qwen25-extra-dinosiglip-224px-0_5b"
TOWERS = ("vision_backbone.featurizer", "vision_backbone.fused_featurizer")
SPECIAL_TOKENS = BEGIN, START, END = "<s>", "<|im_start|>", "<|im_end|>"
SIDE, PATCH = 224, 14
_ONLY = {"vision_backbone_id": "dinosiglip-vit-so-224px", "image_resize_strategy": "resize-naive"}
# A config.json only names its towers. Smaller ones are described under `timm_model_args`, a key of our own.
_TIMM_ARGUMENTS = (
    {"embed_dim": 1024, "depth": 24, "num_heads": 16, "mlp_ratio": 4},
    {"embed_dim": 1152, "depth": 27, "num_heads": 16, "mlp_ratio": 3.7362},
)
_LLAMA_DEFAULTS = {"hidden_size": 4096, "intermediate_size": 11008, "vocab_size": 32000}
# The published processor has ImageNet's values rounded to bfloat16.
_DINO: Config = {"mean": (0.484375, 0.455078125, 0.40625), "std": (0.228515625, 0.2236328125, 0.224609375)}
_SIGLIP: Config = {"mean": (0.5,) * 3, "std": (0.5,) * 3, "class_token": False}
_RENAMES = {r"\.gamma$": ".scale_factor"}
_SYSTEM = "You are Qwen, created by Alibaba Cloud. You are a helpful assistant."


def _tower(sizes: Config, layer_scale: bool, **own: object) -> TowerShape:
    """The decoder reads the last layer but one, so the last is left out."""
    block = BlockShape(sizes["num_heads"], int(sizes["embed_dim"] * sizes["mlp_ratio"]), layer_scale=layer_scale)
    shape = TowerShape(sizes["embed_dim"], sizes["depth"] - 1, block, 0, PATCH, SIDE, SIDE // PATCH, "antialiased")
    return dataclasses.replace(shape, final_norm=False, **own)  # type: ignore[arg-type]


def _shape(config: Config) -> VlmShape:
    parts.require_settings(dict.fromkeys(_ONLY) | config, _ONLY)  # Prismatic's own defaults are other values.
    if not re.fullmatch(r"llama2-\d+b-pure|qwen25-.*", config["llm_backbone_id"]):
        raise KeyError("llm_backbone_id must be that of a plain Llama 2 or of a Qwen2.5")
    text, (dino, siglip) = _LLAMA_DEFAULTS | config["text_config"], config.get("timm_model_args", _TIMM_ARGUMENTS)
    return VlmShape(
        _tower(dino, True, registers=4, **_DINO),
        1,
        UNNAMED_IMAGE,
        **parts.decoder_shape(text, "qwen2" if text.get("model_type") == "qwen2" else "llama"),
        connector_widths=(4 * (dino["embed_dim"] + siglip["embed_dim"]), text["hidden_size"]),
        second_tower=_tower(siglip, False, **_SIGLIP),
        tied=bool(text.get("tie_word_embeddings")),
    )


def _mlp_layout(name: str, shape: TowerShape) -> Params:
    width, hidden = shape.width, shape.block.mlp_width
    return {"up": dense(f"{name}.mlp.fc1", width, hidden), "down": dense(f"{name}.mlp.fc2", hidden, width)}


def _block_layout(name: str, shape: TowerShape) -> Params:
    scales = {"attention_scale": "ls1", "mlp_scale": "ls2"} if shape.block.layer_scale else {}
    return {
        "attention_norm": norm(f"{name}.norm1", shape.width),
        **parts.fused_attention_layout(f"{name}.attn", shape.width),
        "mlp_norm": norm(f"{name}.norm2", shape.width),
        **_mlp_layout(name, shape),
    } | {ours: Stored.take(f"{name}.{theirs}.scale_factor", shape.width) for ours, theirs in scales.items()}


def _tower_layout(prefix: str, shape: TowerShape) -> Params:
    width, side = shape.width, shape.positions
    blocks = {f"block_{i}": _block_layout(f"{prefix}.blocks.{i}", shape) for i in range(shape.layers)}
    layout = {
        "patches": hub.patches(Stored.take, f"{prefix}.patch_embed.proj", width, shape.patch),
        "positions": Stored.take(f"{prefix}.pos_embed", 1, side**2, width).reshape(side, side, width),
        "encoder": blocks | {"norm": norm(f"{prefix}.norm", width)},
    }
    if shape.prefix:
        counts = {"cls_token": 1, "reg_token": shape.registers}
        tokens = (Stored.take(f"{prefix}.{name}", 1, count, width) for name, count in counts.items())
        layout["prefix"] = derived(lambda *tokens: np.hstack(tokens)[0], *tokens)
    return layout


def _pooling_layout(name: str, shape: TowerShape) -> list[object]:
    width = shape.width
    layers = [dense(f"{name}.{part}", width, times * width) for part, times in {"q": 1, "kv": 2, "proj": 1}.items()]
    return [*layers, Stored.take(f"{name}.latent", 1, 1, width), norm(f"{name}.norm", width), _mlp_layout(name, shape)]


def _layout(shape: VlmShape) -> Params:
    assert shape.second_tower
    towers = dict(zip(TOWERS, (shape.tower, shape.second_tower), strict=True))
    widths = (shape.tower.width + shape.second_tower.width, *shape.connector_widths, shape.width)
    connectors = *CONNECTORS, "connector"
    last = [_block_layout(f"{prefix}.blocks.{tower.layers}", tower) for prefix, tower in towers.items()]
    return {
        **dict(zip(("tower", "second_tower"), map(_tower_layout, towers, towers.values()), strict=True)),
        **{name: dense(f"projector.fc{n + 1}", widths[n], widths[n + 1]) for n, name in enumerate(connectors)},
        **parts.decoder_layout(shape, "language_model.model", "language_model.lm_head"),
        UNUSED: [last, _pooling_layout(f"{TOWERS[1]}.attn_pool", shape.second_tower)],
    }


def _prompting(shape: VlmShape) -> Prompting:
    """The frames follow the prompt's first token. Lanczos is the filter of the pipeline that these were trained on."""
    common = views.lanczos, "lanczos", True
    if not shape.block.qkv_bias:  # Llama, whose last token here is a lone space.
        return Prompting(BEGIN, None, "", views.asking("In: {}\nOut: "), "", *common)
    lead = f"system\n{_SYSTEM}{END}\n{START}user\n"
    return Prompting(START, None, lead, views.asking(), f"{END}\n{START}assistant\n", *common)


def describe(decoder: str, text: Config, **more: object) -> Config:
    """A config.json."""
    return {"model_type": "openvla", **_ONLY, "llm_backbone_id": decoder, "text_config": text, **more}


_QWEN = {"model_type": "qwen2", "rope_theta": 1e6, "tie_word_embeddings": True}
_PUBLISHED = {
    OPENVLA: describe("llama2-7b-pure", {"model_type": "llama", "vocab_size": 32064}),
    ADAPTER: describe(
        "qwen25-0_5b-extra", _QWEN | dict(zip(parts.SIZES, (896, 4864, 24, 14, 2), strict=True), vocab_size=151_936)
    ),
}
_TINY_TOWERS = [{"embed_dim": width, "depth": 3, "num_heads": 2, "mlp_ratio": 2} for width in (16, 12)]
_TINY_TEXT = dict(zip(parts.SIZES, (32, 48, 2, 4, 2), strict=True), vocab_size=256 + len(SPECIAL_TOKENS))
RANDOM = {
    "openvla": describe("llama2-7b-pure", {"model_type": "llama"} | _TINY_TEXT, timm_model_args=_TINY_TOWERS),
    "adapter": describe("qwen25-0_5b-extra", _QWEN | _TINY_TEXT, timm_model_args=_TINY_TOWERS),
}
FAMILY = parts.Family(
    "Prismatic",
    ("openvla", "prismatic"),
    _PUBLISHED,
    _shape,
    _layout,
    _RENAMES,
    prompting=_prompting,
    spare=("action_queries.weight",),  # They belong to the head that a released VLA-Adapter was trained with.
)
