"""A trained world model's predictions, a window at a time, for batches of scenes."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from robointer_jax.world import windows
from robointer_jax.world.config import SamplingConfig
from robointer_jax.world.stored import TEXT, VAE, StoredWorld
from robointer_jax.world.windows import Steering
from visuomotor.backbones.codec import Clips, Codec, Latents
from visuomotor.backbones.wan import PATCH
from visuomotor.errors import UserError
from visuomotor.nn.calls import in_calls
from visuomotor.nn.precision import resolve_dtype
from visuomotor.train.compilation import use_compilation_cache
from visuomotor.train.mesh import for_inference, local_mesh

_TOKENS_PER_CALL = 4096


class Predictor:
    """The weights and each window's tokens are split over this host's devices."""

    def __init__(self, stored: StoredWorld, codec: Codec | None = None) -> None:
        """`codec` is the same VAE's, if one is already loaded."""
        use_compilation_cache()
        self.stored, self.model, self.config = stored, stored.model, stored.model.config
        self.codec = codec or Codec(stored.folder / VAE, self.config.dtype)
        self._text = windows.text_states(self.config, stored.folder / TEXT)
        self._sampler = functools.cache(self._compiled)

    def _compiled(self, sampling: SamplingConfig) -> Any:
        config = dataclasses.replace(self.config, sampling=sampling)
        return jax.jit(dataclasses.replace(self.model, config=config).sample)

    @functools.cached_property
    def _params(self) -> Any:
        return for_inference(self.stored.weights(), resolve_dtype(self.config.dtype))

    def roll(
        self,
        history: Latents,
        instructions: Sequence[str],
        steerings: Sequence[Steering],
        seeds: Sequence[int],
        sampling: SamplingConfig | None = None,
        has_history: bool = True,
    ) -> Iterator[Latents]:
        """Whole windows, without end. Each one's history is the end of the one before."""
        model, config, count, text = self.model, self.config, len(history), self._text(instructions)
        sample, params = self._sampler(sampling or config.sampling), self._params
        tokens = (config.history + config.future) * history[0, 0, ..., 0].size // PATCH**2
        size = min(max(_TOKENS_PER_CALL // tokens, 1), 1 << (count - 1).bit_length())

        def predict(rows: np.ndarray) -> np.ndarray:
            own = [steerings[row].after(number * model.ahead) for row in rows]
            batch = windows.conditions(model, history[rows], text[rows], own)
            batch["given"].history[:] = has_history or number > 0
            batch["seed"] = np.array([[seeds[row], number] for row in rows], np.uint32)
            if model.encodes_controls:
                batch["control"] = self.codec.encode(batch["control"])
            with jax.set_mesh(local_mesh()):
                return np.asarray(sample(params, batch), np.float16)

        number = 0
        while True:
            if not np.isfinite(window := np.hstack([history, in_calls(predict, size, np.arange(count))])).all():
                raise UserError("The prediction is not finite. Lower the guidance, or restore the model's weights.")
            yield window
            if model.vae.groups:
                history = window[:, -config.history :]
            else:  # Its first latent frame is of another kind than the rest.
                history = self.codec.encode(self.codec.decode(window)[:, model.ahead :])
            number += 1

    def film(self, window: Latents, frames: slice = slice(None)) -> Clips:
        """Those of a window's predicted frames."""
        if self.model.vae.groups:
            return self.codec.decode(window[:, self.config.history :][:, frames])
        return self.codec.decode(window)[:, -self.model.ahead :][:, frames]
