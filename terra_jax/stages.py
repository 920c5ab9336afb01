"""TERRA's two stages: what each reads, and what it starts from."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

import jax
import numpy as np

from terra_jax.calibration import measure_effects, measure_sigma
from terra_jax.config import TerraConfig
from terra_jax.model import Params, Terra
from terra_jax.tasks import Batch, Eat, Reconstruction, State
from visuomotor.backbones.features import ClipFeatures, Features
from visuomotor.data.sampling import ClipPool, ClipSampler
from visuomotor.train.checkpoints import restore_model
from visuomotor.train.run_folder import Run, Span
from visuomotor.train.trainer import Stage

_CALIBRATION_BATCH = 32


def plan(config: TerraConfig) -> list[Span]:
    spans = [Span("pretrain", 0, config.steps), Span("refine", config.steps, config.refine_steps)]
    return spans if config.refine_steps else spans[:1]


@dataclasses.dataclass(frozen=True)
class Stages:
    config: TerraConfig
    model: Terra
    pools: Sequence[ClipPool]  # The training clips of each source.
    block: Sequence[int]  # Its draws in a block.
    features: ClipFeatures

    def pretrain(self, span: Span, parent: Run | None) -> Stage:
        sampler = ClipSampler(self.pools, self.block, self.config.batch_size, self.config.seed)

        def prepare(params: Params, state: State) -> tuple[Params, State]:
            if parent:
                return _weights(parent, parent.latest()[0])
            return params, {"sigma": measure_sigma(self._calibration_clips())}

        def batch(n: int) -> Batch:
            return {"features": self.features.clean(sampler(n))}

        return Stage(span, Reconstruction(self.model), self.config.optimizer, batch, prepare, self.features.is_remote)

    def refine(self, span: Span, run: Run) -> Stage:
        config = self.config
        sampler = ClipSampler(self.pools, self.block, config.batch_size, config.seed, one_source=True)
        eat = Eat(self.model, config.refine, len(self.pools), config.batch_size)
        task = eat if config.refine.objective == "eat" else Reconstruction(self.model)

        def prepare(_: Params, fresh: State) -> tuple[Params, State]:
            params, state = _weights(run, run.spans[0])
            if task is eat:
                state = fresh | state | {"ema": params["tokenizer"]}
                state |= measure_effects(eat, state, self._calibration_clips())
            return params, state

        def batch(n: int) -> Batch:
            picks = sampler(n)
            clips = {"features": self.features.clean(picks), "source": picks.source, "episode": picks.episode}
            if config.needs_augmented_views:
                return clips | {"augmented": self.features.augmented(picks, np.random.default_rng([config.seed, n]))}
            return clips

        optimizer = dataclasses.replace(config.optimizer, learning_rate=config.refine.learning_rate)
        return Stage(span, task, optimizer, batch, prepare, self.features.is_remote)

    def _calibration_clips(self) -> Iterator[Features]:
        sampler = ClipSampler(self.pools, self.block, _CALIBRATION_BATCH, self.config.seed)
        clips = min(self.config.calibration_clips, sum(map(len, self.pools)))
        return (self.features.clean(sampler(n)) for n in range(math.ceil(clips / _CALIBRATION_BATCH)))


def _weights(run: Run, span: Span) -> tuple[Params, State]:
    """A stage's parameters with the sigma that they were trained under."""
    params, state = jax.device_get(restore_model(run.checkpoints(span)))
    return params, {"sigma": state["sigma"]}
