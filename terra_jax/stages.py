"""TERRA's two stages: what each reads, and what it starts from."""

import dataclasses
import math
from collections.abc import Sequence

import jax
import numpy as np

from terra_jax.calibration import Batches, measure_effects, measure_sigma
from terra_jax.config import TerraConfig, TokenizerConfig
from terra_jax.interface import Batch, Params, State
from terra_jax.tasks import Eat
from visuomotor.backbones.features import ClipFeatures
from visuomotor.data.clips import ClipSource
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
    sampler = clips.sampler()

    def prepare(params: Params, state: State) -> tuple[Params, State]:
        if parent:
            return _weights(parent, parent.latest()[0])
        return params, {"sigma": measure_sigma(clips.for_calibration(config.calibration_clips))}

    def batch(n: int, rows: Rows) -> Batch:
        return {"features": clips.features.clean(sampler(n).take(rows))}

    return Stage(span, outline, batch, prepare, clips.features.is_remote)


def _refine(span: Span, outline: Outline, clips: Clips, config: TerraConfig, run: Run) -> Stage:
    task, features, sampler = outline.task, clips.features, clips.sampler(one_source=True)

    def prepare(_: Params, fresh: State) -> tuple[Params, State]:
        params, state = _weights(run.pinned(), run.spans[0])
        if isinstance(task, Eat):
            projections = to_host({name: fresh[name] for name in ("descriptor", "mmd")})
            measured = measure_effects(task, state | projections, clips.for_calibration(config.calibration_clips))
            state = fresh | state | measured | {"ema": params["tokenizer"]}
        return params, state

    def batch(n: int, rows: Rows) -> Batch:
        own = (picks := sampler(n)).take(rows)
        drawn = {"features": features.clean(own), "source": own.source, "episode": own.episode}
        if config.needs_augmented_views:
            drawn["augmented"] = features.augmented(picks, np.random.default_rng([config.seed, n]), rows)
        return drawn

    return Stage(span, outline, batch, prepare, features.is_remote)


def _weights(run: Run, span: Span) -> tuple[Params, State]:
    """A stage's parameters with the sigma that they were trained under."""
    params, state = jax.device_get(run.model(span))
    return params, {"sigma": state["sigma"]}
