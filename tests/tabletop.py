"""A hand that carries a red block past a pinhole camera, with the truth of it, and a stand-in for SAM 2."""

import cv2
import numpy as np
from scipy.spatial.transform import Rotation

from visuomotor import write_rlds

SIZE, STEPS = (160, 120), 48
CONTACT, RELEASE = 16, 38
INTRINSICS = np.array([[170.0, 0, 80], [0, 170, 60], [0, 0, 1]])
POSE = np.eye(4)
POSE[:3, :3], POSE[:3, 3] = Rotation.from_euler("xyz", [-2.2, 0, 0.1]).as_matrix(), [0.05, -0.6, 0.55]
REACH = 0.1
OPTIONS = {
    "position": "observation/state[0:3]",
    "rotation": "observation/state[3:6]",
    "gripper": "observation/state[6]",
}
_TEXTURE = cv2.resize(np.random.default_rng(0).integers(90, 255, (6, 6), np.uint8), (14, 14))[..., None]


def pixels(points):
    """By OpenCV."""
    view = np.linalg.inv(POSE)
    return cv2.projectPoints(points.copy(), cv2.Rodrigues(view[:3, :3])[0], view[:3, 3], INTRINSICS, None)[0][:, 0]


def motion(seed):
    """The logged state, whose gripper is 1 when shut, and the fingertips' middle."""
    rng, steps = np.random.default_rng(seed), np.arange(STEPS)
    stops = rng.uniform([-0.17, -0.12, 0.02, -0.4, -0.4, -1], [0.17, 0.12, 0.2, 0.4, 0.4, 1], (4, 6))
    times = [3, 12, 20, 26, 30, 35]
    pose = (
        np.stack([np.interp(steps, times, axis[[0, 1, 1, 2, 2, 3]]) for axis in stops.T], axis=1) + np.eye(6)[3] * np.pi
    )
    shut = np.interp(steps, [12, CONTACT + 1, RELEASE, RELEASE + 3], [0, 0.7, 0.7, 0])
    return np.c_[pose[:, :3] - Rotation.from_euler("xyz", pose[:, 3:]).apply([0, 0, REACH]), pose[:, 3:], shut], pose[
        :, :3
    ]


def hand_path(seed):
    return pixels(motion(seed)[1])


def block_corners(seed):
    return (hand_path(seed)[np.arange(STEPS).clip(CONTACT, RELEASE)] + [8, -4]).round().astype(int)


def episode(seed, lag=0, instruction="put the block down"):
    frames = np.full((STEPS, *SIZE[::-1], 3), 50, np.uint8)
    for frame, (x, y), (left, top) in zip(
        frames, hand_path(seed).round().astype(int), block_corners(seed), strict=True
    ):
        frame[y - 7 : y + 7, x - 7 : x + 7], frame[top : top + 10, left : left + 12] = _TEXTURE, (230, 20, 20)
    state = motion(seed)[0].take(np.arange(STEPS) + lag, axis=0, mode="clip")
    steps = {"observation": {"image": frames, "state": state}, "action": np.gradient(state, axis=0).astype(np.float32)}
    return steps | {"language_instruction": instruction}


def write_tabletop(path, seeds=range(3), **options):
    return write_rlds(path, [episode(seed, **options) for seed in seeds], jpeg_quality=100)


def track_red(frames, length, clicks):
    for frame in range(length):
        image = frames(frame).astype(int)
        yield frame, image[..., 0] - image[..., 1] > 100


def click_hand(project, number, frames, seed=None, noise=0):
    rng = np.random.default_rng(number)
    for frame in frames:
        x, y = (hand_path(number if seed is None else seed)[frame] + rng.normal(0, noise, 2)) / SIZE
        project.click(number, frame, x, y, object=0)


def click_block(project, number):
    project.click(number, 0, *(block_corners(number)[0] + 5) / SIZE)
