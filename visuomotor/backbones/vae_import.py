"""A VAE's weights, from the layout that diffusers publishes."""

import re
from pathlib import Path
from typing import Any

from visuomotor.backbones import hub
from visuomotor.backbones.hub import Params
from visuomotor.backbones.vae import VaeShape
from visuomotor.backbones.vae_weights import is_encoders, prepared, tensor_shapes
from visuomotor.files import local_cache

SD, WAN = "AutoencoderKL", "AutoencoderKLWan"
_EARLIER_NAMES = {"query": "to_q", "key": "to_k", "value": "to_v", "proj_attn": "to_out.0"}
_RANDOM: dict[str, dict[str, Any]] = {
    hub.RANDOM: {"_class_name": SD, "block_out_channels": [8, 8], "layers_per_block": 1, "norm_num_groups": 2},
    f"{hub.RANDOM}-wan": {
        "_class_name": WAN,
        "base_dim": 8,
        "dim_mult": [1, 1],
        "num_res_blocks": 1,
        "temperal_downsample": [True],
        "latents_mean": [0.0] * 4,
        "latents_std": [1.0] * 4,
    },
}
# Enough for `visuomotor plan`, which downloads nothing.
_KNOWN = {
    r"stabilityai/sd-vae-ft-(mse|ema)": VaeShape((128, 256, 512, 512), 2, (0.0,) * 4, (1.0,) * 4, groups=32),
    hub.WAN_MODELS: VaeShape((96, 192, 384, 384), 2, (0.0,) * 16, (1.0,) * 16, halves_time=(False, True, True)),
}


def find_vae(name: str) -> Path:
    """A VAE or a pipeline with one, by folder or hub name; or `random` or `random-wan`, which are tiny."""
    if name not in _RANDOM:
        return hub.find_part(name, "vae")
    if not hub.has_model(folder := local_cache() / f"{name}-vae-v1"):
        shapes = tensor_shapes(_shape(_RANDOM[name]))
        hub.write_random(folder, _RANDOM[name], lambda take: [take(key, *shape) for key, shape in shapes.items()])
    return folder


def known_shape(name: str) -> VaeShape:
    known = [shape for pattern, shape in _KNOWN.items() if re.fullmatch(pattern, name)]
    return known[0] if known else read_shape(find_vae(name))


def read_shape(folder: Path) -> VaeShape:
    return hub.read_shape(folder, "Stable Diffusion or Wan 2.1 VAE", (SD, WAN), _shape)


def _shape(config: dict[str, Any]) -> VaeShape:
    if config["_class_name"] == WAN:
        widths = tuple(config["base_dim"] * factor for factor in config["dim_mult"])
        mean, spread, halves = (tuple(config[key]) for key in ("latents_mean", "latents_std", "temperal_downsample"))
        return VaeShape(widths, config["num_res_blocks"], mean, spread, halves_time=halves)
    scale, shift = config.get("scaling_factor", 0.18215), config.get("shift_factor") or 0.0
    mean, spread = ((value,) * config.get("latent_channels", 4) for value in (shift, 1 / scale))
    widths, groups = tuple(config["block_out_channels"]), config.get("norm_num_groups", 32)
    return VaeShape(widths, config["layers_per_block"], mean, spread, groups)


def load_vae(folder: Path, encoder: bool, fast: bool = False) -> Params:
    """The weights of one half, by their names. All are checked."""
    with hub.open_tensors(folder) as tensors:
        for name in list(tensors.unused):
            *place, layer, part = name.split(".")
            tensors.unused[".".join([*place, _EARLIER_NAMES.get(layer, layer), part])] = tensors.unused.pop(name)
        weights = {name: tensors.take(name, *sizes) for name, sizes in tensor_shapes(read_shape(folder)).items()}
    return {name: prepared(name, x, fast) for name, x in weights.items() if is_encoders(name) == encoder}
