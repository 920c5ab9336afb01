"""Recorded steps as an executor takes them, with a frozen VLM's work and a planner's kept in columns."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from robointer_jax.executor.config import IM_MODULAR
from robointer_jax.executor.foresight import Foresight
from robointer_jax.executor.model import Batch
from robointer_jax.executor.planning import Planning
from robointer_jax.executor.prompts import Scene
from robointer_jax.executor.reading import Reader
from robointer_jax.plans import Plan
from robointer_jax.sources import Data
from visuomotor.backbones import hub
from visuomotor.backbones.chat import Frame, answer_targets
from visuomotor.data.clips import Picks
from visuomotor.data.columns import Column, Parts
from visuomotor.data.filling import filled
from visuomotor.data.splits import Split
from visuomotor.files import digest
from visuomotor.nn.precision import resolve_dtype
from visuomotor.policy.config import Sizes
from visuomotor.policy.observations import Observations
from visuomotor.policy.robot import Robot

Plans = Callable[[int, int], Plan]  # Of an episode and a step.
_EPISODES = 4096  # Whose plans are kept.
_BYTES_A_TOKEN = 16  # A column's room for a plan. A longer one is cut, and so is malformed.


class Steps:
    """Of one source. Safe to call from any thread."""

    def __init__(self, data: Data, number: int, split: Split, robot: Robot, sizes: Sizes, reader: Reader) -> None:
        self.config, self.reader, self.prompts = reader.config, reader, reader.prompts
        self.source, self._robot, self._notes = data.sources[number], robot, data.notes[number]
        self.frame = Frame(sizes.text, sizes.frame[0], (sizes.frame[1], sizes.frame[2]))
        self._instruction = functools.partial(data.instruction, number)
        senses: Any = self.prompts
        self.pixels, self._bodies = (
            Observations([self.source], [split], [own], senses, dataclasses.replace(sizes, **changes), None)
            for own, changes in (
                (robot, {"frame": (senses.size, senses.size, 3)}),
                (dataclasses.replace(robot, cameras=[]), {"cameras": 0}),
            )
        )

    def scenes(self, picks: Picks, plans: Plans | None = None, frames: bool = False) -> list[Scene]:
        """With the true plans, unless others are given."""
        filmed = self.pixels.filmed(picks := picks._replace(source=np.zeros_like(picks.source)))
        cameras = self.pixels(picks)["cameras"] if frames else np.zeros((*filmed.shape, 0))
        plans = (plans or (self._notes.plan if self._notes else None)) if self.config.has_plan else None
        return [
            Scene(
                int(seen.sum()), self._instruction(episode), plans and plans(episode, step), own[seen] if frames else ()
            )
            for episode, step, seen, own in zip(
                picks.episode.tolist(), picks.start.tolist(), filmed, cameras, strict=True
            )
        ]

    def batch(
        self, picks: Picks, states: Column | None, plans: Plans | None = None, glimpses: Column | None = None
    ) -> Batch:
        """With the `states` in that column, or else the prompt."""
        scenes = self.scenes(picks, plans, frames=not states)
        rows, body = list(map(self.prompts.encode, scenes)), self._bodies(picks._replace(source=0 * picks.source))
        batch = {"visible": self.prompts.visible(scenes, rows, self.frame.tokens)}
        batch |= {name: body[name] for name in ("state", "dimensions")}
        batch |= {"glimpse": glimpses.at(picks.episode, picks.start)} if glimpses else {}
        if states:
            return batch | {"states": states.at(picks.episode, picks.start)}
        targets = {"targets": answer_targets(rows, self.config.vlm.answer_tokens)} if self.config.plans_itself else {}
        return batch | targets | {"prompt": self.prompts.batch(scenes, rows, self.frame)}

    def states(self, parts: Parts, plans: Plans | None = None, origin: Any = None) -> Column:
        """Of the frozen VLM. `origin` names plans other than the true ones."""
        config, is_drawn = self.config, self.config.form == IM_MODULAR
        patches = functools.cache(lambda: self._patches(parts))

        def compute(picks: Picks) -> np.ndarray:
            scenes = self.scenes(picks, plans, frames=is_drawn)
            prompt = self.prompts.batch(scenes, list(map(self.prompts.encode, scenes)), self.frame)
            column = patches()
            return self.reader.read(prompt, column.at(picks.episode, picks.start) if column else None)

        plan = [config.plan.names, config.plan.units, origin or (self._notes and self._notes.table.fingerprint)]
        recipe = {
            "vlm": self._fingerprint,
            "layer": config.head.layer,
            "form": config.form,
            "plan": plan * config.has_plan,
        }
        shape = self.frame.tokens, self.prompts.vlm.width
        return self._column("States", parts, recipe | self._text(parts), shape, "float16", compute, patches)

    def _patches(self, parts: Parts) -> Column | None:
        """The tower's work on the cameras' frames, which all forms with that tower share."""
        cameras, vlm = sum(map(bool, self._robot.cameras)), self.prompts.vlm
        is_drawn = self.config.form == IM_MODULAR
        if not cameras or (is_drawn and not self.pixels.all_filmed):  # A drawing's place would then vary.
            return None
        view = self.prompts.chat.view((self.prompts.size,) * 2, cameras + is_drawn == 1)
        tiles, grid = cameras * view.tiles, [side // vlm.tower.patch for side in self.frame.size]
        tiles = tiles if self.pixels.all_filmed else self.frame.tiles

        def compute(picks: Picks) -> np.ndarray:
            scenes = self.scenes(picks, frames=True)
            return self.reader.see(
                self.prompts.batch(scenes, list(map(self.prompts.encode, scenes)), self.frame), slice(tiles)
            )

        hasher = hashlib.sha256()
        for leaf in jax.tree.leaves(self.reader.vlm.weights()["tower"]):
            hasher.update(leaf[()].tobytes())
        return self._column(
            "Patches", parts, {"tower": hasher.hexdigest()}, (tiles, *grid, vlm.tower.width), "float16", compute
        )

    def glimpses(self, parts: Parts, foresight: Foresight, plans: Plans | None = None, origin: Any = None) -> Column:
        """Steered by the true plans, unless others are given. A step's number seeds its noise."""
        latents, reads = functools.cache(lambda: foresight.latents(parts)), self.config.foresight.reads_trace
        read = (plans or (self._notes and self._notes.plan)) if reads else None

        def compute(picks: Picks) -> np.ndarray:
            episodes, steps, column = picks.episode.tolist(), picks.start.tolist(), latents()
            own = [read(*step) if read else None for step in zip(episodes, steps, strict=True)]
            return foresight(column(picks) if column else None, list(map(self._instruction, episodes)), own, steps)

        recipe = foresight.recipe | {"plans": [origin or (self._notes and self._notes.table.fingerprint)] * reads}
        return self._column(
            "Foresight", parts, recipe | self._text(parts), foresight.shape, "float16", compute, latents
        )

    def planned(self, parts: Parts, planning: Planning, planner: Any) -> tuple[Plans, Any]:
        """What the executor would go by at each step if it planned at each, and a name for that."""
        size = _BYTES_A_TOKEN * self.config.vlm.answer_tokens

        def compute(picks: Picks) -> np.ndarray:
            episodes = picks.episode.tolist()
            frames = [self.pixels.stored_frames(0, *step) for step in zip(episodes, picks.start.tolist(), strict=True)]
            return np.array(
                [[text.encode()] for text in planning.write(frames, list(map(self._instruction, episodes)))]
            )

        column = self._column("Plans", parts, {"planner": planner} | self._text(parts), (1,), f"S{size}", compute)

        @functools.lru_cache(_EPISODES)
        def of_episode(episode: int) -> list[Plan]:
            memory, found = planning.recollection(), []
            for [text] in column.at(*parts.stored(np.array([episode]))):
                planning.adopt(memory, text.decode(errors="replace"))
                found.append(memory.plan)
            return found

        return (lambda episode, step: of_episode(episode)[step // parts.every]), column.recipe

    @functools.cached_property
    def _fingerprint(self) -> str:
        return hub.fingerprint(self.reader.vlm.folder)

    def _text(self, parts: Parts) -> dict[str, Any]:
        """An episode's id does not cover its instruction, nor a model's fingerprint how it is tokenized."""
        instructions = list(map(self._instruction, parts.episodes.tolist()))
        return {"text": digest(instructions, self.prompts.chat.encode([(64, 64), "a plan"], "{}").ids.tolist())}

    def _column(
        self,
        title: str,
        parts: Parts,
        recipe: dict[str, Any],
        shape: Sequence[int],
        dtype: str,
        compute: Callable[[Picks], np.ndarray],
        before: Callable[[], Any] = lambda: None,
    ) -> Column:
        """Built, with the work shared among the hosts. `before` builds what it is computed from."""
        dataset = self.source.dataset
        recipe = recipe | {"cameras": self._robot.cameras, "main": dataset.camera, "bgr": dataset.bgr_cameras}
        recipe |= {"other": dataset.record.other_camera, "size": self.prompts.size}
        column = Column(parts, recipe | {"compute": resolve_dtype(self.config.dtype)}, tuple(shape), dtype)
        return filled(column, title, compute, before=before)
