"""Instructions as the token states of a frozen T5 encoder."""

import logging
import threading
from collections.abc import Sequence
from pathlib import Path

import cachetools
import jax
import numpy as np
from jaxtyping import Bool, Float16

from visuomotor.backbones.t5 import T5Encoder
from visuomotor.backbones.t5_import import load_t5, vocabulary_of
from visuomotor.backbones.vocabulary import read_vocabulary
from visuomotor.nn.precision import resolve_dtype
from visuomotor.train.mesh import for_inference

log = logging.getLogger(__name__)

_TEXTS_PER_CALL = 8
_CACHE_BYTES = 2**28


class TextEncoder:
    """Safe to call from any thread. Recent texts are remembered, since a dataset repeats its instructions."""

    def __init__(self, folder: Path, tokens: int, dtype: str = "auto", split: bool = False) -> None:
        """`split` shares a large encoder among this host's devices, on which no training step may then be running."""
        shape, params = load_t5(folder)
        model = T5Encoder(shape, resolve_dtype(dtype))
        self.width = shape.width
        self._params = for_inference(params, model.dtype) if split else jax.device_put(params, jax.local_devices()[0])
        self._encode = jax.jit(lambda params, *text: model.bind({"params": params})(*text).astype("float16"))
        self._vocabulary = read_vocabulary(vocabulary_of(folder))
        self._vocabulary.enable_truncation(tokens)
        self._vocabulary.enable_padding(length=tokens)
        self._known: cachetools.LRUCache = cachetools.LRUCache(_CACHE_BYTES // (2 * tokens * shape.width))
        self._lock, self._has_warned = threading.Lock(), False

    def __call__(
        self, texts: Sequence[str]
    ) -> tuple[Float16[np.ndarray, "texts tokens width"], Bool[np.ndarray, "texts tokens"]]:
        """The states, and which of them are not padding."""
        with self._lock:
            found = {text: self._known[text] for text in texts if text in self._known}
            new = [text for text in dict.fromkeys(texts) if text not in found]
            for begin in range(0, len(new), _TEXTS_PER_CALL):
                some = new[begin : begin + _TEXTS_PER_CALL]
                found |= zip(some, self._states(some), strict=False)
            self._known.update(found)
        states, masks = zip(*(found[text] for text in texts), strict=True)
        return np.stack(states), np.stack(masks)

    def _states(self, texts: list[str]) -> list[tuple[np.ndarray, np.ndarray]]:
        encodings = [self._vocabulary.encode(text) for text in texts + [""] * (_TEXTS_PER_CALL - len(texts))]
        for text, encoding in zip(texts, encodings, strict=False):
            if encoding.overflowing and not self._has_warned:
                self._has_warned = True
                log.warning(f"Instructions such as {text[:120]!r} are cut to text.tokens, {len(encoding)}.")
        masks = np.array([encoding.attention_mask for encoding in encodings], bool)
        states = self._encode(self._params, np.array([encoding.ids for encoding in encodings]), masks)
        return [(state.copy(), mask) for state, mask in zip(np.asarray(states), masks, strict=True)]
