"""A window's conditions as the model takes them. Training and prediction both go through here."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Float16

from robointer_jax.control import Controls, control_video
from robointer_jax.settings import Perturbation
from robointer_jax.world.conditions import Given
from robointer_jax.world.config import WorldConfig
from robointer_jax.world.model import Batch, WorldModel
from visuomotor.backbones.text import TextEncoder
from visuomotor.data.clips import Picks
from visuomotor.policy.chunks import Chunks

Actions = Float[np.ndarray, "steps width"]
TextStates = Callable[[Sequence[str]], Float16[np.ndarray, "texts tokens width"]]


class Steering(NamedTuple):
    """What happens from the present on, step by step. Either may end before the prediction does."""

    stride: int
    actions: Actions | None = None  # Normalised.
    controls: Controls | None = None  # Their first step is the present.
    perturbation: Perturbation | None = None
    seed: Sequence[int] = (0,)  # Of the perturbation.

    def after(self, frames: int) -> "Steering":
        steps = frames * self.stride
        actions, controls = None if self.actions is None else self.actions[steps:], self.controls
        controls = controls and Controls(controls.points[steps:], controls.path[steps:])
        return self._replace(actions=actions, controls=controls, seed=(*self.seed, frames))


def text_states(config: WorldConfig, folder: Path) -> TextStates:
    """Padded with zeros, as Wan's are. An empty instruction is all zeros, which stands for none."""
    encoder = functools.cache(lambda: TextEncoder(folder, config.text.tokens, config.dtype, split=True))

    def states(texts: Sequence[str]) -> np.ndarray:
        texts = [" ".join(text.split()) for text in texts]
        found, mask = encoder()(texts)
        return np.where((mask & np.array(list(map(bool, texts)))[:, None])[..., None], found, 0)

    return states


def recorded_actions(chunks: Chunks, picks: Picks, steps: int) -> list[Actions | None]:
    actions, mask = (part[:, :steps] for part in chunks(picks))
    return [own if seen.any() else None for own, seen in zip(actions, mask, strict=True)]


def conditions(model: WorldModel, history: np.ndarray, text: np.ndarray, steerings: Sequence[Steering]) -> Batch:
    """What the config's `conditions` leave out is not given."""
    config, rows = model.config, len(steerings)
    actions, has_actions = np.zeros((rows, model.ahead, model.action_width), np.float32), np.zeros(rows, bool)
    for row, (stride, own, *_) in enumerate(steerings if config.takes("actions") else ()):
        if own is not None and len(own := own[: model.ahead * stride]):
            # Each frame's mean, so that sources with other strides fit the same layer.
            actions[row, : len(own) // stride, : own.shape[1]] = own.reshape(-1, stride, own.shape[1]).mean(1)
            has_actions[row] = True
    batch = {"history": history, "text": text, "actions": actions.reshape(rows, config.future, -1)}
    has_control = np.zeros(rows, bool)
    if config.reads_annotations:
        batch["control"] = np.zeros((rows, model.frames, config.image_size, config.image_size, 3), np.uint8)
        for row, steering in enumerate(steerings):
            batch["control"][row, -1 - model.ahead :] = video = drawn(model, steering, config.image_size)
            has_control[row] = video[1:, ..., ::2].any()  # Green is only a trail.
    has_text = text.any((1, 2)) & config.takes("text")
    return batch | {"given": Given(np.ones(rows, bool), has_text, has_actions, has_control)}  # type: ignore[arg-type]


def drawn(model: WorldModel, steering: Steering, size: int | tuple[int, int]) -> np.ndarray:
    """The control video of the present and of a window's future."""
    steps = model.ahead * steering.stride + 1

    def fitted(values: np.ndarray, condition: str) -> np.ndarray:
        values = values[: steps * model.config.takes(condition)]
        return np.pad(values, [(0, steps - len(values)), *[(0, 0)] * (values.ndim - 1)], constant_values=np.nan)

    points, path = steering.controls or Controls(np.zeros((0, 0, 2)), np.zeros((0, 2)))
    controls = Controls(fitted(points, "points"), fitted(path, "trace"))
    return control_video(controls, range(0, steps, steering.stride), size, steering.perturbation, steering.seed)
