"""The main job: from data paths to a trained and evaluated tokenizer."""

import dataclasses
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from terra_jax.config import FRAMES, TerraConfig
from terra_jax.evaluation import evaluate_run
from terra_jax.shapes import build_model, stage_outlines
from terra_jax.stages import Stages, spans
from visuomotor import cluster, hosts
from visuomotor.backbones import hub
from visuomotor.backbones.dinov2_import import dinov2_width, find_dinov2
from visuomotor.backbones.features import ClipFeatures, LiveFeatures, build_features, load_extractor
from visuomotor.data import images
from visuomotor.data.catalog import MIXTURES
from visuomotor.data.sampling import clip_pools
from visuomotor.data.sources import Paths, open_sources
from visuomotor.errors import UserError
from visuomotor.presets import load_config
from visuomotor.settings import differences, validate
from visuomotor.storage import PathLike, any_path
from visuomotor.train.compilation import use_compilation_cache
from visuomotor.train.mesh import make_mesh
from visuomotor.train.outline import Outline
from visuomotor.train.run_folder import Run
from visuomotor.train.start import checked_run, parent_run, writable_run
from visuomotor.train.trainer import train_stages


def train(config: ConfigDict | PathLike, data: Paths, workdir: PathLike) -> dict[str, Any]:
    """Builds what is missing, trains, evaluates, and returns what eval.json holds. Called again, it resumes."""
    settings, path = settings_of(config), any_path(workdir)
    with cluster.together(path):
        return _train(settings, data, path)


def settings_of(config: ConfigDict | PathLike) -> TerraConfig:
    return validate(TerraConfig, (config if isinstance(config, ConfigDict) else load_config(config)).to_dict())


def outlines(config: TerraConfig) -> list[Outline]:
    """The stages as shapes, for `visuomotor plan`."""
    sources = len({*MIXTURES.get(config.data.mixture, ()), *config.data.weights}) or 1
    return stage_outlines(config, dinov2_width(config.features.backbone), sources)


def _train(config: TerraConfig, data: Paths, path: Path) -> dict[str, Any]:
    before = checked_run(path, config)
    mesh = make_mesh(config.mesh, config.batch_size, config.compute.microbatches)
    recorded = before.record["inputs"]["data"] if before else None
    sources = open_sources(data, config.data, FRAMES, config.workers, recorded)
    use_compilation_cache()

    backbone = _find_backbone(config, before)
    extractor = load_extractor(backbone, config.features, config.dtype)
    inputs = {"backbone": hub.fingerprint(backbone), "resize": images.RESIZE_METHOD}
    if parent := parent_run(config, before):
        _require_compatible(parent, config, inputs)

    with writable_run(path, config, sources, spans(config), inputs, parent) as run:
        if hosts.is_first() and not hub.has_model(run.backbone):
            hub.copy_model(backbone, run.backbone)
        views = config.features.augmented_views if config.needs_augmented_views else 0
        splits = run.splits()
        features: ClipFeatures = LiveFeatures(sources, extractor)
        if config.features.cached:
            features = build_features(sources, splits, extractor, inputs["backbone"], views, config.workers)
        stages = Stages(config, clip_pools(sources, [split.train for split in splits]), run.block(sources), features)
        first, *later = zip(run.spans, stage_outlines(config, extractor.channels, len(sources)), strict=True)
        train_stages(run, [stages.pretrain(*first, parent), *(stages.refine(*one, run) for one in later)], config, mesh)
        return evaluate_run(run, build_model(config, extractor.channels), sources, features)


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
