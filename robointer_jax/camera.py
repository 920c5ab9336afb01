"""A pinhole camera, and the file in which users give one."""

from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self

import numpy as np
import pydantic
from jaxtyping import Float
from scipy.spatial.transform import Rotation

from visuomotor.errors import UserError, first_fault
from visuomotor.files import read_json

Poses = Float[np.ndarray, "... 4 4"]
EVERY_EPISODE = ""


class Camera(NamedTuple):
    """Its x is right, its y down and its z ahead, as in OpenCV. It has no distortion."""

    focal: Float[np.ndarray, " 2"]  # In widths and heights of the image.
    centre: Float[np.ndarray, " 2"]
    pose: Float[np.ndarray, "4 4"]  # In the robot's frame.

    @classmethod
    def from_pixels(cls, intrinsics: Float[np.ndarray, "3 3"], pose: Poses, size: tuple[int, int]) -> "Camera":
        return cls(intrinsics.diagonal()[:2] / size, intrinsics[:2, 2] / size, pose)

    def project(self, points: Float[np.ndarray, "... 3"]) -> Float[np.ndarray, "... 2"]:
        """In fractions of the image. NaN behind the camera."""
        seen = (points - self.pose[:3, 3]) @ self.pose[:3, :3]
        return self.centre + self.focal * seen[..., :2] / np.where(seen[..., 2:] > 1e-6, seen[..., 2:], np.nan)

    def as_json(self, size: tuple[int, int]) -> dict[str, Any]:
        (fx, fy), (cx, cy) = (self.focal * size).tolist(), (self.centre * size).tolist()
        return {"size": list(size), "intrinsics": [[fx, 0, cx], [0, fy, cy], [0, 0, 1]], "pose": self.pose.tolist()}


def matrices(positions: Float[np.ndarray, "... 3"], rotations: Float[np.ndarray, "... 3 3"]) -> Poses:
    poses = np.tile(np.eye(4), (*positions.shape[:-1], 1, 1))
    poses[..., :3, :3], poses[..., :3, 3] = rotations, positions
    return poses


def with_angles(poses: Float[np.ndarray, "frames 4 4"]) -> Float[np.ndarray, "frames 6"]:
    """Position, then roll, pitch and yaw about fixed axes. NaN stays NaN."""
    angles, is_known = np.full((len(poses), 3), np.nan), np.isfinite(poses).all((1, 2))
    if is_known.any():
        angles[is_known] = Rotation.from_matrix(poses[is_known, :3, :3]).as_euler("xyz", suppress_warnings=True)
    return np.c_[poses[:, :3, 3], angles]


def _row(length: int, item: Any = pydantic.FiniteFloat) -> Any:
    return Annotated[list[item], pydantic.Field(min_length=length, max_length=length)]


class _Given(pydantic.BaseModel, extra="forbid"):
    intrinsics: _row(3, _row(3))  # type: ignore[valid-type]
    pose: _row(4, _row(4)) | _row(6)  # type: ignore[valid-type]
    size: tuple[pydantic.PositiveInt, pydantic.PositiveInt] | None = None

    @property
    def matrix(self) -> Poses:
        pose = np.array(self.pose)
        return pose if pose.ndim == 2 else matrices(pose[:3], Rotation.from_euler("xyz", pose[3:]).as_matrix())

    @pydantic.model_validator(mode="after")
    def _is_a_camera(self) -> Self:
        intrinsics, turn = np.array(self.intrinsics), self.matrix[:3, :3]
        if intrinsics.diagonal().min() <= 0 or not np.allclose(intrinsics[2], [0, 0, 1]):
            raise ValueError("intrinsics should be [[fx, 0, cx], [0, fy, cy], [0, 0, 1]]")
        is_rigid = np.allclose(turn @ turn.T, np.eye(3), atol=0.02) and np.linalg.det(turn) > 0
        if not (is_rigid and np.allclose(self.matrix[3], [0, 0, 0, 1])):
            raise ValueError("pose should be a rotation beside a position, above the row [0, 0, 0, 1]")
        return self


def read_cameras(path: Path, size: tuple[int, int]) -> dict[str, Camera]:
    """By episode's name, or one under EVERY_EPISODE. `size` is the frames', for a file that states no other."""
    values, cameras = read_json(path), {}
    for name, entry in ({EVERY_EPISODE: values} if {"intrinsics", "pose"} & set(values) else values).items():
        try:
            given = _Given.model_validate(entry)
        except pydantic.ValidationError as error:
            place = f"'{name}' in {path}" if name else path
            raise UserError(f"{place} is no camera: {first_fault(error)}. See docs/annotating.md.") from error
        cameras[name] = camera = Camera.from_pixels(np.array(given.intrinsics), given.matrix, given.size or size)
        if np.abs(camera.centre - 0.5).max() > 0.2:
            raise UserError(
                f"The intrinsics in {path} are not for {' x '.join(map(str, given.size or size))} pixels: their centre "
                'is far from the middle. Give the image that they are for, as "size": [WIDTH, HEIGHT].'
            )
    return cameras
