"""A training run of Prismatic's own code, as VLA-Adapter's base is published, assembled into OpenVLA's layout.

Its checkpoint holds only what was trained. The frozen towers are timm's, and the tokenizer is the decoder's.
"""

import functools
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from visuomotor.backbones import hub, prismatic, stored
from visuomotor.backbones.torch_file import open_state_dict
from visuomotor.backbones.tower import bicubic_weights
from visuomotor.backbones.vlm_parts import Config
from visuomotor.backbones.vocabulary import VOCABULARY
from visuomotor.errors import UserError
from visuomotor.files import claimed, digest, local_cache, mirrored, read_json, staged, write_json
from visuomotor.storage import copy_file, list_folder

Readers = Mapping[str, Callable[[], np.ndarray]]

TIMM_MODELS = ("timm/vit_large_patch14_reg4_dinov2.lvd142m", "timm/vit_so400m_patch14_siglip_224.webli")
DECODER = "Qwen/Qwen2.5-0.5B"
_LAST_CHECKPOINTS = {prismatic.ADAPTER: "step-020792-*.pt"}  # So that the earlier ones are not downloaded.
_RENAMES = {
    "projector": {f"projector.{2 * n}.": f"projector.fc{n + 1}." for n in range(3)},
    "llm_backbone": {"llm.": "language_model."},
    "vision_backbone": {
        f"{name}_featurizer.": f"{tower}." for name, tower in zip(("dino", "siglip"), prismatic.TOWERS, strict=True)
    },
}


def is_run(folder: Path) -> bool:
    return hub.has_model(folder) and isinstance(read_json(folder / "config.json").get("model"), dict)


def assembled(name: str, folder: Path) -> Path:
    """A folder in the local cache, made once. `folder` has the run's config.json."""
    described = read_json(folder / "config.json")["model"]
    config = prismatic.FAMILY.published[prismatic.ADAPTER] | described | {"model_type": "prismatic"}
    if described.get("llm_backbone_id") != (wanted := "qwen25-0_5b-extra"):
        raise UserError(f"{folder} is no Prismatic run on {wanted}. Give the model in transformers' layout.")
    checkpoint = _last_checkpoint(name)
    with open_state_dict(checkpoint, "model", "vision_backbone") as trained:
        towers = [] if trained else [_part(folder, model, "model.safetensors") for model in TIMM_MODELS]
    vocabulary = mirrored(folder / VOCABULARY) if (folder / VOCABULARY).exists() else _part(folder, DECODER, VOCABULARY)
    stamps = [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in (checkpoint, vocabulary, *towers)]
    target = local_cache() / "prismatic-v1" / digest(config, stamps)
    with claimed(target):
        if not target.exists():
            with staged(target, exclusive=True) as draft:
                write_json(draft / "config.json", config)
                copy_file(vocabulary, draft / VOCABULARY)
                _write_weights(draft, checkpoint, towers)
                _check(draft, config, name)
    return target


def _last_checkpoint(name: str) -> Path:
    folder = hub.fetched(name, [f"checkpoints/{_LAST_CHECKPOINTS.get(name, '*.pt')}"]) / "checkpoints"
    files = list_folder(folder)[0]
    if not (names := [file for file in files if file.endswith(".pt")]):
        raise UserError(f"{folder} has no .pt file. Download the run's last checkpoint into it.")
    return mirrored(folder / max(names, key=lambda file: (file.startswith("latest"), file)), files)


def _part(folder: Path, model: str, file: str) -> Path:
    """From a subfolder that is named like the hub model, or else from the hub."""
    own = folder / model.partition("/")[2]
    if (own / file).exists():
        return mirrored(own / file, list_folder(own)[0])
    if not (path := hub.fetched(model, [file], remedy := f"Put its {file} in {own}.") / file).exists():
        raise UserError(f"The download of '{model}' is incomplete. {remedy}")
    return path


def _write_weights(folder: Path, checkpoint: Path, towers: list[Path]) -> None:
    def write(file: str, readers: Readers, renames: Mapping[str, str]) -> None:
        def renamed(name: str) -> str:
            return next((new + name.removeprefix(old) for old, new in renames.items() if name.startswith(old)), name)

        tensors = {renamed(name): np.ascontiguousarray(read()) for name, read in readers.items()}
        resampled = {name: _resampled(x) for name, x in tensors.items() if name.endswith(".pos_embed")}
        safetensors.numpy.save_file(tensors | resampled, folder / f"{file}.safetensors")

    for part, renames in _RENAMES.items():
        with open_state_dict(checkpoint, "model", part) as readers:
            write(part, readers, renames)
    for path, prefix in zip(towers, prismatic.TOWERS, strict=False):
        file = hub.tensor_file(path)
        write(
            prefix, {name: functools.partial(file.get_tensor, name) for name in file.offset_keys()}, {"": f"{prefix}."}
        )


def _resampled(positions: np.ndarray) -> np.ndarray:
    """As timm does when it loads a tower for another size of image. A misshapen tensor is refused later."""
    if positions.ndim != 3 or (side := math.isqrt(positions.shape[1])) ** 2 != positions.shape[1]:
        return positions
    weights = bicubic_weights(side, prismatic.SIDE // prismatic.PATCH, antialias=True)
    grid: Any = positions.astype(np.float64).reshape(len(positions), side, side, -1)
    # Without BLAS, whose rounding differs between machines, as would then the model's fingerprint.
    for _ in range(2):
        grid = sum(weight[:, None] * grid[:, n, :, None] for n, weight in enumerate(weights.T))
    return grid.reshape(len(grid), len(weights) ** 2, -1).astype(np.float32)


def _check(folder: Path, config: Config, origin: str) -> None:
    family = prismatic.FAMILY
    layout = family.layout(hub.shape_from(config, family.shape, f"The config.json of {origin}"))
    stored.opened(folder, layout, family.renames, ("language_model.lm_head.",), origin)
