"""The three forms in which a question's coordinates are written."""

import math
from typing import NamedTuple

import numpy as np

from robointer_jax.annotation import Points

ORIGIN, LLAVA, SMART_RESIZE = FORMS = ("origin", "llava", "smart_resize")
_UNIT, _FEWEST, _MOST = 28, 4, 1280  # A token's side in Qwen's models, and how many tokens an image may have.


def smart_size(width: int, height: int) -> tuple[int, int]:
    """The size at which Qwen's models see an image."""
    units = [max(round(side / _UNIT), 1) for side in (width, height)]
    if not _FEWEST <= math.prod(units) <= _MOST:
        tokens, whole = (_MOST, math.floor) if math.prod(units) > _MOST else (_FEWEST, math.ceil)
        units = [max(whole(side * math.sqrt(tokens / (width * height))), 1) for side in (width, height)]
    return _UNIT * units[0], _UNIT * units[1]


class Space(NamedTuple):
    """An image's width and height in one form's units."""

    sides: tuple[int, int]
    decimals: int

    @classmethod
    def of(cls, form: str, size: tuple[int, int]) -> "Space":
        return cls((1, 1), 3) if form == LLAVA else cls(smart_size(*size) if form == SMART_RESIZE else size, 0)

    def written(self, points: Points, is_box: bool = False) -> str:
        """Rounding leaves a box at least one unit wide and high."""
        units = np.multiply(self.sides, 10**self.decimals)
        whole = (points * units).round().astype(int)
        if is_box and (whole[1] <= whole[0]).any():
            whole[0] = np.minimum(whole[0], units - 1)
            whole[1] = np.maximum(whole[1], whole[0] + 1)
        return str((whole / 10**self.decimals if self.decimals else whole).tolist())
