"""Pixels: decoding, the one resize that training and inference share, and augmentation."""

import contextlib
import math
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import PIL.Image
import PIL.ImageOps
import simplejpeg
from jaxtyping import UInt8

from visuomotor.errors import Damaged, UserError

MAX_SIDE = 8192
# Stored with runs and columns. Any change to what `resize` returns needs a new name.
RESIZE_METHOD = "halve-then-bilinear"

Image = UInt8[np.ndarray, "height width 3"]


def decode(data: bytes, shrink_to: int = 0) -> Image:
    """A JPEG or PNG as RGB. Raises ValueError for anything else.

    With `shrink_to`, the JPEG decoder itself makes the halvings that `resize` would begin with. That is much faster,
    and differs from them only in rounding and in the smoothing of colour.
    """
    if data.startswith(b"\xff\xd8"):
        height, width = simplejpeg.decode_jpeg_header(data)[:2]
        check_size(height, width)
        while shrink_to and min(height, width) >= 2 * shrink_to and height % 2 == width % 2 == 0:
            height, width = height // 2, width // 2
        return simplejpeg.decode_jpeg(data, min_height=height, min_width=width)
    if data.startswith(b"\x89PNG") and len(data) >= 24:
        check_size(*struct.unpack_from(">II", data, 16))
        image = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR | cv2.IMREAD_IGNORE_ORIENTATION)
        if image is not None:
            return swap_red_and_blue(image)
    raise ValueError("it is not a valid JPEG or PNG")


@contextlib.contextmanager
def opened_image(path: Path) -> Iterator[PIL.Image.Image]:
    try:
        with path.open("rb") as file, PIL.Image.open(file, formats=("JPEG", "PNG", "WEBP", "BMP")) as image:
            check_size(*image.size)
            yield image
    except (OSError, ValueError, SyntaxError, PIL.Image.DecompressionBombError) as error:
        cause = "it does not exist" if isinstance(error, FileNotFoundError) else error
        raise UserError(
            f"{path} cannot be read as a JPEG, PNG, WebP or BMP ({cause}). Unpack or restore it."
        ) from error


def read_image(path: Path) -> Image:
    """A picture's file, turned as its camera noted."""
    with opened_image(path) as image:
        return np.asarray(PIL.ImageOps.exif_transpose(image).convert("RGB"))


def verify(frames: Iterable[bytes], camera: str) -> None:
    """Raises for the first frame that does not decode."""
    for step, data in enumerate(frames):
        try:
            decode(data, shrink_to=1)
        except ValueError as error:
            raise Damaged(f"frame {step} of {camera} does not decode ({error})") from error


def check_size(*sides: int) -> None:
    if max(sides) > MAX_SIDE:
        raise ValueError(f"it has a side of {max(sides):,} pixels, and the limit is {MAX_SIDE:,}")


def swap_red_and_blue(image: Image) -> Image:
    """In place."""
    return cv2.cvtColor(image, cv2.COLOR_BGR2RGB, image)


def encode_jpeg(image: Image, quality: int) -> bytes:
    return simplejpeg.encode_jpeg(np.ascontiguousarray(image), quality, colorsubsampling="420")


def resize(image: Image, size: int, out: Image | None = None) -> Image:
    """The whole image at size x size, written into `out` if that is given.

    Each side is halved by averaging until it is within a factor of two, so that every source pixel contributes and
    fine texture does not alias. This is several times faster than OpenCV's area filter at a fractional ratio.
    """
    while (halved := (max(size, image.shape[1] // 2), max(size, image.shape[0] // 2))) != (size, size):
        image = cv2.resize(image, halved, interpolation=cv2.INTER_LINEAR)
    return cv2.resize(image, (size, size), out, interpolation=cv2.INTER_LINEAR)


def smart_size(first: int, second: int, unit: int = 28, fewest: int = 4, most: int = 1280) -> tuple[int, int]:
    """The sides at which Qwen's models see an image: from `fewest` to `most` whole tokens, each `unit` on a side."""
    units = [max(round(side / unit), 1) for side in (first, second)]
    if math.prod(units) > most:
        units = [
            max(math.floor(side / math.sqrt(first * second / (most * unit**2)) / unit), 1) for side in (first, second)
        ]
    elif math.prod(units) < fewest:
        units = [math.ceil(side * math.sqrt(fewest * unit**2 / (first * second)) / unit) for side in (first, second)]
    return unit * units[0], unit * units[1]


class Augmentation(NamedTuple):
    """A crop of 90% of the area, then brightness and contrast. The frames of a clip share one."""

    top: float  # The crop's place within the room that it has, from 0 to 1.
    left: float
    brightness: float
    contrast: float

    @classmethod
    def draw(cls, rng: np.random.Generator) -> "Augmentation":
        return cls(*rng.random(2).tolist(), *rng.uniform(0.8, 1.2, 2).tolist())

    def apply(self, image: UInt8[np.ndarray, "size size 3"]) -> UInt8[np.ndarray, "size size 3"]:
        size = len(image)
        side = round(size * 0.9**0.5)
        top, left = (round(place * (size - side)) for place in (self.top, self.left))
        levels = np.arange(256.0)
        image = _relevel(resize(image[top : top + side, left : left + side], size), levels * self.brightness)
        grey = np.dot(cv2.mean(image)[:3], (0.299, 0.587, 0.114))
        return _relevel(image, grey + (levels - grey) * self.contrast)


def _relevel(image: Image, levels: np.ndarray) -> Image:
    return cv2.LUT(image, levels.round().clip(0, 255).astype(np.uint8))
