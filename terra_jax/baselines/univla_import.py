"""UniVLA's released `lam-stage-2.ckpt`, as an exported tokenizer."""

import dataclasses
import math
from pathlib import Path

import numpy as np

from terra_jax.baselines.config import CODES, CodebookConfig, UnivlaConfig, UnivlaNetworkConfig
from terra_jax.export import write_tokenizer
from terra_jax.interface import Params
from visuomotor.backbones import hub
from visuomotor.backbones.dinov2_import import read_shape, write_from_torch_hub
from visuomotor.backbones.torch_file import open_state_dict
from visuomotor.config import FeatureConfig
from visuomotor.errors import UserError
from visuomotor.storage import PathLike, any_path, on_disk

_IMAGE_SIZE = 224
_HEAD_WIDTH = 64


def import_univla(checkpoint: PathLike, folder: PathLike) -> Path:
    """Converts a checkpoint of UniVLA's stage 2, with its DINOv2, into a new folder that `terra_jax.load` opens."""
    path, target = any_path(checkpoint), any_path(folder)
    with hub.new_folder(target) as draft, on_disk(path) as file, open_state_dict(file) as readers:
        named = {name.removeprefix("lam."): read for name, read in readers.items()}
        if "lang_proj.weight" in named:
            raise UserError(f"{path} is UniVLA's stage 1, which has no task-centric codes. Give lam-stage-2.ckpt.")
        tensors = hub.Tensors(named, f"{path} does not have the layout of UniVLA's lam-stage-2.ckpt")
        entries, dim = tensors.shape("vq_action.codebook.weight", 2)
        width, channels = tensors.shape("patch_up.weight", 2)
        encoder, decoder = (tensors.count(f"{tower}.transformer_blocks.") for tower in ("encoder", "decoder"))
        model = UnivlaNetworkConfig(width, math.gcd(width, max(1, width // _HEAD_WIDTH)), encoder, decoder)
        config = UnivlaConfig(model=model, codebook=CodebookConfig("vq", entries, dim))
        variables = _convert(config, channels, tensors.take)
        write_from_torch_hub(draft / "backbone", tensors, "dino_encoder.")
        tensors.require_exact()
        features = FeatureConfig(path.name, _IMAGE_SIZE, _IMAGE_SIZE // read_shape(draft / "backbone").patch, False)
        write_tokenizer(draft, dataclasses.replace(config, features=features), variables, {}, np.zeros(0, np.uint64))
    return target


def _convert(config: UnivlaConfig, channels: int, take: hub.Take) -> Params:
    width, entries, dim = config.model.width, config.codebook.entries, config.codebook.dim

    def dense(name: str, inputs: int, features: int, bias: bool = True) -> Params:
        kernel = {"kernel": take(f"{name}.weight", features, inputs).T}
        return kernel | {"bias": take(f"{name}.bias", features)} if bias else kernel

    def norm(name: str, size: int = width) -> Params:
        return {"scale": take(f"{name}.weight", size), "bias": take(f"{name}.bias", size)}

    def attention(name: str, prefix: str = "") -> Params:
        parts = {part: dense(f"{name}.to_{part[0]}", width, width, bias=False) for part in ("query", "key", "value")}
        return {prefix + part: one for part, one in (parts | {"out": dense(f"{name}.to_out.0", width, width)}).items()}

    def block(name: str, in_time: bool) -> Params:
        time = {"time_norm": norm(f"{name}.norm2"), **attention(f"{name}.temporal_attn", "time_")} if in_time else {}
        return time | {
            "attention_norm": norm(f"{name}.norm1"),
            **attention(f"{name}.spatial_attn"),
            "mlp_norm": norm(f"{name}.norm{2 + in_time}"),
            "up": dense(f"{name}.ffn.0", width, 4 * width),
            "down": dense(f"{name}.ffn.3", 4 * width, width),
        }

    def tower(name: str, inputs: int, layers: int) -> Params:
        blocks = {f"block_{i}": block(f"{name}.transformer_blocks.{i}", name == "encoder") for i in range(layers)}
        return {
            "input_norm": norm(f"{name}.ffn.0", inputs),
            "embed": dense(f"{name}.ffn.1", inputs, width),
            "embed_norm": norm(f"{name}.ffn.2"),
            "transformer": blocks,
        }

    network = {
        "queries_task": take("action_latent_controllable", 1, 1, CODES, channels)[0, 0],
        "queries_irrelevant": take("action_latent", 1, 1, CODES, channels)[0, 0],
        "encoder": tower("encoder", channels, config.model.tokenizer_layers),
        "to_code_task": dense("to_codebook", width, dim),
        "to_code_irrelevant": dense("to_codebook_uncontrol", width, dim),
        "from_code_task": dense("action_up", dim, width),
        "from_code_irrelevant": dense("action_up_uncontrol", dim, width),
        "from_patch": dense("patch_up", channels, width),
        "decoder": tower("decoder", width, config.model.decoder_layers),
        "head": dense("decoder.out", width, channels),
    }
    books = {"codebook": "vq_action", "irrelevant": "vq"}
    return {"network": network} | {ours: take(f"{name}.codebook.weight", entries, dim) for ours, name in books.items()}
