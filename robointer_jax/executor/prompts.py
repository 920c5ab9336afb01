"""What each form shows its VLM. Training and serving both go through here."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool

from robointer_jax import plans
from robointer_jax.executor.config import EC_E2E, IM_MODULAR, TE_MODULAR, ExecutorConfig
from visuomotor.backbones.chat import Chat, Encoded, Frame, Part, frame_of
from visuomotor.backbones.speaker import require_room
from visuomotor.backbones.vlm import Prompt
from visuomotor.backbones.vlm_views import lanczos
from visuomotor.data.images import Image
from visuomotor.errors import UserError

_REMEDY = "Raise vlm.max_tokens and vlm.answer_tokens, or shorten it."


class Scene(NamedTuple):
    cameras: int  # How many the robot has.
    instruction: str
    plan: plans.Plan | None = None
    frames: Sequence[Image] = ()  # Resized, if they are needed.


class Prompts:
    """It also serves as a policy's senses, whose text stays as it is."""

    usual = None

    def __init__(self, config: ExecutorConfig, chat: Chat) -> None:
        self.config, self.chat, self.vlm, self.size = config, chat, chat.shape, config.vlm.image_size

    def resize(self, image: Image) -> Image:
        return lanczos(image, (self.size, self.size))

    def text(self, instructions: Sequence[str], *_: object) -> Sequence[str]:
        return instructions

    def frame(self, cameras: int, instructions: Sequence[str]) -> Frame:
        """With room for any of the instructions and a plan of `answer_tokens`."""
        rows = [self._encoded(Scene(cameras, instruction), "") for instruction in instructions]
        longest = max(rows, key=lambda row: len(row.ids))
        room = self.config.vlm.answer_tokens * (self.config.form in (EC_E2E, TE_MODULAR))
        return frame_of(self.vlm, [longest._replace(ids=np.pad(longest.ids, (0, room)))])

    def encode(self, scene: Scene) -> Encoded:
        text = plans.written(scene.plan, self.config.plan) if scene.plan else ""
        if scene.plan and not self.fits(scene.plan):
            raise UserError(f"The plan {text[:200]} has over {self.config.vlm.answer_tokens} tokens. {_REMEDY}")
        return self._encoded(scene, text)

    def fits(self, plan: plans.Plan) -> bool:
        is_read = self.config.form in (EC_E2E, TE_MODULAR)
        tokens = self.chat.words(f" {plans.written(plan, self.config.plan)}") if is_read else []
        return len(tokens) < self.config.vlm.answer_tokens

    def batch(self, scenes: Sequence[Scene], rows: Sequence[Encoded], frame: Frame | None = None) -> Prompt:
        """The tiles have no pixels unless the scenes have frames."""
        images = [[*scene.frames, *self.drawings(scene)] for scene in scenes]
        return self.chat.batch(rows, images if any(images) else None, frame)

    def drawings(self, scene: Scene) -> list[Image]:
        """Of the config's fields alone, rounded as a planner's are."""
        if self.config.form != IM_MODULAR or not scene.plan or not len(scene.frames):
            return []
        plan = plans.parsed(plans.written(scene.plan, self.config.plan), self.config.plan)
        return [plans.drawn(scene.frames[0], plan or {})]

    def visible(
        self, scenes: Sequence[Scene], rows: Sequence[Encoded], tokens: int
    ) -> Bool[np.ndarray, "batch tokens"]:
        """Which states the Q-Former reads. The decoder is causal, so those of a plan's first fields know no others."""
        visible = np.zeros((len(rows), tokens), bool)
        for own, scene, row in zip(visible, scenes, rows, strict=True):
            own[tokens - len(row.ids) :][: self._tokens_read(scene, row)] = True
        return visible

    def _tokens_read(self, scene: Scene, row: Encoded) -> int:
        config = self.config
        if not config.fields_read or not scene.plan:
            return len(row.ids)
        fewer = dataclasses.replace(config.plan, fields=",".join(config.plan.names[: config.fields_read]))
        ids = self._encoded(scene, plans.written(scene.plan, fewer).removesuffix("}")).ids[: len(row.ids)]
        return int(np.argmin(ids == row.ids[: len(ids)]))

    def _encoded(self, scene: Scene, plan: str) -> Encoded:
        form, question = self.config.form, plans.question(scene.instruction)
        pictures = [(self.size, self.size)] * (scene.cameras + (form == IM_MODULAR))
        parts: list[Part] = [*pictures, f"{question} {plan}" if form == TE_MODULAR else question]
        encoded = self.chat.encode(parts, plan if form == EC_E2E else None)
        room = min(self.config.vlm.max_tokens, self.vlm.context)
        require_room(encoded, room, f"The prompt for {scene.instruction[:80]!r}", _REMEDY)
        return encoded
