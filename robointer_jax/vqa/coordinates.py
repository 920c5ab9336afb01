"""The three forms in which a question's coordinates are written."""

from typing import NamedTuple

import numpy as np

from robointer_jax.annotation import Points
from visuomotor.data.images import smart_size
from visuomotor.errors import UserError

ORIGIN, LLAVA, SMART_RESIZE = FORMS = ("origin", "llava", "smart_resize")


def require_form(form: str) -> None:
    if form not in FORMS:
        raise UserError(f"The form of the coordinates cannot be {form!r}. Choose from: {', '.join(FORMS)}.")


def units_of(form: str, size: tuple[int, int]) -> tuple[int, int]:
    """An image's width and height in a form's units."""
    return (1, 1) if form == LLAVA else smart_size(*size) if form == SMART_RESIZE else size


class Space(NamedTuple):
    """An image's width and height in one form's units."""

    sides: tuple[int, int]
    decimals: int

    @classmethod
    def of(cls, form: str, size: tuple[int, int]) -> "Space":
        return cls(units_of(form, size), 3 if form == LLAVA else 0)

    def written(self, points: Points, is_box: bool = False) -> str:
        """Rounding leaves a box at least one unit wide and high."""
        units = np.multiply(self.sides, 10**self.decimals)
        whole = (points * units).round().astype(int)
        if is_box and (whole[1] <= whole[0]).any():
            whole[0] = np.minimum(whole[0], units - 1)
            whole[1] = np.maximum(whole[1], whole[0] + 1)
        return str((whole / 10**self.decimals if self.decimals else whole).tolist())
