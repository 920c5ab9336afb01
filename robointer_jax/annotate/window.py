"""The part of a frame that SAM 2 is shown."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
from jaxtyping import Float

from robointer_jax.annotation import Box, known
from robointer_jax.boxes import box_of
from robointer_jax.masks import Mask
from visuomotor.data.images import Image

_CONTEXT = 3.0  # The window's side, in sides of the object.
_SMALLEST = 0.25  # And at the least, in sides of the frame.
_WIDENING = 1.15  # For each frame in which the object is lost.
_INERTIA = 0.8


class Window(NamedTuple):
    """In fractions of the frame."""

    corner: Float[np.ndarray, " 2"]
    sides: Float[np.ndarray, " 2"]

    @classmethod
    def at(cls, centre: Float[np.ndarray, " 2"], sides: Float[np.ndarray, " 2"]) -> "Window":
        sides = np.minimum(sides, 1)
        return cls(np.clip(centre - sides / 2, 0, 1 - sides), sides)

    @classmethod
    def around(cls, box: Box, size: Float[np.ndarray, " 2"]) -> "Window":
        side = max(_CONTEXT * ((box[1] - box[0]) * size).max(), _SMALLEST * size.max())
        return cls.at(box.mean(0), side / size)

    def following(self, mask: Mask) -> "Window":
        if (box := known(box_of(mask))) is None:
            return self.at(self.corner + self.sides / 2, self.sides * _WIDENING)
        wanted = self.around(box, np.array(mask.shape[::-1]))
        return self.at(box.mean(0), _INERTIA * self.sides + (1 - _INERTIA) * wanted.sides)

    def holds(self, box: Box) -> bool:
        """Whether a box keeps clear of each of its edges that is not the frame's."""
        start, end, margin = self.corner, self.corner + self.sides, 0.03 * self.sides
        return bool((((box[0] > start + margin) | (start < 1e-6)) & ((box[1] < end - margin) | (end > 1 - 1e-6))).all())

    def _transform(self, frame: Sequence[int], side: int) -> Float[np.ndarray, "2 3"]:
        """From a pixel of a square image of the window to a pixel of a frame with this width and height."""
        scale = self.sides * frame / side
        return np.c_[np.diag(scale), self.corner * frame + (scale - 1) / 2]

    def crop(self, image: np.ndarray, side: int) -> Image:
        while (self.sides * image.shape[1::-1]).min() >= 2 * side:  # So that fine texture does not alias.
            image = cv2.resize(image, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
        transform, flags = self._transform(image.shape[1::-1], side), cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP
        return cv2.warpAffine(image, transform, (side, side), flags=flags, borderMode=cv2.BORDER_REPLICATE)

    def paste(self, logits: Float[np.ndarray, "side side"], frame: Sequence[int]) -> Mask:
        """A mask of the window, as one of a frame with this width and height."""
        transform = self._transform(frame, len(logits))
        transform[:, 2] -= transform.diagonal()  # For the border, which keeps the edge from fading.
        return cv2.warpAffine(np.pad(logits, 1, "edge"), transform, frame, borderValue=(-32,)) > 0
