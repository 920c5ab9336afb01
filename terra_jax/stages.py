"""TERRA's two stages: what each reads, and what it starts from."""

import dataclasses
import math
from collections.abc import Sequence
from typing import cast

import jax
import numpy as np

from terra_jax.calibration import Batches, measure_constants, measure_effects
from terra_jax.config import TerraConfig, TokenizerConfig
from terra_jax.interface import Batch, Params, State
from terra_jax.model import Terra
from terra_jax.tasks import Eat, Reconstruction
from visuomotor.backbones.features import ClipFeatures
from visuomotor.data.clips import ClipSource, Picks
from visuomotor.data.sampling import ClipPool, ClipSampler
from visuomotor.train.mesh import to_host
from visuomotor.train.outline import Outline
from visuomotor.train.run_folder import Run, Span
from visuomotor.train.trainer import Rows, Stage

_CALIBRATION_BATCH = 32


@dataclasses.dataclass(frozen=True)
class Clips:
    """What a run trains on."""

    config: TokenizerConfig
    sources: Sequence[ClipSource]
    pools: Sequence[ClipPool]  # The training clips of each source.
    block: Sequence[int]  # Its draws in a block.
    features: ClipFeatures

    def sampler(self, batch_size: int = 0, one_source: bool = False) -> ClipSampler:
        return ClipSampler(self.pools, self.block, batch_size or self.config.batch_size, self.config.seed, one_source)

    def for_calibration(self, most: int) -> Batches:
        sampler, clips = self.sampler(_CALIBRATION_BATCH), min(most, sum(map(len, self.pools)))
        return Batches(lambda n: self.features.clean(sampler(n)), math.ceil(clips / _CALIBRATION_BATCH))


def terra_stages(
    run: Run, outlines: Sequence[Outline], clips: Clips, parent: Run | None, config: TerraConfig
) -> list[Stage]:
    first, *later = zip(run.spans, outlines, strict=True)
    return [_pretrain(*first, clips, config, parent), *(_refine(*one, clips, config, run) for one in later)]


def _pretrain(span: Span, outline: Outline, clips: Clips, config: TerraConfig, parent: Run | None) -> Stage:
    sampler, model = clips.sampler(), cast(Reconstruction, outline.task).model

    def prepare(params: Params, state: State) -> tuple[Params, State]:
        if parent:
            return _weights(model, parent, parent.latest()[0])
        return params, measure_constants(model, clips.for_calibration(config.calibration_clips))

    def batch(n: int, rows: Rows) -> Batch:
        return {"features": clips.features.clean(sampler(n).take(rows))}

    return Stage(span, outline, batch, prepare, clips.features.is_remote)


def _refine(span: Span, outline: Outline, clips: Clips, config: TerraConfig, run: Run) -> Stage:
    task, features, sampler = cast(Eat | Reconstruction, outline.task), clips.features, clips.sampler(one_source=True)

    def prepare(new: Params, fresh: State) -> tuple[Params, State]:
        params, state = _weights(task.model, run.pinned(), run.spans[0])
        if isinstance(task, Eat):
            projections = to_host({name: fresh[name] for name in ("descriptor", "mmd")})
            measured = measure_effects(task, state | projections, clips.for_calibration(config.calibration_clips))
            state = fresh | state | measured | {"ema": params["tokenizer"]}
        return new | params, state

    def batch(n: int, rows: Rows) -> Batch:
        own = (picks := sampler(n)).take(rows)
        views, rng = {"features": features.clean(own)}, np.random.default_rng([config.seed, n])
        if config.needs_augmented_views:
            moved = jittered(clips.sources, picks, config.refine.jitter, rng) if config.refine.jitter else picks
            views["augmented"] = features.augmented(moved, rng, rows)
        if config.refine.reverse:
            backwards = (rng.random(config.batch_size) < 0.5)[rows]
            for view in views.values():
                view[backwards] = view[backwards, ::-1]
        return views | {"source": own.source, "episode": own.episode}

    return Stage(span, outline, batch, prepare, features.is_remote)


def jittered(sources: Sequence[ClipSource], picks: Picks, most: int, rng: np.random.Generator) -> Picks:
    """One source's clips, each moved by up to `most` steps within its episode."""
    source = sources[picks.source[0]]
    first, moved = source.windows.first[picks.episode], picks.start + rng.integers(-most, most + 1, len(picks.start))
    return picks._replace(start=moved.clip(first, first + source.clip_counts[picks.episode] - 1))


def _weights(model: Terra, run: Run, span: Span) -> tuple[Params, State]:
    """A stage's networks with the constants that they were trained under."""
    params, state = jax.device_get(run.model(span))
    return {name: params[name] for name in ("tokenizer", "decoder")}, model.constants(state)
