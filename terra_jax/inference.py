"""A trained tokenizer, for use on frames."""

import dataclasses
import functools
import logging
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import Float32, Int32, UInt8, UInt64

from terra_jax.export import read_tokenizer, write_tokenizer
from terra_jax.interface import Encoding
from terra_jax.systems import AnyConfig, build_model, read_config
from terra_jax.weights import CLIPS_PER_CALL, Weights
from visuomotor.backbones import hub
from visuomotor.backbones.dinov2_import import read_shape
from visuomotor.backbones.extractor import FeatureExtractor
from visuomotor.backbones.features import load_extractor
from visuomotor.backbones.hub import new_folder
from visuomotor.data import images
from visuomotor.errors import UserError
from visuomotor.files import digest
from visuomotor.storage import PathLike, any_path
from visuomotor.train.compilation import use_compilation_cache
from visuomotor.train.fit import as_described
from visuomotor.train.run_folder import Run, Span, find_trained, open_run

log = logging.getLogger(__name__)

Clips = UInt8[np.ndarray, "clips frames height width 3"]


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class LatentActionTokenizer:
    config: AnyConfig
    weights: Weights
    backbone: Path
    sources: dict[str, Any]  # What identifies each source that it was trained on, by name.
    trained_ids: UInt64[np.ndarray, " episodes"]
    step: int

    @property
    def frames(self) -> int:
        return self.weights.model.frames

    @property
    def codebook_size(self) -> int:
        """0 if the latents are continuous."""
        return self.weights.model.entries

    @property
    def strides(self) -> dict[str, int]:
        """Steps between a clip's frames, in each source that it was trained on."""
        return {name: source["stride"] for name, source in self.sources.items()}

    @functools.cached_property
    def extractor(self) -> FeatureExtractor:
        return load_extractor(hub.local_model(self.backbone), self.config.features, self.config.dtype)

    @functools.cached_property
    def backbone_fingerprint(self) -> str:
        return hub.fingerprint(hub.local_model(self.backbone))

    @functools.cached_property
    def fingerprint(self) -> str:
        values = (np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(self.weights.variables))
        return digest(self.config.system, self.config.model.heads, *values)

    @functools.cached_property
    def label_shape(self) -> tuple[int, ...]:
        """Of one clip's codes if it has them, and otherwise of its latents."""
        clips = jax.ShapeDtypeStruct((1, self.frames, *self.extractor.feature_shape), np.float16)
        encoding = jax.eval_shape(self.weights.model.infer, self.weights.variables, clips)
        return (encoding.codes if self.codebook_size else encoding.latents).shape[1:]

    def encode(self, clips: Clips) -> Float32[np.ndarray, "clips tokens dim"]:
        """The latent action of each RGB clip, of any size, after the same preprocessing as in training."""
        return self._infer(clips).latents

    def codes(self, clips: Clips) -> Int32[np.ndarray, "clips tokens"]:
        """The codebook entries that `encode` returns, by number."""
        if not self.codebook_size:
            raise UserError("TERRA's latents are continuous, so they have no codes. Use encode().")
        return self._infer(clips).codes

    def export(self, folder: PathLike) -> Path:
        """Writes the weights and the backbone as safetensors, into a new folder that `load` opens."""
        with new_folder(target := any_path(folder)) as draft:
            hub.copy_model(self.backbone, draft / "backbone")
            about = {"step": self.step, "sources": self.sources}
            write_tokenizer(draft, self.config, self.weights.variables, about, self.trained_ids)
        return target

    def _infer(self, clips: Clips) -> Encoding:
        clips, size, most = self._checked(clips), self.extractor.size, 8 * CLIPS_PER_CALL

        def infer(some: Clips) -> Encoding:
            frames = np.array([[images.resize(frame, size) for frame in clip] for clip in some])
            return self.weights.encode(self.extractor(frames))

        if not len(clips):
            return Encoding(*(part[:0] for part in infer(np.zeros((1, *clips.shape[1:]), np.uint8))))
        parts = [infer(clips[start : start + most]) for start in range(0, len(clips), most)]
        return Encoding(*map(np.concatenate, zip(*parts, strict=True)))

    def _checked(self, clips: Clips) -> Clips:
        """A tokenizer of pairs also takes TERRA's five frames, and looks at the first and the last."""
        lengths = sorted({self.frames, 5})
        wanted = f"Clips must be uint8 RGB of shape [clips, {' or '.join(map(str, lengths))}, height, width, 3]"
        try:
            clips = np.asarray(clips)
        except ValueError as error:
            raise UserError(f"{wanted}, but these differ from each other in shape.") from error
        is_shaped = clips.ndim == 5 and clips.shape[1] in lengths and clips.shape[4] == 3 and all(clips.shape[1:])
        if clips.dtype != np.uint8 or not is_shaped:
            raise UserError(f"{wanted}, but these are {clips.dtype} of shape {list(clips.shape)}.")
        return clips[:, :: (clips.shape[1] - 1) // (self.frames - 1)]


def load(name: PathLike) -> LatentActionTokenizer:
    """A run's latest weights, or an exported tokenizer from a folder or the hub. Nothing else is needed."""
    if (folder := find_trained(name)).joinpath("run.json").exists():
        run = open_run(folder)
        if note := run.unfinished():
            log.warning(f"{run.path}: {note}")
        tokenizer = of_run(run)
    else:
        use_compilation_cache()
        config, weights, record, ids = read_tokenizer(folder)
        tokenizer = LatentActionTokenizer(config, weights, folder / "backbone", record["sources"], ids, record["step"])
    _ = tokenizer.extractor  # Read now, so that encoding no longer needs the folder.
    return tokenizer


def export_weights(name: PathLike, folder: PathLike) -> Path:
    return load(name).export(folder)


def of_run(run: Run, span: Span | None = None) -> LatentActionTokenizer:
    """With the weights of its latest stage, or of the one given."""
    config, span = read_config(run.record["config"]), span or run.latest()[0]
    if span.name == "irrelevant":
        raise UserError(f"{run.path} is still in UniVLA's first stage, which has no task codes. Finish its training.")
    use_compilation_cache()
    model = build_model(config, read_shape(run.backbone).width)
    wanted = jax.eval_shape(model.untrained, jax.random.key(0))
    weights = Weights(model, as_described(run, model.variables(*run.model(span)), wanted))
    sources = zip((place["name"] for place in run.record["data"]), run.record["inputs"]["data"].values(), strict=True)
    return LatentActionTokenizer(
        config, weights, run.backbone, dict(sources), run.trained_ids(), run.saved_steps()[span]
    )
