"""Draws on a frame, in place. Points are fractions of it, and lines thicken with its size."""

import itertools

import cv2
import numpy as np

from robointer_jax.annotation import Box, Points
from visuomotor.data.images import Image

Colour = tuple[int, int, int]

COLOURS: dict[str, Colour] = {
    "masks": (255, 80, 200),
    "object_box": (255, 214, 10),
    "placement": (255, 255, 255),
    "gripper_box": (70, 200, 255),
    "affordance_box": (255, 140, 30),
    "contact_points": (255, 60, 60),
    "trace": (60, 230, 110),
}
_BITS = 4  # Of a pixel's fraction, in OpenCV's coordinates.


def _fixed(image: Image, points: Points) -> list[list[int]]:
    return ((points * image.shape[1::-1] - 0.5) * 2**_BITS).round().astype(int).tolist()


def _weight(image: Image) -> int:
    return max(1, round(min(image.shape[:2]) / 200))


def line(image: Image, points: Points, colour: Colour) -> None:
    cv2.polylines(image, [np.array(_fixed(image, points), np.int32)], False, colour, _weight(image), cv2.LINE_AA, _BITS)


def box(image: Image, corners: Box, colour: Colour) -> None:
    cv2.rectangle(image, *_fixed(image, corners), colour, _weight(image), cv2.LINE_AA, _BITS)  # type: ignore[call-overload]


def dots(image: Image, points: Points, colour: Colour) -> None:
    for point in _fixed(image, points):
        cv2.circle(image, point, 2 * _weight(image) * 2**_BITS, colour, cv2.FILLED, cv2.LINE_AA, _BITS)


def arrow(image: Image, ends: Points, colour: Colour) -> None:
    start, end = _fixed(image, ends)
    cv2.arrowedLine(image, start, end, colour, 1 + _weight(image), cv2.LINE_AA, _BITS, 0.3)


def route(image: Image, points: Points) -> None:
    """From green to red."""
    for number, (start, end) in enumerate(itertools.pairwise(_fixed(image, points))):
        red = round(255 * number / max(len(points) - 2, 1))
        cv2.line(image, start, end, (red, 255 - red, 0), 1 + _weight(image), cv2.LINE_AA, _BITS)


def fork(image: Image, key_points: Points, colour: Colour) -> None:
    """A gripper, from its key points: two fingers on a bar, and a stem."""
    centre, approach, left_root, right_root, left_tip, right_tip = key_points
    line(image, np.array([left_tip, left_root, right_root, right_tip]), colour)
    line(image, np.array([approach, approach + (approach - centre) / 2]), colour)


def caption(image: Image, text: str) -> None:
    """In the top left corner."""
    scale = 0.35 * max(min(image.shape[:2]) / 180, 1)
    (width, height), below = cv2.getTextSize(text, cv2.FONT_HERSHEY_SIMPLEX, scale, 1)
    image[: height + below + 4, : width + 6] = 0
    cv2.putText(image, text, (3, height + 2), cv2.FONT_HERSHEY_SIMPLEX, scale, (255, 255, 255), 1, cv2.LINE_AA)
