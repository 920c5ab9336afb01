"""DINOv2 weights from the layout that transformers publishes."""

import functools
import math
import re
from pathlib import Path
from typing import Any

import numpy as np

from visuomotor.backbones import hub
from visuomotor.backbones.hub import Params
from visuomotor.backbones.tower import TowerShape
from visuomotor.files import local_cache
from visuomotor.nn.transformer import BlockShape
from visuomotor.storage import PathLike

_WIDTHS = {"small": 384, "base": 768, "large": 1024, "giant": 1536}
_RANDOM_CONFIG = {
    "model_type": "dinov2",
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 56,
}
_TORCH_HUB_NAMES = {
    "embeddings.position_embeddings": "pos_embed",
    "embeddings.patch_embeddings.projection": "patch_embed.proj",
    "embeddings.": "",
    "encoder.layer": "blocks",
    "attention.output.dense": "attn.proj",
    "layer_scale": "ls",
    "lambda1": "gamma",
    "layernorm": "norm",
}


def find_dinov2(name: PathLike) -> Path:
    """The folder of a hub name, a local folder, or `random`: a tiny untrained model that needs no download."""
    if name != hub.RANDOM:
        return hub.local_model(hub.find_model(str(name)))
    folder = local_cache() / "random-dinov2-v1"
    if not (hub.has_model(folder) and (folder / "model.safetensors").exists()):
        write_random_dinov2(folder, _RANDOM_CONFIG)
    return folder


def dinov2_width(name: str) -> int:
    """A published model's is known without a download."""
    published = re.fullmatch(rf"facebook/dinov2-(with-registers-)?({'|'.join(_WIDTHS)})", name)
    return _WIDTHS[published[2]] if published else read_shape(find_dinov2(name)).width


def load_dinov2(name: PathLike) -> tuple[TowerShape, Params]:
    folder = find_dinov2(name)
    shape = read_shape(folder)
    with hub.open_tensors(folder) as tensors:
        tensors.unused.pop("embeddings.mask_token", None)  # Only pretraining uses it.
        return shape, _convert(shape, tensors.take)


def read_shape(folder: Path) -> TowerShape:
    return hub.read_shape(folder, "DINOv2", ("dinov2", "dinov2_with_registers"), _shape)


def _shape(config: dict[str, Any]) -> TowerShape:
    width, patch, gated = config["hidden_size"], config.get("patch_size", 14), config.get("use_swiglu_ffn", False)
    mlp_width = int(width * config.get("mlp_ratio", 4))
    if not gated and config.get("hidden_act", "gelu") != "gelu":
        raise KeyError(f"hidden_act is {config['hidden_act']}, and DINOv2's own is gelu")
    if gated:
        mlp_width = math.ceil(int(mlp_width * 2 / 3) / 8) * 8
    has_registers = config["model_type"] == "dinov2_with_registers"
    return TowerShape(
        width=width,
        layers=config["num_hidden_layers"],
        block=BlockShape(
            config["num_attention_heads"],
            mlp_width,
            "silu" if gated else "gelu",
            gated,
            layer_scale=True,
            epsilon=config.get("layer_norm_eps", 1e-6),
        ),
        registers=config.get("num_register_tokens", 4) if has_registers else 0,
        patch=patch,
        positions=config["image_size"] // patch,
        resampling="antialiased" if has_registers else "bicubic",
    )


def _convert(shape: TowerShape, take: hub.Take) -> Params:
    width, hidden = shape.width, shape.block.mlp_width
    dense, norm = functools.partial(hub.dense, take), functools.partial(hub.norm, take, width=width)

    def mlp(name: str) -> Params:
        if not shape.block.gated:
            return {"up": dense(f"{name}.fc1", width, hidden), "down": dense(f"{name}.fc2", hidden, width)}
        both = dense(f"{name}.weights_in", width, 2 * hidden)
        return {
            "gate": {part: array[..., :hidden] for part, array in both.items()},
            "up": {part: array[..., hidden:] for part, array in both.items()},
            "down": dense(f"{name}.weights_out", hidden, width),
        }

    def block(name: str) -> Params:
        return {
            "attention_norm": norm(f"{name}.norm1"),
            **{part: dense(f"{name}.attention.attention.{part}", width, width) for part in ("query", "key", "value")},
            "out": dense(f"{name}.attention.output.dense", width, width),
            "attention_scale": take(f"{name}.layer_scale1.lambda1", width),
            "mlp_norm": norm(f"{name}.norm2"),
            **mlp(f"{name}.mlp"),
            "mlp_scale": take(f"{name}.layer_scale2.lambda1", width),
        }

    positions = take("embeddings.position_embeddings", 1, 1 + shape.positions**2, width)[0]
    prefix = [take("embeddings.cls_token", 1, 1, width)[0] + positions[:1]]
    if shape.registers:
        prefix.append(take("embeddings.register_tokens", 1, shape.registers, width)[0])
    return {
        "prefix": np.concatenate(prefix),
        "positions": positions[1:].reshape(shape.positions, shape.positions, width),
        "patches": hub.patches(take, "embeddings.patch_embeddings.projection", width, shape.patch),
        "encoder": {f"block_{i}": block(f"encoder.layer.{i}") for i in range(shape.layers)}
        | {"norm": norm("layernorm")},
    }


def write_random_dinov2(folder: Path, config: dict[str, Any], seed: int = 0) -> None:
    """A model folder in the published layout, with random weights."""
    hub.write_random(folder, config, functools.partial(_convert, _shape(config)), seed)


def write_from_torch_hub(folder: Path, tensors: hub.Tensors, prefix: str) -> None:
    """A model folder in the published layout, from a model with registers under the names of DINOv2's own code."""
    _, positions, width = tensors.shape(f"{prefix}pos_embed", 3)
    patch = tensors.shape(f"{prefix}patch_embed.proj.weight", 4)[-1]
    config = {
        "model_type": "dinov2_with_registers",
        "hidden_size": width,
        "num_hidden_layers": tensors.count(f"{prefix}blocks."),
        "num_attention_heads": max(1, width // 64),
        "num_register_tokens": tensors.shape(f"{prefix}register_tokens", 3)[1],
        "patch_size": patch,
        "image_size": patch * math.isqrt(positions - 1),
    }
    tensors.unused.pop(f"{prefix}mask_token", None)
    renamed, take_whole = {}, functools.cache(tensors.take)

    def take(name: str, *shape: int) -> np.ndarray:
        theirs = prefix + functools.reduce(lambda text, pair: text.replace(*pair), _TORCH_HUB_NAMES.items(), name)
        if part := re.search(r"attention\.attention\.(\w+)", theirs):
            whole = take_whole(theirs.replace(part[0], "attn.qkv"), 3 * width, *shape[1:])
            renamed[name] = np.split(whole, 3)[("query", "key", "value").index(part[1])]
        else:
            renamed[name] = tensors.take(theirs, *shape)
        return renamed[name]

    _convert(_shape(config), take)
    hub.write_model(folder, config, renamed)
