"""A trained world model, for use on images."""

import dataclasses
import itertools
import logging
from collections.abc import Iterator
from typing import Any

import numpy as np
from jaxtyping import Float, UInt8

from robointer_jax.control import Controls
from robointer_jax.world import stored
from robointer_jax.world.columns import thinned
from robointer_jax.world.config import SamplingConfig
from robointer_jax.world.predicting import Predictor
from robointer_jax.world.windows import Steering
from visuomotor.backbones.codec import require_multiple
from visuomotor.data import images
from visuomotor.data.images import MAX_SIDE, Image
from visuomotor.errors import UserError
from visuomotor.settings import validate
from visuomotor.storage import PathLike

log = logging.getLogger(__name__)

MAX_FRAMES = 10_000  # Of one prediction.


class World:
    """It predicts a frame of `size` x `size` for every `stride` steps of the robot, `window` frames at a time."""

    def __init__(self, model: stored.StoredWorld, source: str = "") -> None:
        if model.run and (note := model.run.unfinished()):
            log.warning(f"{model.run.path}: {note}")
        self.predictor, sources = Predictor(model), {one.name: one for one in model.sources}
        if source and source not in sources:
            raise UserError(f"The model has no source named '{source}'. It has: {', '.join(sources)}.")
        self.source, self._is_chosen = sources.get(source, model.sources[0]), bool(source) or len(sources) == 1
        if not self._is_chosen and len({one.stride for one in sources.values()}) > 1:
            raise self._which("Its sources have different strides")
        self.config, self.stride, self.size = model.model.config, self.source.stride, model.model.config.image_size
        self.window, self.past = model.model.ahead, model.model.frames - model.model.ahead

    def imagine(self, frames: UInt8[np.ndarray, "*past height width 3"] | None, *given: Any, **more: Any) -> np.ndarray:
        """All of `stream`'s frames, as uint8 [length, size, size, 3]."""
        return np.stack(list(self.stream(frames, *given, **more)))

    def stream(
        self,
        frames: UInt8[np.ndarray, "*past height width 3"] | None,
        instruction: str = "",
        *,
        trace: Float[np.ndarray, "steps+1 2"] | None = None,
        points: Float[np.ndarray, "steps+1 points 2"] | None = None,
        actions: Float[np.ndarray, "steps dim"] | None = None,
        length: int | None = None,
        seed: int = 0,
        **sampling: Any,
    ) -> Iterator[Image]:
        """The frames that follow, as they are made.

        Args:
            frames: The present, or the past up to it at the model's stride. The first repeats if there are too few.
            instruction: What the robot is doing.
            trace: The gripper now and after each step, as x and y in fractions of the image. NaN is unknown.
            points: Likewise, points on the objects.
            actions: One for each step, as an episode's `standard_actions` are.
            length: How many frames to predict. By default, as many as are steered, or else one window.
            seed: Of the noise.
            **sampling: `steps` and `guidance`, in place of the run's.
        """
        steering, length = self.steering(trace, points, actions, length)
        chosen = validate(SamplingConfig, dataclasses.asdict(self.config.sampling) | sampling)
        dataclasses.replace(self.config, sampling=chosen)  # Checks that it can be guided.
        if not isinstance(instruction, str) or not isinstance(seed, int | np.integer) or not 0 <= seed < 2**31:
            raise UserError("The instruction must be text, and the seed a whole number from 0 to 2**31 - 1.")
        history = self.predictor.codec.encode(self._history(frames)[None])
        rolled = self.predictor.roll(history, [instruction], [steering], [seed], chosen, frames is not None)
        return itertools.islice((frame for window in rolled for frame in self.predictor.film(window)[0]), length)

    def steering(self, trace: Any, points: Any, actions: Any, length: int | None) -> tuple[Steering, int]:
        """Checked, with the number of frames."""
        given = {"trace": trace, "points": points, "actions": actions}
        arrays = {name: self._checked(name, values) for name, values in given.items() if values is not None}
        pace, stride = self.predictor.model.vae.pace, self.stride
        if length is not None:
            if not isinstance(length, int | np.integer):
                raise UserError(f"The number of frames must be a whole number, not {length!r}.")
            require_multiple("The number of frames", length, pace, pace, f"the VAE makes {pace} at a time")
        for name, values in arrays.items():
            now = int(name != "actions")
            reason = f"it needs {'one for the present and ' * now}{stride} for each frame"
            if length is None:
                require_multiple(f"The length of the {name}", len(values), pace * stride, pace * stride + now, reason)
                length = (len(values) - now) // stride
            elif len(values) != (wanted := length * stride + now):
                raise UserError(f"The length of the {name} is {len(values)}, and {reason}: {wanted} for {length}.")
        if (length := length or self.window) > MAX_FRAMES:
            raise UserError(f"{length:,} frames were asked for, and the limit is {MAX_FRAMES:,}.")
        controls = Controls(arrays.get("points", np.zeros((0, 0, 2))), arrays.get("trace", np.zeros((0, 2))))
        moves = self.source.scale.normalize(arrays["actions"]) if "actions" in arrays else None
        return Steering(stride, moves, thinned(controls)), length

    def _checked(self, name: str, values: Any) -> np.ndarray:
        width = len(self.source.scale.low) if name == "actions" else 2
        if not self.config.takes(name) or not width:
            raise UserError(f"This model was trained without {name}. Leave that out, or train one with it.")
        if name == "actions" and not self._is_chosen:
            raise self._which("Actions are scaled by their robot's range")
        shape = f"[steps, {'points, ' * (name == 'points')}{width}]"
        try:
            array = np.asarray(values, np.float64)
        except (TypeError, ValueError) as error:
            raise UserError(f"The {name} must be numbers of shape {shape}: {error}") from error
        if array.ndim != 2 + (name == "points") or array.shape[-1] != width:
            raise UserError(f"The {name} must have the shape {shape}, not {list(array.shape)}.")
        if name != "actions":
            require_inside(array, name)
        elif not np.isfinite(array).all():
            raise UserError(f"The action of step {np.isfinite(array).all(1).argmin()} is NaN or infinite.")
        return array

    def _history(self, frames: Any) -> np.ndarray:
        if frames is None:
            if not self.config.dropout.history:
                raise UserError("This model has always seen a past. Give a frame, or train one with dropout.history.")
            return np.zeros((self.past, self.size, self.size, 3), np.uint8)
        clip = np.asarray(frames)
        clip = clip[None] if clip.ndim == 3 else clip
        if (
            clip.dtype != np.uint8
            or clip.shape[3:] != (3,)
            or not 0 < min(clip.shape) <= max(clip.shape[1:]) <= MAX_SIDE
        ):
            raise UserError(
                f"The frames must be uint8 of shape [height, width, 3] or [frames, height, width, 3], with sides up to "
                f"{MAX_SIDE}, but they are {clip.dtype} of shape {list(np.shape(frames))}."
            )
        last = np.arange(len(clip) - self.past, len(clip)).clip(0)
        return np.stack([images.resize(np.ascontiguousarray(clip[number]), self.size) for number in last])

    def _which(self, reason: str) -> UserError:
        names = ", ".join(one.name for one in self.predictor.stored.sources)
        return UserError(f"{reason}. Say which source this is, with --source or source=. The model has: {names}.")


def require_inside(points: np.ndarray, name: str) -> None:
    if (outside := ((points < 0) | (points > 1)).any(-1)).any():
        (x, y), place = (point := points[outside][0]), np.argwhere(outside)[0, 0]
        raise UserError(
            f"Point {place} of the {name}, {x:g},{y:g}, lies outside the image, whose x and y are fractions from 0 to "
            "1. The nearest valid point is {:g},{:g}.".format(*point.clip(0, 1))
        )


def load_world(name: PathLike, source: str = "") -> World:
    """A world model's run folder, or its export by folder or hub name. `source` is the robot, if it knows several."""
    return World(stored.open_world(name), source)
