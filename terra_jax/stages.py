"""TERRA's two stages: what each reads, and what it starts from."""

import dataclasses
import math
from collections.abc import Sequence

import jax
import numpy as np

from terra_jax.calibration import Batches, measure_effects, measure_sigma
from terra_jax.config import TerraConfig
from terra_jax.model import Params
from terra_jax.tasks import Batch, Eat, State
from visuomotor.backbones.features import ClipFeatures
from visuomotor.data.sampling import ClipPool, ClipSampler
from visuomotor.train.mesh import to_host
from visuomotor.train.outline import Outline
from visuomotor.train.run_folder import Run, Span
from visuomotor.train.trainer import Rows, Stage

_CALIBRATION_BATCH = 32


def spans(config: TerraConfig) -> list[Span]:
    both = [Span("pretrain", 0, config.steps), Span("refine", config.steps, config.refine_steps)]
    return both if config.refine_steps else both[:1]


@dataclasses.dataclass(frozen=True)
class Stages:
    config: TerraConfig
    pools: Sequence[ClipPool]  # The training clips of each source.
    block: Sequence[int]  # Its draws in a block.
    features: ClipFeatures

    def pretrain(self, span: Span, outline: Outline, parent: Run | None) -> Stage:
        sampler = ClipSampler(self.pools, self.block, self.config.batch_size, self.config.seed)

        def prepare(params: Params, state: State) -> tuple[Params, State]:
            if parent:
                return _weights(parent, parent.latest()[0])
            return params, {"sigma": measure_sigma(self._calibration_clips())}

        def batch(n: int, rows: Rows) -> Batch:
            return {"features": self.features.clean(sampler(n).take(rows))}

        return Stage(span, outline, batch, prepare, self.features.is_remote)

    def refine(self, span: Span, outline: Outline, run: Run) -> Stage:
        config, task = self.config, outline.task
        sampler = ClipSampler(self.pools, self.block, config.batch_size, config.seed, one_source=True)

        def prepare(_: Params, fresh: State) -> tuple[Params, State]:
            params, state = _weights(run.pinned(), run.spans[0])
            if isinstance(task, Eat):
                projections = to_host({name: fresh[name] for name in ("descriptor", "mmd")})
                measured = measure_effects(task, state | projections, self._calibration_clips())
                state = fresh | state | measured | {"ema": params["tokenizer"]}
            return params, state

        def batch(n: int, rows: Rows) -> Batch:
            own = (picks := sampler(n)).take(rows)
            clips = {"features": self.features.clean(own), "source": own.source, "episode": own.episode}
            if config.needs_augmented_views:
                clips["augmented"] = self.features.augmented(picks, np.random.default_rng([config.seed, n]), rows)
            return clips

        return Stage(span, outline, batch, prepare, self.features.is_remote)

    def _calibration_clips(self) -> Batches:
        sampler = ClipSampler(self.pools, self.block, _CALIBRATION_BATCH, self.config.seed)
        clips = min(self.config.calibration_clips, sum(map(len, self.pools)))
        return Batches(lambda n: self.features.clean(sampler(n)), math.ceil(clips / _CALIBRATION_BATCH))


def _weights(run: Run, span: Span) -> tuple[Params, State]:
    """A stage's parameters with the sigma that they were trained under."""
    params, state = jax.device_get(run.model(span))
    return params, {"sigma": state["sigma"]}
