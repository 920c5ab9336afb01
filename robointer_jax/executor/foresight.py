"""What an executor is shown of the future. Training and serving both go through here."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float16

from robointer_jax.annotation import TRACE_POINTS
from robointer_jax.control import Controls
from robointer_jax.executor.config import PREDICTION, TRACE, TRUTH, ExecutorConfig
from robointer_jax.plans import Plan
from robointer_jax.world.columns import LatentColumn
from robointer_jax.world.predicting import Predictor
from robointer_jax.world.stored import StoredWorld
from robointer_jax.world.windows import Steering
from visuomotor.backbones.codec import Latents
from visuomotor.data import images
from visuomotor.data.clips import ClipSource
from visuomotor.data.columns import Parts
from visuomotor.errors import UserError

Glimpses = Float16[np.ndarray, "batch frames rows columns channels"]  # The present, and what follows it.


def glimpse_shape(config: ExecutorConfig, world: StoredWorld | None) -> tuple[int, ...]:
    """Also checks that the world model can serve."""
    wanted = config.foresight
    if not world:
        return (TRACE_POINTS, 1, 1, 2) if wanted.shows == TRACE else ()
    model, fault = world.model, ""
    side = model.config.image_size // model.vae.side
    if model.config.history > 1:
        fault = "needs a past, and a policy sees one frame. Fine-tune it with init_from and history=1"
    elif len({source.stride for source in world.sources}) > 1:
        fault = "was trained at several strides. Fine-tune it on this robot with init_from"
    elif wanted.shows == TRUTH and not model.vae.groups:
        fault = "has a VAE that compresses time. foresight.shows=truth needs one of single frames"
    elif wanted.shows == PREDICTION and wanted.steered and not model.config.takes("trace"):
        fault = "was trained without traces. Set foresight.steered to False"
    elif side % wanted.patch:
        fault = f"has latents of {side} x {side}. Set foresight.patch to a divisor of that"
    if fault:
        raise UserError(f"The world model {wanted.world} {fault}.")
    return 1 + model.config.future, side, side, model.vae.channels


class Foresight:
    def __init__(self, config: ExecutorConfig, world: StoredWorld | None) -> None:
        self.config, self.shape = config.foresight, glimpse_shape(config, world)
        self._world = Predictor(world) if world else None

    @property
    def recipe(self) -> dict[str, Any]:
        """Everything besides the plans, the frames and the instructions that the glimpses depend on."""
        world = self._world and [self._world.stored.fingerprint, self._world.stored.record["config"]["sampling"]]
        return {"shows": self.config.shows, "steered": self.config.steered, "world": world}

    def latents(self, parts: Parts) -> LatentColumn | None:
        """Of the present, and for `truth` of the recorded future too."""
        if not (world := self._world):
            return None
        frames = world.model.frames if self.config.shows == TRUTH else 1
        source = ClipSource(parts.source.dataset, world.stored.sources[0].stride, frames)
        return LatentColumn(source, parts.episodes, parts.every, world.codec, world.config.image_size)

    def seen(self, frames: Sequence[images.Image]) -> Latents | None:
        """The present's latents, from the main camera's frames."""
        if not (world := self._world):
            return None
        return world.codec.encode(np.array([[images.resize(frame, world.config.image_size)] for frame in frames]))

    def __call__(
        self, latents: Latents | None, instructions: Sequence[str], plans: Sequence[Plan | None], seeds: Sequence[int]
    ) -> Glimpses:
        traces = [plan.get("trace") if plan and self.config.reads_trace else None for plan in plans]
        if not self._world or latents is None:
            found = [np.zeros((TRACE_POINTS, 2)) if trace is None else 4 * trace - 2 for trace in traces]
            return np.array(found, np.float16).reshape(-1, *self.shape)
        if self.config.shows == TRUTH:
            return latents
        stride = self._world.stored.sources[0].stride
        controls = (None if trace is None else Controls(np.zeros((0, 0, 2)), trace) for trace in traces)
        return next(self._world.roll(latents, instructions, [Steering(stride, None, one) for one in controls], seeds))
