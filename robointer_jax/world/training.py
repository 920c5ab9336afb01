"""From episodes, with or without annotations, to a trained and evaluated world model."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from flax.traverse_util import flatten_dict, unflatten_dict
from ml_collections import ConfigDict

from robointer_jax.sources import Data, open_data
from robointer_jax.world import stored
from robointer_jax.world.batches import Batches
from robointer_jax.world.config import CONDITIONS, WorldConfig
from robointer_jax.world.evaluation import evaluate_run
from robointer_jax.world.model import WorldModel
from robointer_jax.world.stored import TEXT, VAE
from visuomotor import cluster, hosts
from visuomotor.backbones import hub, t5_import, vae_import, wan_import
from visuomotor.backbones.codec import require_multiple
from visuomotor.backbones.vae import VaeShape
from visuomotor.backbones.vocabulary import VOCABULARY
from visuomotor.backbones.wan import PATCH
from visuomotor.data.sources import Paths
from visuomotor.data.splits import Split
from visuomotor.errors import UserError
from visuomotor.files import digest
from visuomotor.nn.trees import Params, replaced
from visuomotor.policy.chunks import action_width
from visuomotor.presets import read_settings
from visuomotor.settings import differences, validate
from visuomotor.storage import PathLike, any_path
from visuomotor.train.compilation import use_compilation_cache
from visuomotor.train.fit import require_fit
from visuomotor.train.mesh import make_mesh
from visuomotor.train.outline import Outline
from visuomotor.train.run_folder import Run, Span
from visuomotor.train.start import checked_run, parent_run, writable_run
from visuomotor.train.trainer import Stage, train_stages


def train(config: ConfigDict | PathLike, data: Paths, workdir: PathLike) -> dict[str, Any]:
    """Builds what is missing, trains, evaluates, and returns what eval.json holds. Called again, it resumes."""
    settings, path = settings_of(config), any_path(workdir)
    with cluster.together(path), trained(settings, data, path) as (run, opened):
        return evaluate_run(run, opened)


def settings_of(config: ConfigDict | PathLike) -> WorldConfig:
    return validate(WorldConfig, read_settings(config))


def outlines(config: WorldConfig) -> list[Outline]:
    """For `visuomotor plan`, which has no data: a 7-d arm."""
    return [_model(config, vae_import.known_shape(config.vae), t5_import.t5_width(config.text.model)).outline()]


def _model(config: WorldConfig, vae: VaeShape, text_width: int) -> WorldModel:
    side = PATCH * vae.side
    require_multiple("image_size", config.image_size, side, side, f"the VAE and the patches take multiples of {side}")
    return WorldModel(config, vae, text_width, 7)


@contextlib.contextmanager
def trained(config: WorldConfig, paths: Paths, path: Path) -> Iterator[tuple[Run, Data]]:
    """The finished run, still locked, and its data."""
    before = checked_run(path, config)
    mesh = make_mesh(config.mesh, config.batch_size, config.compute.microbatches)
    use_compilation_cache()
    parent, (vae, text, inputs) = parent_run(config, before), _frozen(config, before)
    model = _model(config, vae_import.read_shape(vae), t5_import.read_shape(text).width)
    start = _start(model, parent, inputs) if not (before and before.saved_steps()) else None
    data = open_data(paths, config, before.record["inputs"]["data"] if before else None, model.frames)
    model = dataclasses.replace(model, action_width=action_width(data.sources))

    def decide(splits: Sequence[Split]) -> dict[str, Any]:
        widths = {"text_width": model.text_width, "action_width": model.action_width}
        return {"widths": widths, "learned": _learned(config, data, parent)}

    spans, split = [Span("world", 0, config.steps)], functools.partial(data.splits, config)
    inputs |= {"plans": data.fingerprints(config)}
    with writable_run(path, config, data.sources, spans, inputs, parent, (), decide, split, data.paths) as run:
        hosts.first(functools.partial(stored.keep_frozen, vae, text, run.backbone))
        if run.saved_steps().get(spans[0]) != config.steps:
            train_stages(run, [_stage(run, model, data, start)], config, mesh)
        yield run, data


def _frozen(config: WorldConfig, before: Run | None) -> tuple[Path, Path, dict[str, Any]]:
    """The VAE's folder, the text encoder's, and their fingerprints. A run that resumes has its own copies."""
    if before and hub.has_model(before.backbone / TEXT):
        theirs, names = validate(WorldConfig, before.record["config"]), before.record["inputs"]
        if (theirs.vae, theirs.text.model) == (config.vae, config.text.model):
            return before.backbone / VAE, before.backbone / TEXT, {key: names[key] for key in ("vae", "text")}
    vae, text = vae_import.find_vae(config.vae), t5_import.find_t5(config.text.model)
    words = (t5_import.vocabulary_of(text) / VOCABULARY).read_bytes()
    return vae, text, {"vae": hub.fingerprint(vae), "text": digest(hub.fingerprint(t5_import.weights_of(text)), words)}


def _learned(config: WorldConfig, data: Data, parent: Run | None) -> list[str]:
    """The config's conditions that the data has, or that the parent learned. Any other would be ignored."""
    found = {"text", *(parent.record["learned"] if parent else ())}
    found |= {"actions" for source in data.sources if source.dataset.action_dim}
    for notes in filter(None, data.notes if config.reads_annotations else ()):
        found |= {name for name in ("trace", "points") if notes.marks.rows[name].to_numpy().any()}
    return [name for name in CONDITIONS if name in found and config.takes(name)]


def _start(model: WorldModel, parent: Run | None, inputs: dict[str, str]) -> Callable[[Params], Params] | None:
    """Checks now that the first weights will fit, and gives a function that puts them among fresh ones."""
    config = model.config
    if parent:
        world = stored.of_run(parent)
        there, here = (
            {"model": dataclasses.asdict(one.model), "vae": found["vae"], "text": found["text"]}
            for one, found in ((world.model.config, parent.record["inputs"]), (config, inputs))
        )
        if changes := differences(there, here, ["model.pretrained", "model.context"]):
            raise UserError(f"The weights of init_from, {parent.path}, do not fit this run. Match these:{changes}")
        return lambda fresh: replaced(fresh, _inherited(parent, world.weights(), fresh))
    if not config.model.pretrained:
        return None
    folder = wan_import.find_wan(config.model.pretrained)
    if changes := differences(dataclasses.asdict(wan_import.read_shape(folder)), dataclasses.asdict(model.shape)):
        raise UserError(f"{config.model.pretrained} has another shape. Match it in model, vae and text.model:{changes}")
    weights = {"wan": wan_import.open_wan(folder)}
    return lambda fresh: replaced(fresh, weights)


def _inherited(parent: Run, weights: Params, fresh: Params) -> Params:
    """The layers of another robot's actions, or of another encoder of controls, start anew."""
    theirs, ours = flatten_dict(weights), flatten_dict(fresh)
    unfit = [path for path, leaf in ours.items() if path not in theirs or theirs[path].shape != leaf.shape]
    anew = tuple(path[1].partition("_")[0] for path in unfit if path[0] == "conditions")
    kept = {path: leaf for path, leaf in ours.items() if not (path[0] == "conditions" and path[1].startswith(anew))}
    require_fit(parent, theirs, kept)
    return unflatten_dict({path: theirs[path] for path in kept})


def _stage(run: Run, model: WorldModel, data: Data, start: Callable[[Params], Params] | None) -> Stage:
    batches = Batches(run, model, data)

    def prepare(params: Params, state: Params) -> tuple[Params, Params]:
        if start:
            params, state = start(params), state | {"average": start(state["average"])}
        if model.encodes_controls:
            state = state | {"vae": vae_import.load_vae(hub.local_model(run.backbone / VAE), encoder=True)}
        return params, state

    return Stage(run.spans[0], model.outline(), batches, prepare, batches.is_remote)
