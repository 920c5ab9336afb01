"""The names and shapes of a VAE's weights, and the form in which it takes them. Only JAX is needed here."""

import functools
import re
from typing import Any

import jax
import numpy as np

from visuomotor.backbones.vae import Vae, VaeShape
from visuomotor.nn.convolution import from_torch
from visuomotor.nn.trees import Params

_STRIDED = re.compile(r"down_blocks.*\.(resample\.1|conv)\.weight")


@functools.cache
def tensor_shapes(shape: VaeShape) -> dict[str, tuple[int, ...]]:
    """Found by running the VAE on shapes alone."""
    shapes = {}

    def weight(name: str, *sizes: int) -> Any:
        shapes[name] = sizes
        return prepared(name, np.broadcast_to(np.float32(0), sizes), fast=False)

    vae, frames = Vae(shape, weight), jax.ShapeDtypeStruct((1, 1, shape.side, shape.side, 3), np.uint8)
    jax.eval_shape(lambda frames: vae.decode(vae.encode(frames)), frames)
    return shapes


def is_encoders(name: str) -> bool:
    return name.startswith(("encoder.", "quant_conv."))


def blank_encoder(shape: VaeShape) -> Params:
    """As `load_vae` gives its weights."""
    wanted = {name: sizes for name, sizes in tensor_shapes(shape).items() if is_encoders(name)}
    return {name: prepared(name, jax.numpy.zeros(sizes), fast=False) for name, sizes in wanted.items()}


def prepared(name: str, tensor: Any, fast: bool) -> Any:
    if tensor.ndim < 4 or name.endswith("gamma"):
        return tensor
    by_frames = [tensor] if tensor.ndim == 4 else [tensor[:, :, frame] for frame in range(tensor.shape[2])]
    return [from_torch(kernel, fast and not _STRIDED.search(name)) for kernel in by_frames]
