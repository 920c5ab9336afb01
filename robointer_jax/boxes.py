"""Arithmetic on boxes, which are their top left and bottom right corners. NaN passes through."""

import numpy as np
from jaxtyping import Bool, Float

AnyBoxes = Float[np.ndarray, "... 2 2"]
Numbers = Float[np.ndarray, "..."]


def around(points: Float[np.ndarray, "... points 2"]) -> AnyBoxes:
    return np.stack([points.min(-2), points.max(-2)], axis=-2)


def box_of(mask: Bool[np.ndarray, "height width"]) -> Float[np.ndarray, "2 2"]:
    """In fractions of the mask, along its pixels' outer edges. NaN if it is empty."""
    xs, ys = np.flatnonzero(mask.any(0)), np.flatnonzero(mask.any(1))
    if not len(xs):
        return np.full((2, 2), np.nan)
    return np.array([[xs[0], ys[0]], [xs[-1] + 1, ys[-1] + 1]]) / mask.shape[::-1]


def sides(boxes: AnyBoxes) -> Float[np.ndarray, "... 2"]:
    return np.maximum(boxes[..., 1, :] - boxes[..., 0, :], 0)


def area(boxes: AnyBoxes) -> Numbers:
    return sides(boxes).prod(-1)


def overlap(first: AnyBoxes, second: AnyBoxes) -> Numbers:
    """The area that they share."""
    return np.maximum(np.minimum(first, second)[..., 1, :] - np.maximum(first, second)[..., 0, :], 0).prod(-1)


def iou(first: AnyBoxes, second: AnyBoxes) -> Numbers:
    shared = overlap(first, second)
    return shared / np.maximum(area(first) + area(second) - shared, 1e-12)


def in_image(points: Float[np.ndarray, "... 2"]) -> Bool[np.ndarray, "..."]:
    """For points in fractions."""
    return np.asarray(((points >= 0) & (points <= 1)).all(-1))
