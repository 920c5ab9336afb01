"""How a VLM is shown images and instructions."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import PIL.Image
from jaxtyping import Float, Int

from visuomotor.data.images import Image

Size = tuple[int, int]  # Height and width.

State = Float[np.ndarray, " state"]

QUESTION = "What action should the robot take to {}?"


class View(NamedTuple):
    """How an image of some size enters a prompt."""

    markup: str  # In place of the template's image token.
    cells: Int[np.ndarray, "tokens 3"]  # Each image token's tile, row and column. A newline's tile is -1.
    tiles: int
    size: Size  # Of a tile.
    cut: Callable[[Image], list[Image]]


class Prompting(NamedTuple):
    """How a policy shows the model its frames and its instruction, in this order. Only markup has special tokens."""

    opening: str
    image: Callable[[int], str] | None  # The markup of so many tokens, if they have any.
    lead: str
    question: Callable[[str, State], Sequence[str]]  # Texts that are tokenised one by one.
    closing: str
    resize: Callable[[Image, Size], Image]
    method: str  # Stored with policies. Any change to what `resize` returns needs a new name.
    ranged: bool = False  # The state's 1st and 99th percentiles become -1 and 1. Otherwise it is standardised.


def resize(image: Image, size: Size, method: int = PIL.Image.Resampling.BICUBIC) -> Image:
    return np.asarray(PIL.Image.fromarray(image).resize(size[::-1], method))


def lanczos(image: Image, size: Size) -> Image:
    return resize(image, size, PIL.Image.Resampling.LANCZOS)


def centred(image: Image, size: Size, colour: int) -> Image:
    margins = [(room // 2, room - room // 2) for room in np.subtract(size, image.shape[:2])]
    return np.pad(image, [*margins, (0, 0)], constant_values=colour)


def plain_words(instruction: str) -> str:
    """Case, spacing and a full stop differ between datasets and clients, and mean nothing."""
    return " ".join(instruction.casefold().split()).removesuffix(".")


def asking(form: str = "{}") -> Callable[[str, State], Sequence[str]]:
    """OpenVLA's question, within a form."""
    return lambda instruction, _: [form.format(QUESTION.format(plain_words(instruction)))]


def squares(image: Image, side: int) -> list[Image]:
    return list(image.reshape(len(image) // side, side, -1, side, 3).swapaxes(1, 2).reshape(-1, side, side, 3))


def cells(*counts: int) -> Int[np.ndarray, "tokens 3"]:
    """Of so many tiles, rows and columns, in order."""
    return np.indices(counts).reshape(3, -1).T
