"""What a dataset's fields say of the hand: its pose, and how far it is open."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.spatial.transform import Rotation

from robointer_jax.camera import matrices
from robointer_jax.settings import DOWN, Annotating
from visuomotor.data.dataset import Dataset, Episode
from visuomotor.data.selectors import Selector, parse_selectors, width_of
from visuomotor.errors import UserError
from visuomotor.sim.recording import recording_of

_METAWORLD = {"gripper": "observation/state[3]", "gripper_range": "0,1", "position": "observation/state[0:3]"}
_SAWYER = {"rotation": DOWN, "reach": 0.045, "width": 0.1, "finger": 0.09}
_EPISODES_FOR_RANGE = 200
_FARTHEST = 20  # Metres. Positions beyond are in another unit.


class Log(NamedTuple):
    poses: Float[np.ndarray, "frames 4 4"] | None  # With NaN for a rotation that is not known.
    opening: Float[np.ndarray, " frames"] | None  # 0 is shut and 1 is open.

    def delayed(self, lag: int) -> "Log":
        """Padded with its first or last step."""
        return Log(*(None if x is None else x.take(np.arange(len(x)) - lag, axis=0, mode="clip") for x in self))


def known_settings(dataset: Dataset) -> dict[str, Any]:
    return {**_METAWORLD, **_SAWYER} if recording_of(dataset) else {}


@dataclasses.dataclass(frozen=True)
class LogReader:
    dataset: Dataset
    settings: Annotating

    def __call__(self, episode: Episode) -> Log:
        return Log(self._poses(episode) if self.settings.position else None, self._opening(episode))

    def _selectors(self, option: str, width: int) -> list[Selector]:
        text = getattr(self.settings, option)
        try:
            if width_of(selectors := parse_selectors(text, self.dataset.fields)) != width:
                raise ValueError(f"it has {width_of(selectors)} values, not {width}")
        except ValueError as error:
            fields = ", ".join(f"{name} ({count})" for name, count in self.dataset.fields.items()) or "none"
            raise UserError(
                f"--{option} cannot be {text}: {error}. The fields, with their widths: {fields}."
            ) from error
        return selectors

    def _read(self, episode: Episode, option: str, width: int) -> Float[np.ndarray, "frames width"]:
        values = self.dataset.read_columns(self._selectors(option, width), *episode.steps).astype(float)
        return np.where(np.isfinite(values), values, np.nan)

    def _poses(self, episode: Episode) -> Float[np.ndarray, "frames 4 4"]:
        positions, form = self._read(episode, "position", 3), self.settings.rotation_form
        if (np.abs(positions) > _FARTHEST).any():
            raise UserError(
                f"--position reaches {np.nanmax(np.abs(positions)):.0f} in episode {episode.number}. Give metres."
            )
        rotations = np.full((len(positions), 3, 3), np.diag([1, -1, -1]) if self.settings.rotation else np.nan, float)
        if self.settings.rotation not in ("", DOWN):
            values = self._read(episode, "rotation", 4 if form == "quaternion" else 3)
            is_valid = np.linalg.norm(values, axis=1) >= 0.5 * (form == "quaternion")
            make: Any = {"quaternion": Rotation.from_quat, "axis_angle": Rotation.from_rotvec}.get(form)
            rotations[~is_valid] = np.nan
            rotations[is_valid] = (make or functools.partial(Rotation.from_euler, "xyz"))(values[is_valid]).as_matrix()
        return matrices(positions, rotations)

    def _opening(self, episode: Episode) -> Float[np.ndarray, " frames"] | None:
        if not self.settings.gripper:
            return episode.standard_actions[:, 6].astype(float) if "gripper" in self.dataset.layout else None
        (shut, wide), signal = self._range, self._read(episode, "gripper", 1)[:, 0]
        if shut == wide or not len(given := np.flatnonzero(~np.isnan(signal))):
            return None
        return ((np.interp(np.arange(len(signal)), given, signal[given]) - shut) / (wide - shut)).clip(0, 1)

    @functools.cached_property
    def _range(self) -> tuple[float, float]:
        """The signal when shut, and when open."""
        if text := self.settings.gripper_range:
            try:
                shut, wide = map(float, text.split(","))
            except ValueError:
                shut = wide = 0
            if shut == wide or not math.isfinite(shut - wide):
                raise UserError(f"--gripper-range cannot be {text}. Give two different numbers, such as 1,0.")
            return shut, wide
        some = (self.dataset[number] for number in range(min(len(self.dataset), _EPISODES_FOR_RANGE)))
        signals = [signal[~np.isnan(signal)] for episode in some for signal in self._read(episode, "gripper", 1).T]
        if not (signals := [signal for signal in signals if len(signal)]):
            return 0, 0
        low, high = np.percentile(np.concatenate(signals), [0.5, 99.5]).tolist()
        return (low, high) if np.median([signal[0] for signal in signals]) >= (low + high) / 2 else (high, low)
