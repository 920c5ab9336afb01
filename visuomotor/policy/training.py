"""From data paths to a trained and evaluated policy."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from visuomotor import cluster, hosts
from visuomotor.backbones import dinov2_import, hub
from visuomotor.backbones.extractor import FeatureExtractor
from visuomotor.backbones.features import ClipFeatures, LiveFeatures, build_features
from visuomotor.backbones.pretrained import Pretrained, known_vlm
from visuomotor.data.clips import ClipSource
from visuomotor.data.sampling import ClipSampler, clip_pools
from visuomotor.data.selectors import split_names, width_of
from visuomotor.data.sources import Paths, open_sources
from visuomotor.data.splits import Split
from visuomotor.errors import UserError
from visuomotor.nn.trees import joined, replaced
from visuomotor.policy import weights
from visuomotor.policy.chunks import Chunks, action_width
from visuomotor.policy.config import FEATURES, PolicyConfig, Sizes
from visuomotor.policy.describing import NONE, camera_slots, describe_robots, state_selectors
from visuomotor.policy.evaluation import evaluate_run
from visuomotor.policy.labels import Labels, find_target, read_labels
from visuomotor.policy.model import AVERAGE, PolicyModel, build_model, require_expert_fit
from visuomotor.policy.observations import Observations
from visuomotor.policy.robot import stored_robots
from visuomotor.policy.senses import WORD_BUCKETS, Senses, image_tokens, model_name, open_senses, prompting
from visuomotor.policy.targets import Batch, Params
from visuomotor.presets import read_settings
from visuomotor.settings import differences, validate
from visuomotor.storage import PathLike, any_path
from visuomotor.train.compilation import use_compilation_cache
from visuomotor.train.mesh import make_mesh
from visuomotor.train.outline import Outline
from visuomotor.train.run_folder import Run, Span
from visuomotor.train.start import checked_run, parent_run, writable_run
from visuomotor.train.trainer import Rows, Stage, train_stages

_CALIBRATION_SAMPLES = 1024


def train(config: ConfigDict | PathLike, data: Paths, workdir: PathLike) -> dict[str, Any]:
    """Builds what is missing, trains, evaluates, and returns what eval.json holds. Called again, it resumes."""
    settings, path = settings_of(config), any_path(workdir)
    with cluster.together(path), trained(settings, data, path) as (run, sources):
        return evaluate_run(run, sources)


def settings_of(config: ConfigDict | PathLike) -> PolicyConfig:
    find_target((settings := validate(PolicyConfig, read_settings(config))).target.kind)
    return settings


def outlines(config: PolicyConfig) -> list[Outline]:
    """For `visuomotor plan`, which has no data: a 7-d arm with an 8-d state and every camera that is named."""
    kind, cameras = find_target(config.target.kind), len(set(split_names(config.observation.cameras)) - {NONE})
    frame: tuple[int, ...] = config.backbone.image_size, config.backbone.image_size, 3
    vlm, text = None, WORD_BUCKETS
    if config.backbone.model == FEATURES:
        frame = config.features.grid**2, dinov2_import.dinov2_width(config.features.backbone)
    else:
        family, vlm = known_vlm(config.backbone.model)
        form = prompting(family, vlm)
        opening, around = (3, 3) if form.image else (bool(form.opening), 0)
        text = opening + cameras * (around + image_tokens(config, vlm)) + config.backbone.text_tokens
    labels = kind.usual_label, 16 * (kind.model.LABELS == "codes")
    sizes = Sizes(config.horizon, 7, 8 * config.observation.state, cameras, frame, text, *labels)
    return [build_model(config, sizes, kind.model, vlm).outline(config)]


@contextlib.contextmanager
def trained(config: PolicyConfig, data: Paths, path: Path) -> Iterator[tuple[Run, Sequence[ClipSource]]]:
    """The finished run, still locked, and its sources."""
    before = checked_run(path, config)
    mesh = make_mesh(config.mesh, config.batch_size, config.compute.microbatches)
    sources = open_sources(data, config.data, 1, config.workers, before.record["inputs"]["data"] if before else None)
    use_compilation_cache()
    kind, (senses, backbone) = find_target(config.target.kind), _senses(config, before)
    if not kind.model.LABELS and not any(source.dataset.action_dim for source in sources):
        raise UserError("No source has actions. Video alone trains only a target with latent actions, such as terra.")
    sizes = _sizes(config, sources, senses)
    require_expert_fit(config.head, senses.vlm)
    inputs = {"backbone": backbone, "resize": senses.method}
    if parent := parent_run(config, before):
        _require_compatible(parent, config, inputs)
    if labels := kind.labels(config, data, path, sizes.action):
        sizes = dataclasses.replace(sizes, label=labels.shape, entries=labels.entries, decoder=labels.decoder)
        inputs["labels"] = labels.fingerprint

    def decide(splits: Sequence[Split]) -> dict[str, Any]:
        robots = describe_robots(sources, [split.train for split in splits], config.observation, ranged=senses.ranged)
        return {"sizes": dataclasses.asdict(sizes), "robots": list(map(dataclasses.asdict, robots))}

    spans, seen = [Span("policy", 0, config.steps)], labels.trained_ids if labels else ()
    with writable_run(path, config, sources, spans, inputs, parent, seen, decide) as run:
        if hosts.is_first() and not hub.has_model(run.backbone):
            senses.keep_in(run.backbone)
        model = build_model(config, sizes, kind.model, senses.vlm)
        train_stages(run, [_stage(run, config, model, sources, senses, labels, parent)], config, mesh)
        yield run, sources


def _senses(config: PolicyConfig, before: Run | None) -> tuple[Senses, str]:
    """With the frozen model's fingerprint. A run resumes with its own copy, so it needs no network."""
    if (
        before
        and before.saved_steps()
        and model_name(validate(PolicyConfig, before.record["config"])) == model_name(config)
    ):
        return open_senses(config, before.backbone), before.record["inputs"]["backbone"]
    if (senses := open_senses(config)).vlm:
        Pretrained(senses.folder).weights()  # Checks every tensor's name and shape, and reads none.
    return senses, hub.fingerprint(senses.folder)


def _sizes(config: PolicyConfig, sources: Sequence[ClipSource], senses: Senses) -> Sizes:
    datasets = [source.dataset for source in sources]
    filmed = np.ones((1, len(camera_slots(datasets, config.observation)[0])), bool)
    widths = [width_of(state_selectors(dataset, config.observation)) for dataset in datasets]
    # So that no overlong prompt stops the run later. A state that is written out is longest at the top of its range.
    for source, width in zip(sources, widths, strict=True) if senses.vlm else ():
        episodes = map(source.dataset.__getitem__, np.flatnonzero(source.clip_counts).tolist())
        for instruction in {episode.instruction for episode in episodes}:
            senses.text([instruction], filmed, [np.ones(width)])
    text = senses.text([""], filmed, [np.ones(0)]).shape[1]
    return Sizes(config.horizon, action_width(sources), max(widths), filmed.shape[1], senses.frame, text)


def _require_compatible(parent: Run, config: PolicyConfig, inputs: dict[str, str]) -> None:
    """What the weights' shapes would not show."""

    def fixed(config: PolicyConfig, inputs: dict[str, str]) -> dict[str, Any]:
        own = {"backbone.heads": config.backbone.heads, "features.grid": config.features.grid}
        own |= {"features.image_size": config.features.image_size, "backbone.layers": config.backbone.layers}
        head = {f"head.{key}": getattr(config.head, key) for key in ("kind", "width", "layers", "heads")}
        return head | {"backbone": inputs["backbone"]} | (own if config.backbone.model == FEATURES else {})

    changes = differences({"system": parent.record["config"].get("system")}, {"system": config.system})
    changes = changes or differences(
        fixed(validate(PolicyConfig, parent.record["config"]), parent.record["inputs"]), fixed(config, inputs)
    )
    if changes:
        raise UserError(f"The weights of init_from, {parent.path}, do not fit this run. Match its settings:{changes}")


def _stage(
    run: Run,
    config: PolicyConfig,
    model: PolicyModel,
    sources: Sequence[ClipSource],
    senses: Senses,
    labels: Labels | None,
    parent: Run | None,
) -> Stage:
    def featurize(sources: Sequence[ClipSource], splits: Sequence[Split], extractor: FeatureExtractor) -> ClipFeatures:
        if not config.features.cached:
            return LiveFeatures(sources, extractor)
        views = config.features.augmented_views if config.observation.augmented else 0
        return build_features(sources, splits, extractor, run.record["inputs"]["backbone"], views, config.workers)

    splits, (robots, scales) = run.splits(), zip(*stored_robots(run.record, run.path), strict=True)
    observations = Observations(sources, splits, robots, senses, model.target.sizes, featurize)
    chunks = Chunks(sources, scales, config.horizon)
    columns = labels.columns(chunks, splits) if labels else []
    pools = clip_pools(sources, [split.train for split in splits])
    sampler = ClipSampler(pools, run.block(sources), config.batch_size, config.seed)

    def batch(n: int, rows: Rows) -> Batch:
        picks, rng = sampler(n).take(rows), np.random.default_rng([config.seed, n])
        seeds = rng.integers(1, 2**62, config.batch_size)
        seeds[rng.random(config.batch_size) >= config.observation.augmented] = 0
        own = observations(picks, seeds[rows]) | dict(zip(("actions", "action_mask"), chunks(picks), strict=True))
        return own | (dict(zip(("label", "label_mask"), read_labels(columns, picks), strict=True)) if columns else {})

    def prepare(params: Params, state: Params) -> tuple[Params, Params]:
        sample = ClipSampler(pools, run.block(sources), _CALIBRATION_SAMPLES, config.seed)(0)
        starts = [] if senses.vlm else [weights.feature_scaling(observations(sample))]
        if labels:
            starts.append({"target": joined(model.target.measure(read_labels(columns, sample)[0]), labels.variables)})
        if senses.vlm and not parent:
            starts.append(weights.pretrained(Pretrained(senses.folder).weights(), model))
        if parent:
            same_labels = parent.record["inputs"].get("labels") == run.record["inputs"].get("labels")
            starts.append(weights.inherited(parent, weights.in_use(params, state), same_labels))
        start = joined(*starts)
        return replaced(params, start), replaced(state, start | {AVERAGE: start})

    return Stage(run.spans[0], model.outline(config), batch, prepare, observations.is_remote)
