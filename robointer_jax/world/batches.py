"""A world model's training batches, from its columns."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from robointer_jax.control import Controls
from robointer_jax.sources import Data
from robointer_jax.world import windows
from robointer_jax.world.columns import ControlColumn, LatentColumn, text_column
from robointer_jax.world.config import DropoutConfig
from robointer_jax.world.model import Batch, WorldModel
from robointer_jax.world.stored import TEXT, VAE
from robointer_jax.world.windows import Steering
from visuomotor.backbones.codec import Codec
from visuomotor.data.clips import Picks
from visuomotor.data.sampling import ClipSampler, clip_pools
from visuomotor.nn.precision import resolve_dtype
from visuomotor.policy.chunks import Chunks
from visuomotor.storage import is_remote
from visuomotor.train.run_folder import Run
from visuomotor.train.trainer import Rows


class Batches:
    """Builds the columns that are missing. Safe to call from any thread."""

    def __init__(self, run: Run, model: WorldModel, data: Data) -> None:
        config, episodes, sources = model.config, [split.train for split in run.splits()], data.sources
        codec, states = Codec(run.backbone / VAE, config.dtype), windows.text_states(config, run.backbone / TEXT)
        recipe = {"text": run.record["inputs"]["text"], "compute": resolve_dtype(config.dtype)}
        self._model, self._sources, self._columns = model, sources, []
        for number, (source, own, notes) in enumerate(zip(sources, episodes, data.notes, strict=True)):
            instruction, shape = functools.partial(data.instruction, number), (config.text.tokens, model.text_width)
            latents = LatentColumn(source, own, config.every, codec, config.image_size)
            texts = text_column(source, own, instruction, states, recipe, shape)
            steered = notes if config.reads_annotations else None
            self._columns.append((latents, texts, steered and ControlColumn(source, own, steered, model.ahead)))
        self._chunks = Chunks(sources, run.action_ranges(), model.ahead * max(source.stride for source in sources))
        self._sampler = ClipSampler(clip_pools(sources, episodes), run.block(sources), config.batch_size, config.seed)
        self.is_remote = is_remote(texts.folder)

    def __call__(self, n: int, rows: Rows) -> Batch:
        picks, config = self._sampler(n).take(rows), self._model.config
        picks, found = picks._replace(start=picks.start - picks.start % config.every), dict[int, Any]()
        for number in np.unique(picks.source).tolist():
            places = np.flatnonzero(picks.source == number).tolist()
            seeds = [(config.seed, n, int(rows[place])) for place in places]
            found |= dict(zip(places, self._samples(number, picks.take(np.array(places)), seeds), strict=True))
        latents, texts, steerings = zip(*(found[place] for place in range(len(rows))), strict=True)
        history, future = np.split(np.stack(latents), [config.history], axis=1)
        return windows.conditions(self._model, history, np.stack(texts), steerings) | {"future": future}

    def _samples(
        self, number: int, picks: Picks, seeds: Sequence[tuple[int, ...]]
    ) -> Iterator[tuple[np.ndarray, np.ndarray, Steering]]:
        (latents, texts, controls), source, config = self._columns[number], self._sources[number], self._model.config
        steps = self._model.ahead * source.stride
        now = picks._replace(start=picks.start + source.span - steps)
        actions, marks = windows.recorded_actions(self._chunks, now, steps), controls(now) if controls else None
        steerings = (
            Steering(
                source.stride,
                own,
                _cut(marks[row], config.dropout, seed) if marks else None,
                config.control.perturbation,
                seed,
            )
            for row, (own, seed) in enumerate(zip(actions, seeds, strict=True))
        )
        return zip(latents(picks), texts.at(picks.episode, 0 * picks.start), steerings, strict=True)


def _cut(controls: Controls, dropout: DropoutConfig, seed: Sequence[int]) -> Controls:
    """As a planner's are, which have no objects' points and may end early."""
    (points, path), rng = controls, np.random.default_rng([*seed, 1])
    steps = rng.integers(1, len(path)) if rng.random() < dropout.ending else len(path)
    return Controls(points[: steps * (rng.random() >= dropout.points)], path[:steps])
