"""RoboInter-CV: control videos, which show points of the objects and the gripper's trace on a black canvas."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, UInt8

from robointer_jax import boxes
from robointer_jax.annotation import TRACE_POINTS, Annotation, unknown
from robointer_jax.masks import Mask
from robointer_jax.settings import Perturbation
from visuomotor.data.images import check_size
from visuomotor.errors import UserError

POINTS = 16  # For each object.
_RED, _GREEN, _BLUE = range(3)
_SUBSTEPS = 16  # Dots between two points of a trace, at the most.


class Controls(NamedTuple):
    """All that an episode's control video needs, which is small enough to keep in a loader. NaN is not drawn."""

    points: Float[np.ndarray, "frames points 2"]
    path: Float[np.ndarray, "frames 2"]

    @property
    def valid(self) -> Bool[np.ndarray, " frames"]:
        """The frames that show both an object and the gripper."""
        return np.isfinite(self.points).any((1, 2)) & np.isfinite(self.path).all(1)


def controls_of(annotation: Annotation) -> Controls:
    """Points lie on the masks or, without masks, in the object's box."""
    if masks := annotation.masks:
        points = np.array([np.concatenate(list(map(_points_on, masks[frame]))) for frame in range(len(masks))])
    else:
        points = annotation.object_boxes[:, :1] + _SPREAD * boxes.sides(annotation.object_boxes)[:, None]
    return Controls(points.astype(np.float32), annotation.path.astype(np.float32))


# A Fibonacci lattice in the unit square.
_SPREAD = np.c_[(np.arange(POINTS) * (5**0.5 - 1) / 2 + 0.5 / POINTS) % 1, (np.arange(POINTS) + 0.5) / POINTS]


def _points_on(mask: Mask) -> Float[np.ndarray, "points 2"]:
    """Each keeps its share of the area above it and of its row before it, so points move with the object."""
    if not (totals := np.count_nonzero(mask, axis=1).cumsum())[-1]:
        return unknown(POINTS, 2)
    ys = np.searchsorted(totals, _SPREAD[:, 1] * totals[-1])
    along = mask[ys].cumsum(1)
    xs = (along < _SPREAD[:, :1] * along[:, -1:]).sum(1)
    return (np.c_[xs, ys] + 0.5) / mask.shape[::-1]


def control_video(
    controls: Controls,
    frames: Sequence[int],
    size: int | tuple[int, int],
    perturbation: Perturbation | None = None,
    seed: int | Sequence[int] = 0,
) -> UInt8[np.ndarray, "frames height width 3"]:
    """Objects' points are blue and the gripper is red. Its last nine steps within `frames` trail it in green.

    Nothing before the first of `frames`, or after the one being drawn, is used. `size` is a side, or height and width.
    """
    height, width = (size, size) if isinstance(size, int) else size
    check_size(height, width)
    if not len(frames) or min(height, width) < 1 or not 0 <= min(frames) <= max(frames) < len(controls.path):
        raise UserError(f"A control video needs a size above 0, and frames from 0 to {len(controls.path) - 1}.")
    first, shown = min(frames), np.array(frames)
    points, path = controls.points[shown], controls.path[first : shown.max() + 1]
    is_blank = np.zeros(len(shown), bool)
    if perturbation:
        points, path, is_blank = _perturbed(points, path, shown - first, perturbation, np.random.default_rng(seed))

    behind = np.linspace(0, TRACE_POINTS - 1, (TRACE_POINTS - 1) * _SUBSTEPS + 1)
    times = np.maximum(shown[:, None] - first - behind, 0)
    before, after = path[np.floor(times).astype(int)], path[np.ceil(times).astype(int)]
    trail = before + (times % 1)[..., None] * (after - before)

    video, unit = np.zeros((len(shown), height, width, 3), np.uint8), max(min(height, width) / 112, 1)
    for channel, where, radius in ((_BLUE, points, unit), (_GREEN, trail, unit / 2), (_RED, trail[:, :1], 2.5 * unit)):
        _stamp(video, channel, np.where(is_blank[:, None, None], np.nan, where), radius)
    return video


def _perturbed(
    points: np.ndarray, path: np.ndarray, shown: np.ndarray, by: Perturbation, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, Bool[np.ndarray, " frames"]]:
    steps = rng.normal(0, by.drift / max(len(path) - 1, 1) ** 0.5, (2, len(path), 2))
    of_objects, of_gripper = steps.cumsum(1) - steps[:, :1]
    points = points + of_objects[shown, None] + rng.normal(0, by.jitter, points.shape)
    points[:, rng.random(points.shape[1]) < by.dropped_points] = np.nan
    return points, path + of_gripper + rng.normal(0, by.jitter, path.shape), rng.random(len(shown)) < by.dropped_frames


def _stamp(video: np.ndarray, channel: int, points: Float[np.ndarray, "frames points 2"], radius: float) -> None:
    """A disc at each point that lies in the image."""
    _, height, width, _ = video.shape
    frame, which = np.nonzero(boxes.in_image(points))
    x, y = (points[frame, which] * (width, height)).astype(int).T
    offsets = np.arange(-int(radius), int(radius) + 1)
    down, right = (offsets[axis] for axis in np.nonzero(np.hypot(offsets[:, None], offsets) <= radius))
    rows, columns = (y[:, None] + down).clip(0, height - 1), (x[:, None] + right).clip(0, width - 1)
    video.reshape(-1)[((frame[:, None] * height + rows) * width + columns) * 3 + channel] = 255
