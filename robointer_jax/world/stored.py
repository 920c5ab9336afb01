"""A trained world model: from its run folder, or from its export, which an executor's run also holds."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import UInt64

from robointer_jax.world.config import WorldConfig
from robointer_jax.world.model import WorldModel
from visuomotor.backbones import hub, t5_import, vae_import
from visuomotor.backbones.vocabulary import VOCABULARY
from visuomotor.data.normalization import ActionRange
from visuomotor.errors import UserError
from visuomotor.files import read_json, staged
from visuomotor.nn.trees import Params
from visuomotor.policy.config import without_recomputing
from visuomotor.settings import validate
from visuomotor.storage import PathLike, any_path, copy_files
from visuomotor.train.fit import as_described
from visuomotor.train.run_folder import Run, find_trained, open_run

FORMAT_VERSION = 1
VAE, TEXT = "vae", "text"  # Folders within a run's backbone, or an export.
_IDS, _SHARED = "trained_ids", ("config", "widths", "learned", "action_ranges")  # With a run.json.


class Source(NamedTuple):
    name: str
    content: str
    stride: int
    rate_hz: float
    scale: ActionRange


@dataclasses.dataclass(frozen=True, eq=False)
class StoredWorld:
    record: dict[str, Any]  # An export's config.json.
    folder: Path  # With VAE and TEXT.
    trained_ids: UInt64[np.ndarray, " episodes"]
    weights: Callable[[], Params]  # The average's.
    run: Run | None = None

    @property
    def fingerprint(self) -> str:
        return self.record["origin"]

    @functools.cached_property
    def model(self) -> WorldModel:
        """It takes only the conditions that it has learned."""
        settings = self.record["config"] | {"conditions": ",".join(self.record["learned"])}
        config = without_recomputing(validate(WorldConfig, settings))
        return WorldModel(config, vae_import.read_shape(self.folder / VAE), **self.record["widths"])

    @property
    def shapes(self) -> Params:
        return jax.eval_shape(self.model.init, jax.random.key(0))[0]

    @property
    def sources(self) -> list[Source]:
        pairs = zip(self.record["sources"], self.record["action_ranges"], strict=True)
        return [
            Source(one["name"], one["content"], one["stride"], one["record"].get("rate_hz", 0), ActionRange(**scale))
            for one, scale in pairs
        ]

    def write(self, folder: Path) -> None:
        keep_frozen(self.folder / VAE, self.folder / TEXT, folder)
        hub.write_model(folder, self.record, flatten_dict(self.weights(), sep="/") | {_IDS: self.trained_ids})


def keep_frozen(vae: Path, text: Path, folder: Path) -> None:
    if not hub.has_model(folder / VAE):
        hub.copy_model(vae, folder / VAE)
    if not hub.has_model(folder / TEXT):
        with staged(folder / TEXT, exclusive=True, last="config.json") as draft:
            weights = t5_import.weights_of(text)
            copy_files(weights, draft, [file.name for file in hub.model_files(weights)])
            copy_files(t5_import.vocabulary_of(text), draft, [VOCABULARY])


def open_world(name: PathLike) -> StoredWorld:
    folder = find_trained(name)
    return of_run(open_run(folder).pinned()) if (folder / "run.json").exists() else _of_export(folder)


def _require_world(record: dict[str, Any], path: Path) -> None:
    if not isinstance(config := record.get("config"), dict) or config.get("system") != WorldConfig.system:
        raise UserError(f"{path} is not a world model. Give the run or the export of one, such as world/small.")
    if missing := set(_SHARED) - set(record):
        raise UserError(f"The description of {path} lacks {', '.join(sorted(missing))}. Restore it.")


def of_run(run: Run) -> StoredWorld:
    _require_world(run.record, run.path)
    span, step = run.latest()
    pairs = zip(run.record["data"], run.record["inputs"]["data"].values(), strict=True)
    record = {key: run.record[key] for key in _SHARED} | {"sources": [own | {"name": x["name"]} for x, own in pairs]}
    record |= {"format_version": FORMAT_VERSION, "origin": f"{run.record['id']} at step {step}"}

    def weights() -> Params:
        return jax.device_get(as_described(run, run.model(span, "cpu")[1]["average"], world.shapes))

    world = StoredWorld(record, run.backbone, run.trained_ids(), weights, run)
    return world


def _of_export(folder: Path) -> StoredWorld:
    _require_world(record := read_json(folder / "config.json"), folder)
    if (version := record.get("format_version")) != FORMAT_VERSION:
        raise UserError(f"{folder} has format {version}, and this release reads {FORMAT_VERSION}. Upgrade visuomotor.")

    def weights() -> Params:
        wanted = flatten_dict(world.shapes, sep="/")
        with hub.open_tensors(local) as tensors:
            tensors.drop(_IDS)
            return unflatten_dict({name: tensors.take(name, *leaf.shape) for name, leaf in wanted.items()}, sep="/")

    if _IDS not in (files := hub.tensor_files(local := hub.local_model(folder))):
        raise UserError(f"{hub.MISMATCH.format(folder)}: {_IDS} is missing.")
    world = StoredWorld(record, folder, files[_IDS].get_tensor(_IDS), weights)
    return world


def export_weights(name: PathLike, folder: PathLike) -> Path:
    world = open_world(name)
    with hub.new_folder(target := any_path(folder)) as draft:
        world.write(draft)
    return target
