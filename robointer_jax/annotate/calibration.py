"""Fits a camera, and the place of the fingertips on the hand, to clicks on the point between the fingertips."""

from collections.abc import Iterator
from typing import NamedTuple

import cv2
import numpy as np
import scipy.optimize
from jaxtyping import Float
from scipy.spatial.transform import Rotation

from robointer_jax.annotate.gripper import placed
from robointer_jax.annotation import Points
from robointer_jax.camera import Camera, Poses, matrices

FEWEST_CLICKS = 6  # Without a camera to start from.
_LEAST_SPREAD = 0.015  # Metres by which the clicked positions must stray from a line.
_WORST_ERROR = 0.02  # Of the image's diagonal.
_CLICK_ERROR = 0.004  # Likewise.
# How far off a given camera is expected to be: its rotation, position, log focal length, then the fingertips.
_DOUBT = np.array([0.1] * 3 + [0.1] * 3 + [0.05] + [0.1] * 3)
_DOUBT_OF_A_GUESS = np.array([3.0] * 6 + [0.7] + [0.1] * 3)
_FOCAL_GUESSES = (0.5, 1.0, 2.0)  # In widths.


class Calibration(NamedTuple):
    camera: Camera | None
    tool: Float[np.ndarray, " 3"]
    note: str  # For the reviewer.


def calibrate(poses: Poses, clicks: Points, size: tuple[int, int], given: Camera | None, reach: float) -> Calibration:
    """Few clicks mostly shift a given camera, and more refine all of it. A fit that misses its clicks is not used."""
    tool, is_logged = np.array([0, 0, reach]), np.isfinite(poses[:, :3, 3]).all(1)
    poses, clicks = poses[is_logged], clicks[is_logged]
    points = placed(poses, tool[None])[:, 0]
    if given and not len(clicks):
        return Calibration(given, tool, "The camera is as given. Clicks on the gripper refine it.")
    if not given and (len(clicks) < FEWEST_CLICKS or _spread(points) < _LEAST_SPREAD):
        need = f"{FEWEST_CLICKS} clicks on the gripper, in places far apart"
        return Calibration(None, tool, f"Calibration needs {need}. It has {len(clicks)}.")

    starts, doubt = ([given], _DOUBT) if given else (list(_guesses(points, clicks, size)), _DOUBT_OF_A_GUESS)
    fits = [_refined(start, tool, doubt, poses, clicks, size) for start in starts]
    _, error, camera, fitted = min(fits, key=lambda fit: fit[0], default=(0, np.inf, None, tool))
    if error > _WORST_ERROR * np.hypot(*size):
        advice = "Check them, --position and --rotation, and give --setups many if the camera moves between episodes."
        return Calibration(given, tool, f"No camera fits the {len(clicks)} clicks on the gripper. {advice}")
    return Calibration(camera, fitted, f"Calibrated from {len(clicks)} clicks, which it misses by {error:.1f} px.")


def _spread(points: Float[np.ndarray, "clicks 3"]) -> float:
    return np.linalg.svd(points - points.mean(0), compute_uv=False)[1] / len(points) ** 0.5


def _guesses(points: Float[np.ndarray, "clicks 3"], clicks: Points, size: tuple[int, int]) -> Iterator[Camera]:
    for focal in np.outer(_FOCAL_GUESSES, [1, size[0] / size[1]]):
        found, turn, shift = cv2.solvePnP(points, (clicks - 0.5) / focal, np.eye(3), None, flags=cv2.SOLVEPNP_SQPNP)
        if found:
            yield Camera(focal, np.full(2, 0.5), np.linalg.inv(matrices(shift.ravel(), cv2.Rodrigues(turn)[0])))


def _refined(
    start: Camera, tool: np.ndarray, doubt: np.ndarray, poses: Poses, clicks: Points, size: tuple[int, int]
) -> tuple[float, float, Camera, np.ndarray]:
    """The most probable camera and tool point, after their cost and the error in pixels that a quarter exceed."""

    def moved(steps: np.ndarray) -> tuple[Camera, np.ndarray]:
        turn, shift, zoom, offset = np.split(steps * doubt, [3, 6, 7])
        pose = start.pose @ matrices(shift, Rotation.from_rotvec(turn).as_matrix())
        return Camera(start.focal * np.exp(zoom), start.centre, pose), tool + offset

    def misses(steps: np.ndarray) -> Points:
        camera, point = moved(steps)
        return np.nan_to_num(camera.project(placed(poses, point[None])[:, 0]) - clicks, nan=1) * size

    def residuals(steps: np.ndarray) -> np.ndarray:
        return np.r_[misses(steps).ravel() / (_CLICK_ERROR * np.hypot(*size)), steps]

    # The second pass lets one stray click go.
    rough = scipy.optimize.least_squares(residuals, np.zeros(len(doubt)), loss="soft_l1")
    best = scipy.optimize.least_squares(residuals, rough.x, loss="cauchy", f_scale=3)
    return best.cost, float(np.percentile(np.linalg.norm(misses(best.x), axis=1), 75)), *moved(best.x)
