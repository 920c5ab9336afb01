"""From VQA folders and annotations to a trained and evaluated planner."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from robointer_jax.planner.batches import Batches
from robointer_jax.planner.config import PlannerConfig
from robointer_jax.planner.evaluation import evaluate_run
from robointer_jax.planner.examples import Examples, open_examples
from robointer_jax.planner.model import open_model, seen_by, usual_form
from robointer_jax.planner.task import Tuning, prompt_shapes
from visuomotor import cluster, hosts
from visuomotor.backbones import hub
from visuomotor.backbones.chat import Chat
from visuomotor.backbones.pretrained import in_folder, known_vlm
from visuomotor.backbones.vlm import Vlm, VlmShape
from visuomotor.backbones.vlm_parts import Family
from visuomotor.data.sources import Paths
from visuomotor.files import staged
from visuomotor.nn.precision import resolve_dtype
from visuomotor.nn.trees import Params, replaced
from visuomotor.presets import read_settings
from visuomotor.report.table import Table
from visuomotor.settings import validate
from visuomotor.storage import PathLike, any_path
from visuomotor.train.compilation import use_compilation_cache
from visuomotor.train.mesh import make_mesh
from visuomotor.train.outline import Outline
from visuomotor.train.run_folder import Run, Span
from visuomotor.train.start import Beginning, checked_run, held_run, require_outside
from visuomotor.train.trainer import Stage, train_stages

log = logging.getLogger(__name__)

_USUAL_FRAME, _USUAL_PICTURES, _USUAL_TEXT = (180, 320), 8, 256


def train(config: ConfigDict | PathLike, data: Paths, workdir: PathLike) -> dict[str, Any]:
    """Trains, evaluates, and returns what eval.json holds. Called again, it resumes."""
    settings, path = settings_of(config), any_path(workdir)
    with cluster.together(path), trained(settings, data, path) as (run, sets):
        return evaluate_run(run, sets)


def settings_of(config: ConfigDict | PathLike) -> PlannerConfig:
    return validate(PlannerConfig, read_settings(config))


def outlines(config: PlannerConfig) -> list[Outline]:
    """For `visuomotor plan`, which has no data: the release's largest usual batch, of eight DROID frames a row."""
    family, shape = known_vlm(config.vlm.model)
    view = family.view(shape, _USUAL_FRAME, config.vlm.image_size, False)
    sizes = _USUAL_PICTURES * len(view.cells) + _USUAL_TEXT, _USUAL_PICTURES * view.tiles, view.size
    prompt = prompt_shapes(config.batch_size, *sizes, len(shape.block.rotary_sections) or 1)
    targets = jax.ShapeDtypeStruct((config.batch_size, _USUAL_TEXT // 2), np.int32)
    return [_outline(config, family, shape, {"prompt": prompt, "targets": targets})]


def _outline(config: PlannerConfig, family: Family, shape: VlmShape, batch: Any) -> Outline:
    task = Tuning(Vlm(shape, resolve_dtype(config.dtype), config.compute), family.layout(shape), config.vlm)
    return Outline("planner", config.steps, task, config.optimizer, config.compute.microbatches, batch)


@contextlib.contextmanager
def trained(config: PlannerConfig, data: Paths, path: Path) -> Iterator[tuple[Run, Sequence[Examples]]]:
    """The finished run, still locked, and its data."""
    before = checked_run(path, config)
    mesh = make_mesh(config.mesh, config.batch_size, config.compute.microbatches)
    use_compilation_cache()
    if before and before.saved_steps() and _origin(validate(PlannerConfig, before.record["config"])) == _origin(config):
        vlm, origin, seen = in_folder(before.backbone), before.record["inputs"]["backbone"], seen_by(before)
    else:  # A run that resumes needs neither the model that it began with nor a network.
        start = open_model(_origin(config))
        vlm, origin, seen = start.vlm, start.fingerprint, start.seen
    form = usual_form(vlm.family) if config.form == "auto" else config.form
    sets = open_examples(data, config, form, seen)
    for one in sets:
        require_outside(path, one.path)
    batches = Batches(sets, Chat(vlm, config.vlm.image_size), config.batch_size, config.seed, config.vlm.max_tokens)
    batches.require_fit(config.vlm.answer_tokens)

    def begin() -> Beginning:
        ids = [one.table.rows["id"].to_numpy()[one.train] for one in sets if one.source]
        asked_from = min([seen.asked_from, *(one.val_fraction for one in sets if one.val_fraction is not None)])
        return (
            {"form": form, "plans": bool(ids), "asked_from": asked_from},
            [],
            np.unique(np.concatenate([seen.ids, *ids])),
        )

    def prepare(params: Params, state: Params) -> tuple[Params, Params]:
        weights = vlm.weights()
        return replaced(params, weights), replaced(state, weights)

    inputs = {"backbone": origin, "data": {f"source_{n}": one.table.fingerprint for n, one in enumerate(sets)}}
    places, span = [(one.name, one.path) for one in sets], Span("planner", 0, config.steps)
    with held_run(path, config, places, [span], inputs, begin) as run:
        if hosts.is_first() and not hub.has_model(run.backbone):
            with staged(run.backbone, exclusive=True, last="config.json") as draft:
                vlm.describe_in(draft, config.vlm.image_size)
        counts = {f"{n}: {one.name}": {"examples": len(one.train)} for n, one in enumerate(sets)}
        log.info(Table.from_rows(counts, ["examples"]).as_text())
        log.info(f"The run makes {config.steps * config.batch_size / len(batches):.2f} passes over them.")
        first = batches(0, np.arange(1))
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct((config.batch_size, *x.shape[1:]), x.dtype), first)
        outline = _outline(config, vlm.family, vlm.shape, shapes)
        train_stages(run, [Stage(span, outline, batches, prepare, batches.is_remote)], config, mesh)
        yield run, sets


def _origin(config: PlannerConfig) -> str:
    return config.init_from or config.vlm.model
