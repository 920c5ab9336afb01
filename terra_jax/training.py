"""The main job: from data paths to a trained and evaluated tokenizer."""

import dataclasses
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from terra_jax.config import FRAMES, TerraConfig
from terra_jax.evaluation import evaluate_run
from terra_jax.inference import build_model
from terra_jax.stages import Stages, plan
from visuomotor.backbones import hub
from visuomotor.backbones.dinov2_import import find_dinov2
from visuomotor.backbones.features import ClipFeatures, LiveFeatures, build_features, load_extractor
from visuomotor.data import images
from visuomotor.data.sampling import clip_pools
from visuomotor.data.sources import Paths, open_sources
from visuomotor.errors import UserError
from visuomotor.presets import load_config
from visuomotor.settings import differences, validate
from visuomotor.storage import PathLike, any_path
from visuomotor.train.compilation import use_compilation_cache
from visuomotor.train.mesh import make_mesh
from visuomotor.train.run_folder import Run
from visuomotor.train.start import parent_run, resumable_run, writable_run
from visuomotor.train.trainer import train_stages


def train(config: ConfigDict | PathLike, data: Paths, workdir: PathLike) -> dict[str, Any]:
    """Builds what is missing, trains, evaluates, and returns what eval.json holds. Called again, it resumes."""
    values = config if isinstance(config, ConfigDict) else load_config(config)
    settings, path = validate(TerraConfig, values.to_dict()), any_path(workdir)
    before = resumable_run(path, settings)
    recorded = before.record["inputs"]["data"] if before else None
    sources = open_sources(data, settings.data, FRAMES, settings.workers, recorded)
    use_compilation_cache()
    mesh = make_mesh(settings.mesh, settings.batch_size)

    backbone = _find_backbone(settings, before)
    extractor = load_extractor(backbone, settings.features, settings.dtype)
    inputs = {"backbone": hub.fingerprint(backbone), "resize": images.RESIZE_METHOD}
    if parent := parent_run(settings, before):
        _require_compatible(parent, settings, inputs)

    with writable_run(path, settings, sources, plan(settings), inputs, parent) as run:
        if not hub.has_model(run.backbone):
            hub.copy_model(backbone, run.backbone)
        views = settings.features.augmented_views if settings.needs_augmented_views else 0
        splits = run.splits()
        features: ClipFeatures = LiveFeatures(sources, extractor)
        if settings.features.cached:
            features = build_features(sources, splits, extractor, inputs["backbone"], views, settings.workers)
        pools = clip_pools(sources, [split.train for split in splits])
        stages = Stages(settings, build_model(settings, extractor), pools, run.block(sources), features)
        first, *later = run.spans
        train_stages(
            run, [stages.pretrain(first, parent), *(stages.refine(span, run) for span in later)], settings, mesh
        )
        return evaluate_run(run, stages.model, sources, features)


def _find_backbone(config: TerraConfig, before: Run | None) -> Path:
    """A run resumes with its own copy, so it needs no network."""
    if (
        before
        and before.record["config"]["features"]["backbone"] == config.features.backbone
        and hub.has_model(before.backbone)
    ):
        return hub.local_model(before.backbone)
    return find_dinov2(config.features.backbone)


def _require_compatible(parent: Run, config: TerraConfig, inputs: dict[str, str]) -> None:
    def fixed(config: TerraConfig, inputs: dict[str, str]) -> dict[str, Any]:
        features = {
            "backbone": inputs["backbone"],
            "image_size": config.features.image_size,
            "grid": config.features.grid,
        }
        return {"model": dataclasses.asdict(config.model), "features": features}

    theirs = fixed(validate(TerraConfig, parent.record["config"]), parent.record["inputs"])
    if changes := differences(theirs, fixed(config, inputs)):
        raise UserError(f"The weights of init_from, {parent.path}, do not fit this run. Match its settings:{changes}")
