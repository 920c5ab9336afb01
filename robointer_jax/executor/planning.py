"""An executor's plans at run time: written less often than it acts, with the last good one kept."""

import collections
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import cachetools

from robointer_jax import plans
from robointer_jax.executor.reading import Reader
from robointer_jax.planner.inference import Planner
from robointer_jax.planner.model import PlannerModel
from visuomotor.data.images import Image

_EPISODES = 4096  # That are remembered at once.


@dataclasses.dataclass
class Recollection:
    """Of one episode."""

    plan: plans.Plan
    queries: int = 0


class Planning:
    def __init__(self, reader: Reader, model: PlannerModel | None) -> None:
        """Without a `model`, the executor's own VLM plans."""
        self._reader, self._model, self.counts = reader, model, collections.Counter[str]()
        self.config = (model and model.habits.plan) or reader.config.plan
        self._episodes: cachetools.LRUCache = cachetools.LRUCache(_EPISODES)

    @functools.cached_property
    def _planner(self) -> Planner:
        assert self._model
        return Planner(self._model, self._reader.config.dtype)

    @property
    def name(self) -> Any:
        """Of the separate planner, if there is one."""
        return self._model and [self._model.fingerprint, dataclasses.asdict(self._model.habits)]

    def write(self, frames: Sequence[Sequence[Image]], instructions: Sequence[str]) -> list[str]:
        """From each row's frames as its cameras gave them. A separate planner sees only the main one."""
        pairs = zip(frames, map(plans.question, instructions), strict=True)
        if self._model:
            return self._planner.answers([[own[0], question] for own, question in pairs])
        return self._reader.own_plans([[*map(self._reader.prompts.resize, own), question] for own, question in pairs])

    def recollection(self, episode: object = None, instruction: str = "") -> Recollection:
        """An empty one, unless the episode is known and its instruction is the same."""
        fresh = Recollection(plans.blank(self.config))
        if episode is None:
            return fresh
        if self._episodes.get(episode, (None,))[0] != instruction:
            self._episodes[episode] = instruction, fresh
        return self._episodes[episode][1]

    def adopt(self, recollection: Recollection, text: str) -> None:
        """A plan that the executor has no room for counts as malformed."""
        plan = plans.parsed(text, self.config)
        plan = plan if plan and self._reader.prompts.fits(plan) else None
        self.counts.update(plans=1, malformed_plans=int(plan is None))
        recollection.plan = plan or recollection.plan
