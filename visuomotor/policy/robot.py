"""What a policy keeps of each source: its cameras, its state, and how normalised actions become commands."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import Float, Float32

from visuomotor.config import SourceConfig
from visuomotor.data import convention
from visuomotor.data.normalization import ActionRange
from visuomotor.errors import UserError

_FARTHEST = 10  # Standard deviations.


@dataclasses.dataclass(frozen=True)
class Robot:
    name: str
    cameras: list[str]  # One for each of the policy's slots, or '' where this robot has none.
    roles: dict[str, str]  # Which of them are the `main` and the `wrist` camera.
    frames: dict[str, list[int]]  # Each camera's height and width in training.
    state_fields: dict[str, int]  # With their widths.
    state: list[tuple[str, int, int]]  # The selectors that make the state from them.
    state_mean: list[float]  # Or the middle of its range, and half its length, for a backbone that wants those.
    state_spread: list[float]
    dimensions: list[bool]
    layout: dict[str, int]  # The widths of the standard action's parts, if it has any.
    record: dict[str, Any]
    instruction: str | None  # The only one in training, which may be empty; None if there were several.
    recording: dict[str, Any] | None  # The settings with which `visuomotor record` made it.

    def standard_state(self, state: Float[np.ndarray, "... state"], width: int) -> Float32[np.ndarray, "... width"]:
        """A constant dimension becomes 0, as does the padding."""
        spread = np.array(self.state_spread)
        standard = (state.astype(np.float32) - np.array(self.state_mean)) / np.where(spread > 1e-6, spread, np.inf)
        return widened(standard.clip(-_FARTHEST, _FARTHEST).astype(np.float32), width)

    def commands(self, scale: ActionRange, chunk: Float[np.ndarray, "... width"]) -> Float32[np.ndarray, "... dim"]:
        """In the units and the gripper convention in which the source stored its actions."""
        actions = scale.denormalize(chunk[..., : len(self.dimensions)]).astype(np.float32)
        return convention.to_robot(SourceConfig(**self.record), actions, self.layout)


def widened(values: np.ndarray, width: int) -> np.ndarray:
    return np.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, width - values.shape[-1])])


def stored_robots(record: Mapping[str, Any], origin: object) -> list[tuple[Robot, ActionRange]]:
    """From a run.json."""
    try:
        pairs = zip(record["robots"], record["action_ranges"], strict=True)
        found = [(Robot(**robot), ActionRange(**scale)) for robot, scale in pairs]
        for robot, scale in found:
            state = sum(stop - start for _, start, stop in robot.state)
            shapes = [np.isfinite(np.array(x, float)).sum() for x in (*scale, robot.state_mean, robot.state_spread)]
            if shapes != [len(robot.dimensions)] * 2 + [state] * 2:
                raise ValueError(f"those of {robot.name} are incomplete")
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(
            f"{origin} lacks the statistics that scale the policy's state and actions ({error}). Restore its run.json."
        ) from error
    return found
