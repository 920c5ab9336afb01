"""Held-out clips on which any world model with the same windows is scored, beside the last frame and the VAE."""

import copy
import functools
import itertools
import logging
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from robointer_jax.control import Controls, controls_of
from robointer_jax.sources import Data
from robointer_jax.world import scores, windows
from robointer_jax.world.columns import thinned
from robointer_jax.world.config import WorldConfig
from robointer_jax.world.predicting import Predictor
from robointer_jax.world.windows import Steering
from visuomotor.backbones import lpips
from visuomotor.backbones.codec import Clips
from visuomotor.data.clips import ClipSource, Picks, read_clips
from visuomotor.data.sampling import ClipPool
from visuomotor.policy.chunks import Chunks
from visuomotor.progress import progress

log = logging.getLogger(__name__)

LAST_FRAME, CEILING = "last_frame", "vae"
_PIXELS_AT_ONCE = 2**23

Scores = dict[str, list[float | None]]  # Each metric's value for each clip.
Film = Callable[[np.ndarray], Clips]  # The scored frames of some clips, by their numbers.


@functools.cache
def _lpips(trunk: str) -> lpips.Lpips | None:
    if not (weights := lpips.channel_weights()):
        log.warning(f"LPIPS is left out, since its weights are not installed: {lpips.INSTALL}")
    return lpips.Lpips(trunk, weights) if weights else None


def perceptual(config: WorldConfig) -> lpips.Lpips | None:
    return _lpips(config.eval.lpips) if config.eval.lpips and config.image_size >= lpips.SMALLEST else None


class Trial:
    """Evenly spaced clips of one source. Of several windows fed back, each one's last frame is scored."""

    def __init__(self, world: Predictor, data: Data, number: int, episodes: np.ndarray, count: int, clips: int) -> None:
        """`count` is the number of windows."""
        self._world, self._data, self._number, self.count = world, data, number, count
        model, source = world.model, data.sources[number]
        self.past, self._shown = model.frames - model.ahead, slice(None) if count == 1 else slice(-1, None)
        self.source = ClipSource(source.dataset, source.stride, self.past + count * model.ahead)
        pool = ClipPool(0, self.source, episodes)
        self.picks = pool.pick(
            ((np.arange(min(clips, len(pool))) + 0.5) * len(pool) // min(clips, len(pool))).astype(int)
        )
        self._history: dict[int, np.ndarray] = {}

    def __len__(self) -> int:
        return len(self.picks.start)

    def ends(self) -> "Trial":
        """The same clips, with only each window's last frame."""
        (other := copy.copy(self))._shown = slice(-1, None)
        return other

    def frames(self, rows: np.ndarray) -> Clips:
        return read_clips([self.source], self.picks.take(rows), self._world.config.image_size)

    def truth(self, rows: np.ndarray) -> Clips:
        ahead = self.frames(rows)[:, self.past :]
        return np.hstack([window[:, self._shown] for window in np.split(ahead, self.count, axis=1)])

    def history(self, rows: np.ndarray) -> np.ndarray:
        if new := [row for row in rows.tolist() if row not in self._history]:
            self._history |= zip(new, self._world.codec.encode(self.frames(np.array(new))[:, : self.past]), strict=True)
        return np.stack([self._history[row] for row in rows.tolist()])

    def steerings(self, world: Predictor, rows: np.ndarray) -> list[Steering]:
        """As recorded."""
        stride, notes, (_, episodes, starts) = self.source.stride, self._data.notes[self._number], self.picks.take(rows)
        now, steps = Picks(0 * episodes, episodes, starts + (self.past - 1) * stride), self.count * world.model.ahead
        chunks = Chunks([self.source], [world.stored.sources[self._number].scale], steps * stride)

        def controls(episode: int, step: int) -> Controls | None:
            annotation = notes.annotation(episode) if notes and world.config.reads_annotations else None
            return Controls(*(part[step:] for part in thinned(controls_of(annotation)))) if annotation else None

        parts = windows.recorded_actions(chunks, now, steps * stride), map(controls, *map(np.ndarray.tolist, now[1:]))
        return [
            Steering(stride, *own, None, (row,))
            for row, own in zip(rows.tolist(), zip(*parts, strict=True), strict=True)
        ]

    def predicted(self, world: Predictor, change: Callable[[Steering], Steering] = lambda steering: steering) -> Film:
        """A clip's number seeds its noise."""

        def film(rows: np.ndarray) -> Clips:
            instructions = [self._data.instruction(self._number, one) for one in self.picks.episode[rows].tolist()]
            steerings = list(map(change, self.steerings(world, rows)))
            rolled = world.roll(self.history(rows), instructions, steerings, rows.tolist())
            return np.hstack([world.film(window, self._shown) for window in itertools.islice(rolled, self.count)])

        return film

    def last_frame(self, rows: np.ndarray) -> Clips:
        history = self.history(rows)
        seen = self._world.codec.decode(history[:, -1:] if self._world.model.vae.groups else history)[:, -1:]
        return seen.repeat(self.count if self.count > 1 else self._world.model.ahead, axis=1)

    def ceiling(self, rows: np.ndarray) -> Clips:
        world, model = self._world, self._world.model
        if model.vae.groups:
            return world.codec.decode(world.codec.encode(self.truth(rows)))
        frames = self.frames(rows)
        each = (frames[:, n * model.ahead :][:, : model.frames] for n in range(self.count))
        return np.hstack([world.film(world.codec.encode(window), self._shown) for window in each])

    def batches(self) -> Iterator[np.ndarray]:
        size = int(np.clip(_PIXELS_AT_ONCE // (self.source.frames * self._world.config.image_size**2), 1, 16))
        return (np.arange(first, min(first + size, len(self))) for first in range(0, len(self), size))

    def score(self, name: str, film: Film) -> Scores:
        found, metric = [], perceptual(self._world.config)
        with progress(f"Scoring {name}", len(self), "clips") as advance:
            for rows in self.batches():
                predicted, presents = film(rows), self.frames(rows)[:, self.past - 1]
                for own, truth, present in zip(predicted, self.truth(rows), presents, strict=True):
                    found.append(scores.clip_scores(own, truth, scores.moving_region(present, truth), metric))
                    advance()
        return {name: [one.get(name) for one in found] for name in scores.METRICS if any(name in x for x in found)}


def horizons(world: Predictor, data: Data, number: int, episodes: np.ndarray) -> dict[str, Trial]:
    """By the prefix of their metrics. The long horizon has half as many clips, and needs episodes that last it."""
    wanted = world.config.eval
    sizes = {"": (1, wanted.clips)} | ({"long_": (wanted.windows, -(-wanted.clips // 2))} if wanted.windows > 1 else {})
    return {prefix: one for prefix, size in sizes.items() if len(one := Trial(world, data, number, episodes, *size))}


def means(found: Scores) -> dict[str, float]:
    return {name: float(np.mean([x for x in values if x is not None])) for name, values in found.items()}


def prefixed(parts: Sequence[tuple[str, Scores]]) -> Scores:
    return {prefix + name: values for prefix, found in parts for name, values in found.items()}
