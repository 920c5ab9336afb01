"""Objects' masks at a bit for each pixel, and RoboInter's files of them."""

import contextlib
import dataclasses
import math
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Bool, Float, UInt8

from robointer_jax.boxes import box_of
from visuomotor.errors import Damaged
from visuomotor.files import staged

MAX_PIXELS = 2**34  # In one file: 2 GiB once read, or 18,000 frames of 1280 x 720.
_REMEDY = "Restore it. In a folder of `visuomotor annotate`, delete it, and that command tracks the object again."
_MEMBER = "masks.npy"

Mask = Bool[np.ndarray, "height width"]


@dataclasses.dataclass(frozen=True, eq=False)
class Masks:
    """`masks[frame]` is bool [objects, height, width]. Objects are in their order of use."""

    bits: UInt8[np.ndarray, "objects frames height bytes"]
    width: int

    @classmethod
    def of_one(cls, masks: Iterable[Mask]) -> "Masks":
        widths, rows = zip(*((mask.shape[1], np.packbits(mask, axis=-1)) for mask in masks), strict=True)
        return cls(np.stack(rows)[None], widths[0])

    @classmethod
    def joined(cls, several: Sequence["Masks"]) -> "Masks":
        return cls(np.concatenate([masks.bits for masks in several]), several[0].width)

    def __len__(self) -> int:
        return self.bits.shape[1]

    def __getitem__(self, frame: int) -> Bool[np.ndarray, "objects height width"]:
        return np.unpackbits(self.bits[:, frame], axis=-1, count=self.width).view(bool)

    @property
    def objects(self) -> int:
        return len(self.bits)

    def boxes(self) -> Float[np.ndarray, "objects frames 2 2"]:
        return np.stack([list(map(box_of, self[frame])) for frame in range(len(self))], axis=1)


def read_masks(path: Path, frames: int | None = None) -> Masks:
    """An npz whose `masks` is [objects, frames, 1, height, width]. It is unpacked a frame at a time."""
    with _explained(path), path.open("rb") as file, zipfile.ZipFile(file) as archive, archive.open(_MEMBER) as stream:
        is_first = np.lib.format.read_magic(stream) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if is_first else np.lib.format.read_array_header_2_0
        shape, is_fortran, dtype = read_header(stream)
        if len(shape) != 5 or shape[2] != 1 or min(shape) < 1 or is_fortran or dtype.kind not in "biu":
            raise ValueError(f"its masks are {dtype} {shape}, not bool (objects, frames, 1, height, width)")
        if math.prod(shape) > MAX_PIXELS:
            raise ValueError(f"its masks have {math.prod(shape):,} pixels, and the limit is {MAX_PIXELS:,}")
        objects, count, _, height, width = shape
        if frames not in (None, count):
            raise ValueError(f"it has {count} frames, and its episode {frames}")
        bits = np.empty((objects, count, height, -(-width // 8)), np.uint8)
        for place in np.ndindex(objects, count):
            mask = np.frombuffer(stream.read(height * width * dtype.itemsize), dtype)
            bits[place] = np.packbits(mask.reshape(height, width), axis=-1)
        return Masks(bits, width)


def write_masks(path: Path, masks: Masks) -> None:
    shape = masks.objects, len(masks), 1, masks.bits.shape[2], masks.width
    with (
        staged(path) as draft,
        zipfile.ZipFile(draft, "w", zipfile.ZIP_DEFLATED, compresslevel=3) as archive,
        archive.open(_MEMBER, "w", force_zip64=True) as stream,
    ):
        np.lib.format.write_array_header_1_0(stream, {"descr": "|b1", "fortran_order": False, "shape": shape})
        for place in np.ndindex(shape[:2]):
            stream.write(np.unpackbits(masks.bits[place], axis=-1, count=masks.width).tobytes())


@contextlib.contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, zlib.error, KeyError, ValueError, EOFError, FileNotFoundError) as error:
        raise Damaged(f"{path} is not a whole file of masks: {error}. {_REMEDY}") from error
