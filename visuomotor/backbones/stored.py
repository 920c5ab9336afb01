"""Where each of a model's weights lies in its safetensors files. One such layout reads them, by shards, and writes."""

import dataclasses
import functools
import math
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.numpy
from jax.tree_util import Partial

from visuomotor.backbones import hub
from visuomotor.backbones.hub import Params
from visuomotor.files import write_json

INDEX = "model.safetensors.index.json"
UNUSED = "unused"  # In a layout: tensors that are checked, and never read.
_FILE_BYTES = 2**32


@dataclasses.dataclass(frozen=True)
class Stored:
    """Some rows of a file's tensor, transposed, then reshaped. Indexing reads no more than it must."""

    name: str
    whole: tuple[int, ...]
    rows: range
    axes: tuple[int, ...]
    shape: tuple[int, ...]
    file: Any = None

    @classmethod
    def take(cls, name: str, *shape: int) -> Any:
        return cls(name, shape, range(shape[0]), tuple(range(len(shape))), shape)

    def share(self, number: int, count: int) -> "Stored":
        size = len(self.rows) // count
        return dataclasses.replace(self, rows=self.rows[number * size :][:size], shape=(size, *self.shape[1:]))

    def transpose(self, *axes: int) -> "Stored":
        return dataclasses.replace(self, axes=axes, shape=tuple(self.shape[axis] for axis in axes))

    @property
    def T(self) -> "Stored":
        return self.transpose(1, 0)

    def reshape(self, *shape: int) -> "Stored":
        return dataclasses.replace(self, shape=np.broadcast_to(0, self.shape).reshape(shape).shape)

    @property
    def _transposed(self) -> tuple[int, ...]:
        return tuple((len(self.rows), *self.whole[1:])[axis] for axis in self.axes)

    def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray:
        if self.shape != self._transposed:
            return dataclasses.replace(self, shape=self._transposed)[()].reshape(self.shape)[index]
        first, *rest = (dict(zip(self.axes, index, strict=False)).get(axis, slice(None)) for axis in sorted(self.axes))
        return self.file[(slice(self.rows[first].start, self.rows[first].stop), *rest)].transpose(self.axes)

    def fill(self, tensor: np.ndarray, values: np.ndarray) -> None:
        tensor[self.rows.start : self.rows.stop].transpose(self.axes)[...] = values.reshape(self._transposed)


def derived(function: Callable[..., np.ndarray], *parts: Stored) -> Partial:
    """In a layout that is never written: a small weight that is computed from some tensors."""
    return Partial(lambda *parts: function(*(part[()].astype(np.float32) for part in parts)), *parts)


def tensor_shapes(layout: Params) -> dict[str, tuple[int, ...]]:
    return {leaf.name: leaf.whole for leaf in jax.tree.leaves(layout)}


def opened(
    folder: Path, layout: Params, renames: Mapping[str, str], spare: tuple[str, ...] = (), origin: object = ""
) -> Params:
    """The layout, ready to be read. `renames` lead from other releases' names, and `spare` tensors may be there."""

    def published(name: str) -> str:
        return functools.reduce(lambda name, rule: re.sub(rule[0], rule[1], name), renames.items(), name)

    files = {published(name): file.get_slice(name) for name, file in hub.tensor_files(folder).items()}
    shapes = {name: functools.partial(np.broadcast_to, np.float32(0), one.get_shape()) for name, one in files.items()}
    tensors = hub.Tensors(shapes, hub.MISMATCH.format(origin or folder))
    tensors.drop(*spare)
    for name, shape in tensor_shapes(layout).items():
        tensors.take(name, *shape)
    tensors.require_exact()
    used = {name: part for name, part in layout.items() if name != UNUSED}
    ready = jax.tree.map(lambda leaf: dataclasses.replace(leaf, file=files[leaf.name]), used)
    return jax.tree.map(lambda leaf: leaf() if callable(leaf) else leaf, ready, is_leaf=callable)


def write_tensors(folder: Path, layout: Params, params: Params, dtype: Any) -> None:
    """In files of at most 4 GiB where tensors allow, of which one is held at a time."""
    sizes = {name: math.prod(shape) * np.dtype(dtype).itemsize for name, shape in tensor_shapes(layout).items()}
    numbers = np.unique(np.cumsum(list(sizes.values())) // _FILE_BYTES, return_inverse=True)[1] + 1
    files = {
        name: f"model-{number:05d}-of-{numbers[-1]:05d}.safetensors" if numbers[-1] > 1 else "model.safetensors"
        for name, number in zip(sizes, numbers, strict=True)
    }
    pairs = list(zip(jax.tree.leaves(layout), jax.tree.leaves(params), strict=True))
    for file in dict.fromkeys(files.values()):
        tensors = {name: np.empty(shape, dtype) for name, shape in tensor_shapes(layout).items() if files[name] == file}
        for place, values in pairs:
            if place.name in tensors:
                place.fill(tensors[place.name], np.asarray(values[()]))
        safetensors.numpy.save_file(tensors, folder / file, {"format": "pt"})
    if numbers[-1] > 1:
        write_json(folder / INDEX, {"metadata": {"total_size": sum(sizes.values())}, "weight_map": files})
