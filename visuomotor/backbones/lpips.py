"""LPIPS 0.1 on VGG-16 (Zhang et al. 2018), from timm's trunk and the `lpips` package's weights for each channel."""

import functools
import importlib.util
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, UInt8

from visuomotor.backbones import hub
from visuomotor.backbones.torch_file import read_legacy
from visuomotor.nn.calls import in_calls
from visuomotor.nn.convolution import convolved, from_torch

Frames = UInt8[np.ndarray, "frames height width 3"]

SMALLEST = 16  # Pixels on a side.
INSTALL = "pip install --no-deps lpips"
_STAGES = {(0, 2): 64, (5, 7): 128, (10, 12, 14): 256, (17, 19, 21): 512, (24, 26, 28): 512}
_SHIFT, _SCALE = np.array([(-0.030, -0.088, -0.188), (0.458, 0.448, 0.450)], np.float32)
_PIXELS_PER_CALL = 2**16


def channel_weights() -> Path | None:
    """The package is not imported, since that would need PyTorch."""
    spec = importlib.util.find_spec("lpips")
    return Path(spec.origin).parent / "weights" / "v0.1" / "vgg.pth" if spec and spec.origin else None


class Lpips:
    def __init__(self, trunk: str, weights: Path) -> None:
        self._stages, inputs, heads = [], 3, read_legacy(weights)
        with hub.open_tensors(hub.local_model(hub.find_model(trunk))) as tensors:
            tensors.drop("pre_logits.", "head.")
            for number, (layers, width) in enumerate(_STAGES.items()):
                convolutions = []
                for layer in layers:
                    kernel, inputs = tensors.take(f"features.{layer}.weight", width, inputs, 3, 3), width
                    convolutions.append((from_torch(kernel, fast=True), tensors.take(f"features.{layer}.bias", width)))
                stage = convolutions, heads[f"lin{number}.model.1.weight"].ravel()
                self._stages.append(jax.device_put(stage, jax.local_devices()[0]))

    def __call__(
        self, first: Frames, second: Frames, regions: Bool[np.ndarray, "frames regions height width"]
    ) -> Float[np.ndarray, "frames regions"]:
        """Each layer's mean distance within each region, summed. That of an empty region is NaN."""
        return in_calls(
            self._distances, max(_PIXELS_PER_CALL // (2 * first[0, ..., 0].size), 1), first, second, regions
        )

    def _distances(self, first: Frames, second: Frames, regions: np.ndarray) -> Any:
        x = (np.concatenate([first, second]) / np.float32(127.5) - 1 - _SHIFT) / _SCALE
        shares, total = np.moveaxis(regions, 1, -1).astype(np.float32), 0
        for number, (convolutions, weights) in enumerate(self._stages):
            if number:
                x, shares = _pooled(x, jnp.max), _pooled(shares, jnp.mean)
            for kernel, bias in convolutions:
                x = jax.nn.relu(convolved(x, kernel) + bias)
            total += _distance(x, weights, shares)
        return np.asarray(total)


@functools.partial(jax.jit, static_argnums=1)
def _pooled(x: jax.Array, reduce: Any) -> jax.Array:
    count, rows, columns = len(x), x.shape[1] // 2, x.shape[2] // 2
    return reduce(x[:, : 2 * rows, : 2 * columns].reshape(count, rows, 2, columns, 2, -1), (2, 4))


@jax.jit
def _distance(features: jax.Array, weights: jax.Array, shares: jax.Array) -> jax.Array:
    first, second = jnp.split(features / (jnp.linalg.norm(features, axis=-1, keepdims=True) + 1e-10), 2)
    return ((jnp.square(first - second) * weights).sum(-1, keepdims=True) * shares).sum((1, 2)) / shares.sum((1, 2))
