"""SmolVLM's preprocessing and chat template, as in transformers' Idefics3 processor."""

import math
from pathlib import Path

import numpy as np
import PIL.Image
from jaxtyping import UInt8

from visuomotor.backbones.vocabulary import read_vocabulary
from visuomotor.data.images import Image

RESIZE_METHOD = "lanczos"  # Stored with runs. Any change to what `resize` returns needs a new name.
SPECIAL_TOKENS = _IMAGE, _AROUND, _WHOLE, _START, _END = (
    "<image>",
    "<fake_token_around_image>",
    "<global-img>",
    "<|im_start|>",
    "<end_of_utterance>",
)

Grid = tuple[int, int]  # Rows and columns of tiles.


def resize(image: Image, height: int, width: int = 0) -> Image:
    return np.asarray(PIL.Image.fromarray(image).resize((width or height, height), PIL.Image.Resampling.LANCZOS))


def tiles(image: Image, size: int, longest: int) -> tuple[UInt8[np.ndarray, "tiles size size 3"], Grid]:
    """The image with its longer side at `longest`, cut into squares, then the whole of it as one more square."""
    height, width = image.shape[:2]
    shorter = int(longest / (width / height) if width >= height else longest * (width / height))
    shorter = max(shorter + shorter % 2, 1)
    image = resize(image, *((shorter, longest) if width >= height else (longest, shorter)))
    along = math.ceil(longest / size)
    across = math.ceil(max(along * size * shorter // longest, 1) / size)
    rows, columns = (across, along) if width >= height else (along, across)
    image = resize(image, rows * size, columns * size)
    if rows == columns == 1:
        return image[None], (0, 0)
    squares = image.reshape(rows, size, columns, size, 3).swapaxes(1, 2).reshape(-1, size, size, 3)
    return np.concatenate([squares, resize(image, size)[None]]), (rows, columns)


class Template:
    """One user's turn, images first, and the start of the answer. The user's text never becomes a special token."""

    def __init__(self, folder: Path) -> None:
        self._markup, self._plain = read_vocabulary(folder), read_vocabulary(folder)
        self._plain.encode_special_tokens = True

    def opening(self) -> list[int]:
        return self._marked(f"{_START}User:")

    def image(self, tokens: int, grid: Grid = (0, 0)) -> list[int]:
        """For an image whose every tile becomes this many tokens."""
        tile = _IMAGE * tokens
        rows = ("".join(f"{_AROUND}<row_{y + 1}_col_{x + 1}>{tile}" for x in range(grid[1])) for y in range(grid[0]))
        return self._marked(
            "".join(f"{row}\n" for row in rows) + "\n" * bool(grid[0]) + _AROUND + _WHOLE + tile + _AROUND
        )

    def question(self, text: str) -> list[int]:
        return self.words(text) + self._marked(f"{_END}\nAssistant:")

    def words(self, text: str) -> list[int]:
        return self._plain.encode(text, add_special_tokens=False).ids

    @property
    def end(self) -> int:
        """The token that ends a turn."""
        return self._marked(_END)[0]

    def text(self, ids: list[int]) -> str:
        """Without special tokens."""
        return self._markup.decode(ids)

    def _marked(self, text: str) -> list[int]:
        return self._markup.encode(text, add_special_tokens=False).ids
