"""Runs frozen DINOv2 over any number of frames, on all local devices."""

from __future__ import annotations

import copy
import functools
import itertools
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from visuomotor.backbones.tower import TowerShape, VisionTower
from visuomotor.errors import UserError
from visuomotor.nn.precision import resolve_dtype

if TYPE_CHECKING:
    from jaxtyping import Float16, UInt8

# A CPU is fastest while a call's activations stay in its cache; an accelerator needs large calls.
_TOKENS_PER_CALL = {"cpu": 512}
_ACCELERATOR_TOKENS_PER_CALL = 16_384
_CALLS_IN_FLIGHT = 4  # Per device: one call's serial stretches overlap with the others' products.


@functools.partial(jax.jit, static_argnums=(0, 1))
def _pool(model: VisionTower, grid: int, params: Any, frames: Any) -> Any:
    return model.bind({"params": params}).pooled(frames, grid).astype("float16")


class FeatureExtractor:
    """Pooled features of size x size frames. One program is compiled, whatever the number of frames."""

    def __init__(self, shape: TowerShape, params: Any, size: int, grid: int, dtype: str = "auto") -> None:
        if size % shape.patch or size < grid * shape.patch:
            raise UserError(
                f"features.image_size is {size}. Set it to a multiple of the backbone's {shape.patch}-pixel patch, "
                f"at least {grid * shape.patch} for a {grid}x{grid} grid."
            )
        self.size, self.grid, self.dtype = size, grid, resolve_dtype(dtype)
        self.channels, self.patches = shape.width, size // shape.patch
        tokens = _TOKENS_PER_CALL.get(jax.default_backend(), _ACCELERATOR_TOKENS_PER_CALL)
        self._frames_per_call = max(1, tokens // self.patches**2)
        self._model = VisionTower(shape, self.dtype)
        self._replicas = itertools.cycle([jax.device_put(params, device) for device in jax.local_devices()])
        self.frames_at_once = self._frames_per_call * _CALLS_IN_FLIGHT * jax.local_device_count()
        self._threads = ThreadPoolExecutor(_CALLS_IN_FLIGHT * jax.local_device_count())

    @property
    def feature_shape(self) -> tuple[int, int]:
        return self.grid**2, self.channels

    def at_grid(self, grid: int) -> FeatureExtractor:
        """With the same weights. `patches` is the finest grid."""
        (other := copy.copy(self)).grid = grid
        return other

    def for_calls_of(self, frames: int) -> FeatureExtractor:
        """With the same weights, for so few frames at a time that padding them would cost more than compiling."""
        (other := copy.copy(self))._frames_per_call = min(frames, self._frames_per_call)
        return other

    def __call__(self, frames: UInt8[np.ndarray, "*n size size 3"]) -> Float16[np.ndarray, "*n cells channels"]:
        flat = frames.reshape(-1, self.size, self.size, 3)
        features = np.empty((len(flat), *self.feature_shape), np.float16)

        def extract(start: int) -> None:
            chunk = flat[start : start + self._frames_per_call]
            padded = np.pad(chunk, [(0, self._frames_per_call - len(chunk)), (0, 0), (0, 0), (0, 0)])
            pooled = _pool(self._model, self.grid, next(self._replicas), padded)
            features[start : start + len(chunk)] = np.asarray(pooled)[: len(chunk)]

        list(self._threads.map(extract, range(0, len(flat), self._frames_per_call)))
        return features.reshape(*frames.shape[:-3], *self.feature_shape)
