"""What a policy keeps of each source: its cameras, its state, and how normalised actions become commands."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float, Float32, Int

from visuomotor.config import SourceConfig
from visuomotor.data import convention
from visuomotor.data.clips import ClipSource
from visuomotor.data.dataset import Dataset
from visuomotor.data.frames import short_name
from visuomotor.data.normalization import ActionRange
from visuomotor.data.selectors import Selector, parse_selectors, split_names, width_of
from visuomotor.data.usable import action_passes, locate
from visuomotor.errors import UserError
from visuomotor.policy.config import ObservationConfig
from visuomotor.settings import stated
from visuomotor.sim.recording import recording_of

log = logging.getLogger(__name__)

NONE = "none"
_STATES = ("observation/state", "observation.state", "state")
_FARTHEST = 10  # Standard deviations.


@dataclasses.dataclass(frozen=True)
class Robot:
    name: str
    cameras: list[str]  # One for each of the policy's slots, or '' where this robot has none.
    roles: dict[str, str]  # Which of them are the `main` and the `wrist` camera.
    frames: dict[str, list[int]]  # Each camera's height and width in training.
    state_fields: dict[str, int]  # With their widths.
    state: list[tuple[str, int, int]]  # The selectors that make the state from them.
    state_mean: list[float]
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


def _wrist_cameras(dataset: Dataset) -> list[str]:
    if dataset.record.wrist_camera:
        return [dataset.camera_named(dataset.record.wrist_camera)]
    return [name for name in dataset.camera_names if "wrist" in name.lower() and name != dataset.camera]


def _sole_instruction(dataset: Dataset, episodes: Int[np.ndarray, " n"]) -> str | None:
    first = dataset[episodes[0]].instruction
    return first if all(dataset[number].instruction == first for number in episodes) else None


def camera_slots(datasets: Sequence[Dataset], config: ObservationConfig) -> list[list[str]]:
    """Each dataset's camera in each slot. `main` and `wrist` stand for those of its record."""

    def camera(dataset: Dataset, wanted: str) -> str:
        if wanted == "main":
            return dataset.camera
        if wanted != "wrist":
            return next((name for name in (wanted, short_name(wanted)) if name in dataset.camera_names), "")
        if len(named := _wrist_cameras(dataset)) > 1:
            raise UserError(
                f"{dataset.name} has several wrist cameras. List those to use, as in "
                f"--config.observation.cameras={','.join(['main', *named])}."
            )
        return "".join(named)

    slots = []
    for wanted in dict.fromkeys(split_names(config.cameras)) if config.cameras.strip() != NONE else ():
        if any(slot := [camera(dataset, wanted) for dataset in datasets]):
            slots.append(slot)
        elif wanted != "wrist" or not slots:
            known = dict.fromkeys(name for dataset in datasets for name in dataset.camera_names)
            raise UserError(
                f"observation.cameras names '{wanted}', which no source has. They have: {', '.join(known)}."
            )
    return [[slot[number] for slot in slots] for number in range(len(datasets))]


def state_selectors(dataset: Dataset, config: ObservationConfig) -> list[Selector]:
    chosen = dataset.record.state or next((name for name in _STATES if name in dataset.fields), NONE)
    return parse_selectors(chosen if config.state and chosen != NONE else None, dataset.fields)


def describe_robots(
    sources: Sequence[ClipSource], trained: Sequence[Int[np.ndarray, " episodes"]], config: ObservationConfig
) -> list[Robot]:
    robots = []
    for source, episodes, cameras in zip(
        sources, trained, camera_slots([s.dataset for s in sources], config), strict=True
    ):
        dataset, state = source.dataset, state_selectors(source.dataset, config)
        if config.state and not state and not dataset.record.state and dataset.action_dim:
            log.warning(f"{dataset.name} has no field of state. --config.data.sources.{dataset.name}.state names one.")
        wrists, unused = _wrist_cameras(dataset), [name for name in dataset.camera_names if name not in cameras]
        if "wrist" in split_names(config.cameras) and unused and not wrists and not dataset.record.like:
            log.warning(
                f"{dataset.name} has no known wrist camera, so the policy does not see {', '.join(unused)}. "
                f"--config.data.sources.{dataset.name}.wrist_camera names one."
            )
        frames = {name: list(dataset.cameras[name]) for name in cameras if name in dataset.cameras}
        fields = {one.field: dataset.fields[one.field] for one in state}
        mean, spread = _moments(source, episodes, state)
        robots.append(
            Robot(
                name=dataset.name,
                cameras=cameras,
                roles={"main": dataset.camera} | ({"wrist": wrists[0]} if len(wrists) == 1 else {}),
                frames=frames,
                state_fields=fields,
                state=list(state),
                state_mean=mean,
                state_spread=spread,
                dimensions=dataset.dimension_mask.tolist(),
                layout=dataset.layout_widths,
                record=stated(dataset.record),
                instruction=_sole_instruction(dataset, episodes),
                recording=recording_of(dataset),
            )
        )
    return robots


def _moments(
    source: ClipSource, episodes: Int[np.ndarray, " n"], state: Sequence[Selector]
) -> tuple[list[float], list[float]]:
    """The mean and standard deviation of the state in the usable steps of training episodes."""
    if not state:
        return [], []
    fields = ",".join(f"{field}[{start}:{stop}]" for field, start, stop in state)
    view, (first, stop) = dataclasses.replace(source.dataset, record=SourceConfig(action=fields)), source.windows
    trains, sums, origin = np.isin(np.arange(len(view)), episodes), np.zeros((3, width_of(list(state)))), None
    for some, values in action_passes(view):
        owners, steps = locate(view, some, np.arange(len(values)))
        usable = (first[owners] <= steps) & (steps < stop[owners])
        for row in np.flatnonzero(usable & ~np.isfinite(values).all(1))[:1]:
            raise UserError(
                f"The state at step {steps[row]} of episode {owners[row]} in {view.path} is NaN or infinite. "
                f"Repair it, or set --config.data.sources.{view.name}.state to other fields or `{NONE}`."
            )
        if len(values := values[usable & trains[owners]].astype(np.float64)):
            origin = values[0] if origin is None else origin  # So that a constant has no variance at all.
            sums += [((values - origin) ** power).sum(0) for power in range(3)]
    mean, square = sums[1:] / sums[0]
    return (origin + mean).tolist(), np.sqrt(np.maximum(square - mean**2, 0)).tolist()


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
