"""A tokenizer as safetensors, in a folder that can be uploaded to the hub. docs/labels.md describes the format."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import traverse_util
from jaxtyping import UInt64

from terra_jax.interface import Params
from terra_jax.systems import AnyConfig, build_model, read_config
from terra_jax.weights import Weights
from visuomotor.backbones import hub
from visuomotor.backbones.dinov2_import import read_shape
from visuomotor.data import images
from visuomotor.errors import UserError
from visuomotor.files import read_json

FORMAT_VERSION = 1
_IDS = "trained_ids"
# These say where and how the run was made, and are no business of those who get the weights.
_PRIVATE = ("init_from", "wandb", "workers", "mesh", "compute", "profile", "distractor_video")


def write_tokenizer(
    folder: Path, config: AnyConfig, variables: Params, about: Mapping[str, Any], trained_ids: UInt64[np.ndarray, " n"]
) -> None:
    """Beside a `backbone` folder. `about` has the `step` and the `sources`."""
    settings = {key: value for key, value in dataclasses.asdict(config).items() if key not in _PRIVATE}
    for part in ("features", "text"):
        if part in settings and (not hub.is_hub_name(name := settings[part]["backbone"]) or Path(name).exists()):
            settings[part]["backbone"] = Path(name).name
    settings["steps"] = settings["steps"] or int(config.system == "univla")  # Which is valid without init_from.
    record = {"format_version": FORMAT_VERSION, "config": settings, "resize": images.RESIZE_METHOD}
    tensors = traverse_util.flatten_dict(jax.device_get(variables), sep="/") | {_IDS: trained_ids}
    hub.write_model(folder, record | {"step": 0, "sources": {}} | dict(about), tensors)


def read_tokenizer(folder: Path) -> tuple[AnyConfig, Weights, dict[str, Any], UInt64[np.ndarray, " n"]]:
    record = read_json(folder / "config.json")
    if not {"format_version", "config", "step", "sources"} <= set(record):
        raise UserError(f"{folder} is not a tokenizer. Give a run folder, or what `visuomotor export` made of one.")
    if record["format_version"] != FORMAT_VERSION:
        raise UserError(
            f"{folder} has tokenizer format {record['format_version']}, and this release reads {FORMAT_VERSION}. "
            "Upgrade visuomotor."
        )
    if record.get("resize") != images.RESIZE_METHOD:
        raise UserError(
            f"{folder} resizes frames by {record.get('resize')!r}, which is unknown here. Upgrade visuomotor."
        )
    config = read_config(record["config"])
    model = build_model(config, read_shape(folder / "backbone").width)
    shapes = traverse_util.flatten_dict(jax.eval_shape(model.untrained, jax.random.key(0)), sep="/")
    with hub.open_tensors(hub.local_model(folder)) as tensors:
        flat = {name: tensors.take(name, *leaf.shape) for name, leaf in shapes.items()}
        ids = tensors.unused.pop(_IDS, lambda: np.zeros(0, np.uint64))()
    variables = jax.device_put(traverse_util.unflatten_dict(flat, sep="/"), jax.local_devices()[0])
    return config, Weights(model, variables), record, ids
