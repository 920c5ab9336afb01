"""The main job: from data paths to a trained and evaluated tokenizer."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from terra_jax.baselines.config import UnivlaConfig
from terra_jax.baselines.stages import baseline_stages
from terra_jax.config import TerraConfig
from terra_jax.evaluation import evaluate_run
from terra_jax.stages import Clips, terra_stages
from terra_jax.systems import AnyConfig, read_config, stage_outlines
from visuomotor import cluster, hosts
from visuomotor.backbones import hub
from visuomotor.backbones.dinov2_import import dinov2_width, find_dinov2
from visuomotor.backbones.features import ClipFeatures, LiveFeatures, build_features, load_extractor
from visuomotor.backbones.t5_import import find_t5, t5_width
from visuomotor.backbones.text import TextEncoder
from visuomotor.data import images
from visuomotor.data.catalog import MIXTURES
from visuomotor.data.clips import ClipSource
from visuomotor.data.distractor import load_film
from visuomotor.data.sampling import clip_pools
from visuomotor.data.sources import Paths, open_sources
from visuomotor.errors import UserError
from visuomotor.presets import read_settings
from visuomotor.settings import differences
from visuomotor.storage import PathLike, any_path
from visuomotor.train.compilation import use_compilation_cache
from visuomotor.train.mesh import make_mesh
from visuomotor.train.outline import Outline
from visuomotor.train.run_folder import Run, Span
from visuomotor.train.start import checked_run, parent_run, writable_run
from visuomotor.train.trainer import train_stages


def train(config: ConfigDict | PathLike, data: Paths, workdir: PathLike) -> dict[str, Any]:
    """Builds what is missing, trains, evaluates, and returns what eval.json holds. Called again, it resumes."""
    settings, path = settings_of(config), any_path(workdir)
    with cluster.together(path), trained(settings, data, path) as (run, sources):
        return evaluate_run(run, sources)


def settings_of(config: ConfigDict | PathLike) -> AnyConfig:
    return read_config(read_settings(config))


def outlines(config: AnyConfig, sources: int = 0) -> list[Outline]:
    """The stages as shapes, for `visuomotor plan`."""
    sources = sources or len({*MIXTURES.get(config.data.mixture, ()), *config.data.weights}) or 1
    text_width = t5_width(config.text.backbone) if isinstance(config, UnivlaConfig) else 0
    return stage_outlines(config, dinov2_width(config.features.backbone), sources, text_width)


@contextlib.contextmanager
def trained(config: AnyConfig, data: Paths, path: Path) -> Iterator[tuple[Run, Sequence[ClipSource]]]:
    """The finished run, still locked, and its sources."""
    before = checked_run(path, config)
    mesh = make_mesh(config.mesh, config.batch_size, config.compute.microbatches)
    recorded = before.record["inputs"]["data"] if before else None
    sources = open_sources(data, config.data, config.FRAMES, config.workers, recorded)
    use_compilation_cache()
    if config.distractor_video:
        load_film(config.distractor_video)  # So that a wrong path is known before training.

    backbone = _find_backbone(config, before)
    extractor = load_extractor(backbone, config.features, config.dtype)
    inputs, text = {"backbone": hub.fingerprint(backbone), "resize": images.RESIZE_METHOD}, None
    if isinstance(config, UnivlaConfig) and config.steps:
        text = TextEncoder(folder := find_t5(config.text.backbone), config.text.tokens, config.dtype)
        inputs["text"] = hub.fingerprint(folder)
    if parent := parent_run(config, before):
        _require_compatible(parent, config, inputs)

    starts = itertools.accumulate(config.stages.values(), initial=0)
    spans = list(map(Span, config.stages, starts, config.stages.values()))
    with writable_run(path, config, sources, spans, inputs, parent) as run:
        if hosts.is_first() and not hub.has_model(run.backbone):
            hub.copy_model(backbone, run.backbone)
        views = config.features.augmented_views if config.needs_augmented_views else 0
        splits = run.splits()
        features: ClipFeatures = LiveFeatures(sources, extractor)
        if config.features.cached:
            features = build_features(sources, splits, extractor, inputs["backbone"], views, config.workers)
        pools = clip_pools(sources, [split.train for split in splits])
        clips = Clips(config, sources, pools, run.block(sources), features)
        shapes = stage_outlines(config, extractor.channels, len(sources), text.width if text else 0)
        if isinstance(config, TerraConfig):
            stages = terra_stages(run, shapes, clips, parent, config)
        else:
            stages = baseline_stages(run, shapes, clips, parent, text)
        train_stages(run, stages, config, mesh)
        yield run, sources


def _find_backbone(config: AnyConfig, before: Run | None) -> Path:
    """A run resumes with its own copy, so it needs no network."""
    if (
        before
        and before.record["config"]["features"]["backbone"] == config.features.backbone
        and hub.has_model(before.backbone)
    ):
        return hub.local_model(before.backbone)
    return find_dinov2(config.features.backbone)


def _require_compatible(parent: Run, config: AnyConfig, inputs: dict[str, str]) -> None:
    def fixed(config: AnyConfig, inputs: dict[str, str]) -> dict[str, Any]:
        settings = dataclasses.asdict(config)
        features = {key: settings["features"][key] for key in ("image_size", "grid")}
        codebook = {key: value for key, value in settings.get("codebook", {}).items() if key != "revive"}
        return {
            "model": settings["model"],
            "codebook": codebook,
            "features": features | {"backbone": inputs["backbone"]},
        }

    theirs = read_config(parent.record["config"])
    changes = differences({"system": theirs.system}, {"system": config.system})
    changes = changes or differences(fixed(theirs, parent.record["inputs"]), fixed(config, inputs))
    if "text" in inputs and "text" in parent.record["inputs"]:
        changes += differences({"text.backbone": parent.record["inputs"]["text"]}, {"text.backbone": inputs["text"]})
    if changes:
        raise UserError(f"The weights of init_from, {parent.path}, do not fit this run. Match its settings:{changes}")
