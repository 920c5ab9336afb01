"""Observations at steps of recorded episodes, as the model takes them."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool

from visuomotor.backbones.extractor import FeatureExtractor
from visuomotor.backbones.features import ClipFeatures
from visuomotor.data import images
from visuomotor.data.clips import ClipSource, Picks, reads_from_bucket
from visuomotor.data.frames import CACHE, require_undamaged
from visuomotor.data.selectors import Selector
from visuomotor.data.splits import Split
from visuomotor.policy.backbones import Observation
from visuomotor.policy.config import Sizes
from visuomotor.policy.robot import Robot, widened
from visuomotor.policy.senses import FeatureSenses, Senses, framed
from visuomotor.storage import overlapped

Featurize = Callable[[Sequence[ClipSource], Sequence[Split], FeatureExtractor], ClipFeatures]


@dataclasses.dataclass(frozen=True)
class _View:
    """One camera of one source."""

    source: ClipSource
    filmed: Bool[np.ndarray, " episodes"]
    features: ClipFeatures | None


class Observations:
    def __init__(
        self,
        sources: Sequence[ClipSource],
        splits: Sequence[Split],
        robots: Sequence[Robot],
        senses: Senses,
        sizes: Sizes,
        featurize: Featurize | None,
    ) -> None:
        self.sources, self.robots, self.senses, self.sizes = sources, robots, senses, sizes
        self._views = {
            (number, slot): _view(sources[number], splits[number], camera, robot, senses, featurize)
            for number, robot in enumerate(robots)
            for slot, camera in enumerate(robot.cameras)
            if camera
        }
        self._dimensions = np.stack([widened(np.array(robot.dimensions, bool), sizes.action) for robot in robots])
        # Decoding more of a video than was asked for pays only if it is still in the cache when its turn comes.
        pixels = (
            source.dataset.first_steps[-1] * np.prod(size)
            for source, robot in zip(sources, robots, strict=True)
            for size in robot.frames.values()
        )
        self._all_fit = 3 * sum(pixels) <= CACHE.capacity
        from_columns = (view.features.is_remote for view in self._views.values() if view.features)
        self.is_remote = any(from_columns) or (bool(senses.vlm) and reads_from_bucket(sources))

    def __call__(self, picks: Picks, seeds: np.ndarray | None = None) -> Observation:
        """A pick with a seed other than 0 is augmented."""
        count, sizes = len(picks.source), self.sizes
        seeds = np.zeros(count, int) if seeds is None else seeds
        cameras = np.zeros((count, sizes.cameras, *sizes.frame), np.uint8 if self.senses.vlm else np.float16)
        filmed, state = np.zeros((count, sizes.cameras), bool), np.zeros((count, sizes.state), np.float32)
        for number in set(picks.source.tolist()):
            rows = np.flatnonzero(picks.source == number)
            dataset, robot = self.sources[number].dataset, self.robots[number]
            selectors = list(itertools.starmap(Selector, robot.state))
            steps = dataset.first_steps[picks.episode[rows]] + picks.start[rows]
            raw = np.concatenate([dataset.read_columns(selectors, step, step + 1) for step in steps.tolist()])
            state[rows] = robot.standard_state(raw, sizes.state)
            for slot in range(sizes.cameras):
                if (view := self._views.get((number, slot))) and len(seen := rows[view.filmed[picks.episode[rows]]]):
                    own = picks.take(seen)._replace(source=np.zeros(len(seen), int))
                    cameras[seen, slot], filmed[seen, slot] = self._see(view, own, seeds[seen], slot), True
        episodes = zip(picks.source.tolist(), picks.episode.tolist(), strict=True)
        instructions = [self.sources[source].dataset[number].instruction for source, number in episodes]
        own_states = [row[: len(self.robots[n].state_mean)] for n, row in zip(picks.source, state, strict=True)]
        return {
            "cameras": cameras,
            "filmed": filmed,
            "text": self.senses.text(instructions, filmed, own_states),
            "state": state,
            "dimensions": self._dimensions[picks.source],
        }

    @property
    def all_filmed(self) -> bool:
        return all(view.filmed.all() for view in self._views.values())

    def filmed(self, picks: Picks) -> Bool[np.ndarray, "picks cameras"]:
        filmed = np.zeros((len(picks.source), self.sizes.cameras), bool)
        for (number, slot), view in self._views.items():
            filmed[picks.source == number, slot] = view.filmed[picks.episode[picks.source == number]]
        return filmed

    def stored_frames(self, source: int, episode: int, step: int) -> list[images.Image]:
        """Of the cameras that filmed the episode."""
        views = (view for (number, _), view in self._views.items() if number == source and view.filmed[episode])
        return [self._stored_frame(view, episode, step) for view in views]

    def _stored_frame(self, view: _View, number: int, step: int) -> images.Image:
        episode = view.source.dataset[number]
        return CACHE.read(episode, episode.camera, [step], 0, neighbours=self._all_fit)[0]

    def _see(self, view: _View, picks: Picks, seeds: np.ndarray, slot: int) -> Any:
        def frame(number: int, step: int, seed: int) -> images.Image:
            change = images.Augmentation.draw(np.random.default_rng([seed, slot])) if seed else None
            return framed(self.senses, self._stored_frame(view, number, step), change)

        if not view.features:
            return overlapped(
                frame, picks.episode.tolist(), picks.start.tolist(), seeds.tolist(), remote=self.is_remote
            )
        features = np.empty((len(seeds), 1, *self.sizes.frame), np.float16)
        if len(clean := np.flatnonzero(seeds == 0)):
            features[clean] = view.features.clean(picks.take(clean))
        for row in np.flatnonzero(seeds):
            features[row] = view.features.augmented(
                picks.take(slice(row, row + 1)), np.random.default_rng([seeds[row], slot])
            )
        return features[:, 0]


def _view(
    source: ClipSource, split: Split, camera: str, robot: Robot, senses: Senses, featurize: Featurize | None
) -> _View:
    dataset, filmed = source.dataset, np.ones(len(source.dataset), bool)
    if camera != dataset.camera or dataset.record.other_camera in robot.cameras:  # Then the two do not take turns.
        if (damaged := split.episodes[dataset.damaged_in(camera)[split.episodes]]).size and not dataset.skip_damaged:
            require_undamaged(dataset[damaged[0]], camera)
        record = dataclasses.replace(dataset.record, camera=camera, other_camera=None)
        filmed = dataset.filmed_by(camera)
        source = dataclasses.replace(source, dataset=dataclasses.replace(dataset, record=record))
    own = Split(*(episodes[filmed[episodes]] for episodes in split))
    if featurize and isinstance(senses, FeatureSenses) and len(own.episodes):
        return _View(source, filmed, featurize([source], [own], senses.extractor))
    return _View(source, filmed, None)
