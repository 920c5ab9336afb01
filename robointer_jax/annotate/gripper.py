"""A two-fingered gripper's key points and box, seen through a camera.

In the hand's frame z points to the fingertips, and y from the left finger to the right one.
"""

import numpy as np
from jaxtyping import Float

from robointer_jax import boxes
from robointer_jax.annotate.robot_log import Log
from robointer_jax.annotation import Boxes
from robointer_jax.camera import Camera, Poses
from robointer_jax.derive import KeyPoints
from robointer_jax.settings import Annotating

_HALF_DEPTH, _BESIDE = 0.015, 0.005  # Metres by which fingers and palm stand out, along x and y.


def placed(poses: Poses, points: Float[np.ndarray, "#frames points 3"]) -> Float[np.ndarray, "frames points 3"]:
    """Points of the hand in the robot's frame. A hand whose rotation is not known is taken to keep one."""
    rotations = np.where(np.isnan(poses[:, :3, :3]), np.eye(3), poses[:, :3, :3])
    return poses[:, None, :3, 3] + points @ rotations.swapaxes(1, 2)


def project_gripper(
    log: Log, camera: Camera, tool: Float[np.ndarray, " 3"], settings: Annotating
) -> tuple[KeyPoints, Boxes]:
    """`tool` is the point between the fingertips. Without the hand's rotation, only that point is known."""
    assert log.poses is not None
    _, across, along = np.eye(3)
    opening = np.ones(len(log.poses)) if log.opening is None else log.opening
    sides, back = np.outer([-0.5, 0.5], across) * settings.width, -settings.finger * along
    tips = tool + opening[:, None, None] * sides
    middle = tips.mean(1, keepdims=True)
    key_points = np.concatenate([middle, middle + back, tips + back, tips], axis=1)

    outline = np.concatenate([tips, middle + back + sides], axis=1)
    margins = np.array([[x * _HALF_DEPTH, y * _BESIDE, 0] for x in (-1, 1) for y in (-1, 1)])
    anchors = (outline[:, :, None] + margins).reshape(len(tips), -1, 3)
    seen, box = camera.project(placed(log.poses, key_points)), boxes.around(camera.project(placed(log.poses, anchors)))
    is_unturned = np.isnan(log.poses[:, 0, 0])
    seen[is_unturned, 1:], box[is_unturned] = np.nan, np.nan
    return seen, box
