"""Runs a frozen VAE over any number of clips, on all of this host's devices."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Float, Float16, UInt8

from visuomotor.backbones import hub, vae_import
from visuomotor.backbones.vae import Vae, VaeShape
from visuomotor.errors import UserError
from visuomotor.nn.calls import in_calls
from visuomotor.nn.convolution import convolution_dtype
from visuomotor.nn.placement import platform
from visuomotor.train.mesh import local_mesh

Clips = UInt8[np.ndarray, "clips frames height width 3"]
Latents = Float[np.ndarray, "clips latent_frames rows columns channels"]

_PIXELS_PER_CALL = {"cpu": 40_000}
_ACCELERATOR_PIXELS_PER_CALL = 2_000_000


def require_multiple(what: str, value: int, unit: int, first: int, reason: str) -> None:
    """Valid values are `first`, and every `unit` after it."""
    if value < first or (value - first) % unit:
        below = value - (value - first) % unit
        nearest = f"values are {below} and {below + unit}" if value > first else f"value is {first}"
        raise UserError(f"{what} is {value}, and {reason}. The nearest valid {nearest}.")


class Codec:
    """Safe to call from any thread. Each half is loaded when it is first used."""

    def __init__(self, folder: Path, dtype: str = "auto") -> None:
        self.folder, self.dtype = folder, convolution_dtype(dtype)
        self.shape: VaeShape = vae_import.read_shape(folder)
        self._half = functools.cache(self._load)

    @functools.cached_property
    def fingerprint(self) -> str:
        return hub.fingerprint(self.folder)

    def encode(self, clips: Clips) -> Float16[np.ndarray, "clips latent_frames rows columns channels"]:
        """Rounded as a column rounds them."""
        side, pace = self.shape.side, self.shape.pace
        require_multiple(
            "The number of frames", clips.shape[1], pace, 1, f"the VAE takes one and then {pace} at a time"
        )
        for name, size in zip(("height", "width"), clips.shape[2:4], strict=True):
            require_multiple(f"The frames' {name}", size, side, side, f"the VAE takes multiples of {side}")
        return self._each(lambda x: self._half(True).encode(x).astype(np.float16), clips, 1)

    def decode(self, latents: Latents) -> Clips:
        def pixels(x: jax.Array) -> Any:
            return (127.5 * self._half(False).decode(x.astype(np.float32)) + 128).astype(np.uint8)

        return self._each(pixels, latents, self.shape.side**2 * self.shape.pace)

    def _each(self, function: Callable[[jax.Array], Any], clips: np.ndarray, pixels: int) -> np.ndarray:
        """`pixels` is how many a cell of `clips` stands for."""
        rows = clips.reshape(-1, 1, *clips.shape[2:]) if self.shape.groups else clips
        most = _PIXELS_PER_CALL.get(platform(), _ACCELERATOR_PIXELS_PER_CALL) // (pixels * rows[0, ..., 0].size)
        mesh = local_mesh()
        each = max(min(most, 1 << ((len(rows) - 1) // mesh.size).bit_length()), 1)
        # On a CPU, compiling for a third size takes far longer than a few more calls.
        size = mesh.size * (1 if platform() == "cpu" and each < most else each)
        by_rows = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
        results = in_calls(lambda x: np.asarray(function(jax.device_put(x, by_rows))), size, rows)
        return results.reshape(len(clips), -1, *results.shape[2:])

    def _load(self, encoder: bool) -> Vae:
        weights = vae_import.load_vae(hub.local_model(self.folder), encoder, fast=True)
        weights = jax.device_put(weights, NamedSharding(local_mesh(), PartitionSpec()))
        return Vae(self.shape, lambda name, *_: weights[name], self.dtype)
