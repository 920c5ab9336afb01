"""A VLM's states for scenes, as an executor reads them outside a training step."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Float16

from robointer_jax.executor.config import ExecutorConfig
from robointer_jax.executor.model import states_of
from robointer_jax.executor.prompts import Prompts, Scene
from visuomotor.backbones.chat import Chat, Frame
from visuomotor.backbones.pretrained import Pretrained
from visuomotor.backbones.speaker import Speaker
from visuomotor.backbones.vlm import Prompt, Vlm
from visuomotor.data.images import Image
from visuomotor.nn.calls import in_calls

Patches = Float16[np.ndarray, "batch tiles rows columns channels"]
_MOST_ROWS = 8


class Reader:
    """What passes between the tower, the decoder and the head is rounded as a column rounds it."""

    def __init__(self, config: ExecutorConfig, vlm: Pretrained) -> None:
        self.config, self.vlm, self.prompts = config, vlm, Prompts(config, Chat(vlm, config.vlm.image_size))

    @functools.cached_property
    def speaker(self) -> Speaker:
        return Speaker(self.vlm, self.config.vlm.image_size, self.config.dtype)

    def see(self, prompt: Prompt, tiles: slice = slice(None)) -> Patches:
        see = functools.partial(_see, self.speaker.model, self.speaker.params)
        return _in_calls(see, prompt.tiles[:, tiles], prompt.extents[:, tiles])

    def read(self, prompt: Prompt, patches: Patches | None = None) -> Float16[np.ndarray, "batch tokens width"]:
        """`patches` are those of each row's first tiles, if they are at hand."""
        parts = [] if patches is None else [patches]
        if (known := sum(part.shape[1] for part in parts)) < prompt.extents.shape[1]:
            parts.append(self.see(prompt, slice(known, None)))
        read = functools.partial(_read, self.speaker.model, self.config.head.layer, self.speaker.params)
        blank = prompt._replace(tiles=prompt.tiles[:, :, :0])
        return _in_calls(read, *blank, *([np.hstack(parts)] if parts else []))

    def __call__(self, scenes: Sequence[Scene], frame: Frame | None = None) -> dict[str, Any]:
        rows = list(map(self.prompts.encode, scenes))
        prompt = self.prompts.batch(scenes, rows, frame)
        return {"states": self.read(prompt), "visible": self.prompts.visible(scenes, rows, prompt.ids.shape[1])}

    def own_plans(self, questions: Sequence[Sequence[str | Image]]) -> list[str]:
        return [answer.text.strip() for answer in self.speaker.answer(questions, self.config.vlm.answer_tokens)]


def _in_calls(function: Any, *arrays: Any) -> Any:
    return in_calls(function, min(_MOST_ROWS, 1 << (len(arrays[0]) - 1).bit_length()), *arrays)


@functools.partial(jax.jit, static_argnums=0)
def _see(model: Vlm, params: Any, tiles: jax.Array, extents: jax.Array) -> jax.Array:
    patches: Any = model.apply({"params": params}, tiles, extents, method=Vlm.see)
    return patches.astype(np.float16)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _read(model: Vlm, layer: int, params: Any, *arrays: Any) -> jax.Array:
    patches = arrays[5].astype(np.float32) if arrays[5:] else None
    trace: Any = model.apply({"params": params}, Prompt(*arrays[:5]), patches=patches, method=Vlm.trace)
    return states_of(trace, layer).astype(np.float16)
