"""The weights of T5's encoder, from the layout that transformers publishes."""

import functools
import re
from pathlib import Path
from typing import Any

import numpy as np

from visuomotor.backbones import hub, vocabulary
from visuomotor.backbones.hub import Params
from visuomotor.backbones.t5 import T5Shape
from visuomotor.files import local_cache
from visuomotor.nn.transformer import BlockShape

_WIDTHS = {"google-t5/t5-small": 512, "google-t5/t5-base": 768}
_FEED_FORWARDS = {"relu": ("relu", False), "gated-gelu": ("gelu_tanh", True)}
_RANDOM_CONFIG = {
    "model_type": "t5",
    "vocab_size": 256,
    "d_model": 16,
    "d_kv": 8,
    "d_ff": 32,
    "num_layers": 1,
    "num_heads": 2,
}


def find_t5(name: str) -> Path:
    """A T5 or a diffusers pipeline with one, by folder or hub name; or `random`, which is tiny and reads bytes."""
    if name != hub.RANDOM:
        return hub.find_pipeline(name, "text_encoder", "tokenizer") or vocabulary.find_with_vocabulary(name)
    if not hub.has_model(folder := local_cache() / "random-t5-v1"):
        vocabulary.write_byte_vocabulary(folder)
        hub.write_random(folder, _RANDOM_CONFIG, functools.partial(_convert, _shape(_RANDOM_CONFIG)))
    return folder


def t5_width(name: str) -> int:
    """The presets' models are known without a download."""
    return 4096 if re.fullmatch(hub.WAN_MODELS, name) else _WIDTHS.get(name) or read_shape(find_t5(name)).width


def weights_of(folder: Path) -> Path:
    return hub.part_of(folder, "text_encoder")


def vocabulary_of(folder: Path) -> Path:
    return hub.part_of(folder, "tokenizer")


def load_t5(folder: Path) -> tuple[T5Shape, Params]:
    shape = read_shape(folder)
    with hub.open_tensors(hub.local_model(weights_of(folder))) as tensors:
        tensors.drop("decoder.", "lm_head.", "encoder.embed_tokens.")  # The last is a copy of `shared`.
        return shape, _convert(shape, tensors.take)


def read_shape(folder: Path) -> T5Shape:
    return hub.read_shape(weights_of(folder), "T5", ("t5", "umt5"), _shape)


def _shape(config: dict[str, Any]) -> T5Shape:
    block = BlockShape(
        config["num_heads"],
        config["d_ff"],
        *_FEED_FORWARDS[config.get("feed_forward_proj", "relu")],
        epsilon=config.get("layer_norm_epsilon", 1e-6),
        rms_norm=True,
        head_dim=config["d_kv"],
        qkv_bias=False,
        bias=False,
    )
    offsets = config.get("relative_attention_num_buckets", 32), config.get("relative_attention_max_distance", 128)
    sizes = config["vocab_size"], config["d_model"], config["num_layers"]
    return T5Shape(*sizes, block, *offsets, shares_offsets=config["model_type"] == "t5")


def _convert(shape: T5Shape, take: hub.Take) -> Params:
    width, hidden, inner = shape.width, shape.block.mlp_width, shape.block.heads * shape.block.head_dim
    dense = functools.partial(hub.dense, take, bias=False)
    norm = functools.partial(hub.norm, take, width=width, bias=False)

    gain = shape.block.head_dim**0.5  # T5 does not scale its logits.

    def block(name: str) -> Params:
        attention, mlp = f"{name}.0.SelfAttention", f"{name}.1.DenseReluDense"
        rising = {"gate": "wi_0", "up": "wi_1"} if shape.block.gated else {"up": "wi"}
        return {
            "attention_norm": norm(f"{name}.0.layer_norm"),
            "query": {"kernel": gain * dense(f"{attention}.q", width, inner)["kernel"]},
            "key": dense(f"{attention}.k", width, inner),
            "value": dense(f"{attention}.v", width, inner),
            "out": dense(f"{attention}.o", inner, width),
            "mlp_norm": norm(f"{name}.1.layer_norm"),
            **{ours: dense(f"{mlp}.{theirs}", width, hidden) for ours, theirs in rising.items()},
            "down": dense(f"{mlp}.wo", hidden, width),
        }

    offsets = "encoder.block.{}.layer.0.SelfAttention.relative_attention_bias.weight"
    layers = range(1 if shape.shares_offsets else shape.layers)
    return {
        "words": take("shared.weight", shape.vocabulary, width),
        "offsets": np.stack([take(offsets.format(i), shape.buckets, shape.block.heads) for i in layers]),
        **{f"block_{i}": block(f"encoder.block.{i}.layer") for i in range(shape.layers)},
        "norm": norm("encoder.final_layer_norm"),
    }
