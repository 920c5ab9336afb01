"""What the video's own motion says: how far it lags the robot's log, and where a clicked point goes."""

import itertools
from collections.abc import Callable, Iterable, Sequence

import cv2
import numpy as np
from jaxtyping import Float

from robointer_jax.annotation import unknown
from robointer_jax.sheet import Click
from visuomotor.data import images
from visuomotor.data.images import Image

_LONGEST_LAG = 30
_LEAST_AGREEMENT, _LEAST_GAIN = 0.6, 0.05  # Of the correlation at a lag, and over that at none.
_RADIUS = 0.05  # Of the image's shorter side: the patch whose flow carries a point.
_GRID = np.stack(np.meshgrid(*[np.linspace(-1, 1, 9)] * 2), -1).reshape(-1, 2)


def video_lag(frames: Iterable[Image], positions: Float[np.ndarray, "frames 3"]) -> int:
    """The delay at which the picture changes as the hand moves, or 0 if none stands out."""
    small = (cv2.cvtColor(images.resize(frame, 64), cv2.COLOR_RGB2GRAY) for frame in frames)
    change = np.array([cv2.absdiff(*pair).mean() for pair in itertools.pairwise(small)])
    speed = np.nan_to_num(np.linalg.norm(np.diff(positions, axis=0), axis=1))
    if not (longest := min(_LONGEST_LAG, len(speed) // 4)):
        return 0

    def agreement(lag: int) -> float:
        seen, logged = change[max(lag, 0) :][: len(speed) - abs(lag)], speed[max(-lag, 0) :][: len(speed) - abs(lag)]
        return float(np.corrcoef(seen, logged)[0, 1]) if seen.std() > 1e-9 and logged.std() > 1e-9 else 0

    best = max(range(-longest, longest + 1), key=agreement)
    return best if agreement(best) > max(_LEAST_AGREEMENT, agreement(0) + _LEAST_GAIN) else 0


def track_point(frames: Callable[[int], Image], length: int, clicks: Sequence[Click]) -> Float[np.ndarray, "frames 2"]:
    """Optical flow carries each click both ways. Between two clicks, the nearer one counts for more."""
    anchors, path = {click.frame: np.array([click.x, click.y]) for click in clicks}, unknown(length, 2)
    marked = sorted(anchors)
    path[: marked[0] + 1] = _carried(frames, range(marked[0], -1, -1), anchors[marked[0]])[::-1]
    path[marked[-1] :] = _carried(frames, range(marked[-1], length), anchors[marked[-1]])
    for start, end in itertools.pairwise(marked):
        forward = _carried(frames, range(start, end + 1), anchors[start])
        backward = _carried(frames, range(end, start - 1, -1), anchors[end])[::-1]
        blend = forward + np.linspace(0, 1, len(forward))[:, None] * (backward - forward)
        path[start : end + 1] = np.where(np.isnan(backward), forward, np.where(np.isnan(forward), backward, blend))
    return path


def _carried(frames: Callable[[int], Image], order: range, point: np.ndarray) -> Float[np.ndarray, "frames 2"]:
    """NaN from where the point is lost."""
    path, greys = unknown(len(order), 2), (cv2.cvtColor(frames(frame), cv2.COLOR_RGB2GRAY) for frame in order)
    path[0] = point
    for step, (before, after) in enumerate(itertools.pairwise(greys), 1):
        size = np.array(before.shape[::-1])
        seeds = (path[step - 1] * size + _GRID * _RADIUS * size.min()).astype(np.float32)
        ends, found = _flow(before, after, seeds)
        back, found_back = _flow(after, before, ends)
        if not len(moves := (ends - seeds)[found & found_back & (np.linalg.norm(back - seeds, axis=1) < 1)]):
            break
        # The patch also shows what stands still behind the gripper, so its faster half is followed.
        speeds = np.linalg.norm(moves, axis=1)
        path[step] = path[step - 1] + np.median(moves[speeds >= np.median(speeds)], axis=0) / size
    return path


def _flow(before: np.ndarray, after: np.ndarray, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    window = [max(7, min(before.shape) // 25) | 1] * 2
    ends, found, _ = cv2.calcOpticalFlowPyrLK(before, after, points, None, winSize=window)
    return ends, found.ravel() > 0
