"""A trained tokenizer, for use on frames."""

import dataclasses
import functools
import logging
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, Float32, UInt8

from terra_jax.config import FRAMES, TerraConfig
from terra_jax.model import Params, Terra
from terra_jax.shapes import build_model
from visuomotor.backbones import hub
from visuomotor.backbones.extractor import FeatureExtractor
from visuomotor.backbones.features import load_extractor
from visuomotor.data import images
from visuomotor.errors import UserError
from visuomotor.settings import validate
from visuomotor.storage import PathLike
from visuomotor.train.compilation import use_compilation_cache
from visuomotor.train.run_folder import Run, Span, open_run

log = logging.getLogger(__name__)

_CLIPS_PER_CALL = 32
_encode = jax.jit(Terra.encode, static_argnums=0)
_decode = jax.jit(Terra.decode, static_argnums=0)


@dataclasses.dataclass(frozen=True)
class Weights:
    """A model with its parameters, over any number of clips' features."""

    model: Terra
    params: Params
    sigma: float

    @classmethod
    def restore(cls, model: Terra, run: Run, span: Span) -> "Weights":
        params, state = run.model(span)
        return cls(model, params, float(state["sigma"]))

    def encode(
        self, features: Float[np.ndarray, "clips frames cells channels"]
    ) -> Float32[np.ndarray, "clips tokens dim"]:
        return _in_calls(functools.partial(_encode, self.model, self.params["tokenizer"], sigma=self.sigma), features)

    def decode(
        self, starts: Float[np.ndarray, "clips cells channels"], latents: Float[np.ndarray, "clips tokens dim"]
    ) -> Float32[np.ndarray, "clips increments cells channels"]:
        return _in_calls(functools.partial(_decode, self.model, self.params["decoder"]), starts, latents)


def _in_calls(function: Callable[..., jax.Array], *arrays: np.ndarray) -> np.ndarray:
    """Pads to one of two batch sizes, so that no other is compiled."""
    count, results = len(arrays[0]), []
    size = 1 if count == 1 else _CLIPS_PER_CALL
    for start in range(0, count, size):
        rows = np.minimum(np.arange(start, start + size), count - 1)
        results.append(function(*(array[rows] for array in arrays)))
    return np.concatenate(results)[:count]


@dataclasses.dataclass(frozen=True, repr=False)
class LatentActionTokenizer:
    weights: Weights
    extractor: FeatureExtractor
    strides: dict[str, int]  # Steps between a clip's frames, in each source that it was trained on.
    step: int

    def encode(self, clips: UInt8[np.ndarray, "clips 5 height width 3"]) -> Float32[np.ndarray, "clips tokens dim"]:
        """The latent action of each RGB clip, of any size, after the same preprocessing as in training."""
        clips = np.asarray(clips)
        if clips.dtype != np.uint8 or clips.ndim != 5 or clips.shape[1::3] != (FRAMES, 3) or 0 in clips.shape[1:]:
            raise UserError(
                f"Clips must be uint8 RGB of shape [clips, {FRAMES}, height, width, 3], but these are {clips.dtype} of "
                f"shape {list(clips.shape)}."
            )
        shape = self.weights.model.config
        latents = np.empty((len(clips), shape.latent_tokens, shape.latent_dim), np.float32)
        for start in range(0, len(clips), 8 * _CLIPS_PER_CALL):
            chunk = slice(start, start + 8 * _CLIPS_PER_CALL)
            frames = np.array([[images.resize(frame, self.extractor.size) for frame in clip] for clip in clips[chunk]])
            latents[chunk] = self.weights.encode(self.extractor(frames))
        return latents


def open_model(run: Run) -> tuple[TerraConfig, FeatureExtractor]:
    config = validate(TerraConfig, run.record["config"])
    run.latest()  # Says so if the run has not got far enough.
    use_compilation_cache()
    return config, load_extractor(hub.local_model(run.backbone), config.features, config.dtype)


def load(workdir: PathLike) -> LatentActionTokenizer:
    """The latest weights of a run. Only the run folder is needed, on any devices."""
    run = open_run(workdir)
    config, extractor = open_model(run)
    span, step = run.latest()
    if note := run.unfinished():
        log.warning(f"{run.path}: {note}")
    trained_on: Any = zip(run.record["data"], run.record["inputs"]["data"].values(), strict=True)
    strides = {place["name"]: source["stride"] for place, source in trained_on}
    weights = Weights.restore(build_model(config, extractor.channels), run, span)
    return LatentActionTokenizer(weights, extractor, strides, step)
