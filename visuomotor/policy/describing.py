"""Decides, when a run begins, which of each source's cameras and fields a policy sees."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from jaxtyping import Float, Int

from visuomotor.config import SourceConfig
from visuomotor.data.clips import ClipSource
from visuomotor.data.dataset import Dataset
from visuomotor.data.frames import short_name
from visuomotor.data.normalization import usual_range
from visuomotor.data.selectors import Selector, parse_selectors, split_names, width_of
from visuomotor.data.usable import action_passes, locate
from visuomotor.errors import UserError
from visuomotor.policy.config import ObservationConfig
from visuomotor.policy.robot import Robot
from visuomotor.settings import stated
from visuomotor.sim.recording import recording_of

log = logging.getLogger(__name__)

NONE = "none"
_STATES = ("observation/state", "observation.state", "state")


def _wrist_cameras(dataset: Dataset) -> list[str]:
    if dataset.record.wrist_camera:
        return [dataset.camera_named(dataset.record.wrist_camera)]
    return [name for name in dataset.camera_names if "wrist" in name.lower() and name != dataset.camera]


def _sole(instructions: Iterator[str]) -> str | None:
    first = next(instructions)
    return first if all(other == first for other in instructions) else None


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
    sources: Sequence[ClipSource],
    trained: Sequence[Int[np.ndarray, " episodes"]],
    config: ObservationConfig,
    instruction: Callable[[int, int], str] | None = None,
    ranged: bool = False,
) -> list[Robot]:
    """`instruction` gives that of a source's episode, if it is not the dataset's own."""
    slots = camera_slots([source.dataset for source in sources], config)
    said = instruction or (lambda source, episode: sources[source].dataset[episode].instruction)
    soles = [_sole(map(functools.partial(said, n), episodes.tolist())) for n, episodes in enumerate(trained)]
    return [_describe(*own, config, ranged) for own in zip(sources, trained, slots, soles, strict=True)]


def _describe(
    source: ClipSource,
    episodes: Int[np.ndarray, " n"],
    cameras: list[str],
    sole: str | None,
    config: ObservationConfig,
    ranged: bool,
) -> Robot:
    dataset, state = source.dataset, state_selectors(source.dataset, config)
    if config.state and not state and not dataset.record.state and dataset.action_dim:
        log.warning(f"{dataset.name} has no field of state. --config.data.sources.{dataset.name}.state names one.")
    wrists, unused = _wrist_cameras(dataset), [name for name in dataset.camera_names if name not in cameras]
    if "wrist" in split_names(config.cameras) and unused and not wrists and not dataset.record.like:
        log.warning(
            f"{dataset.name} has no known wrist camera, so the policy does not see {', '.join(unused)}. "
            f"--config.data.sources.{dataset.name}.wrist_camera names one."
        )
    mean, spread = _scaling(source, episodes, state, ranged)
    return Robot(
        name=dataset.name,
        cameras=cameras,
        roles={"main": dataset.camera} | ({"wrist": wrists[0]} if len(wrists) == 1 else {}),
        frames={name: list(dataset.cameras[name]) for name in cameras if name in dataset.cameras},
        state_fields={one.field: dataset.fields[one.field] for one in state},
        state=list(state),
        state_mean=mean,
        state_spread=spread,
        dimensions=dataset.dimension_mask.tolist(),
        layout=dataset.layout_widths,
        record=stated(dataset.record),
        instruction=sole,
        recording=recording_of(dataset),
    )


def _scaling(
    source: ClipSource, episodes: Int[np.ndarray, " n"], state: Sequence[Selector], ranged: bool
) -> tuple[list[float], list[float]]:
    """The state's mean and standard deviation, or the middle and half the length of its range."""
    if not state:
        return [], []
    batches, width = _states(source, episodes, state), width_of(list(state))
    if ranged:
        total = np.maximum(source.windows.stop - source.windows.first, 0)[episodes].sum()
        low, high, _ = usual_range(batches, total, width)
        return ((low + high) / 2).tolist(), ((high - low) / 2).tolist()
    origin, sums = None, np.zeros((3, width))
    for values in filter(len, batches):
        origin = values[0] if origin is None else origin  # So that a constant has no variance at all.
        sums += [((values - origin) ** power).sum(0) for power in range(3)]
    mean, square = sums[1:] / sums[0]
    return (origin + mean).tolist(), np.sqrt(np.maximum(square - mean**2, 0)).tolist()


def _states(
    source: ClipSource, episodes: Int[np.ndarray, " n"], state: Sequence[Selector]
) -> Iterator[Float[np.ndarray, "steps state"]]:
    """Those of the episodes' usable steps."""
    fields = ",".join(f"{field}[{start}:{stop}]" for field, start, stop in state)
    view, (first, stop) = dataclasses.replace(source.dataset, record=SourceConfig(action=fields)), source.windows
    trains = np.isin(np.arange(len(view)), episodes)
    for some, values in action_passes(view):
        owners, steps = locate(view, some, np.arange(len(values)))
        usable = (first[owners] <= steps) & (steps < stop[owners])
        for row in np.flatnonzero(usable & ~np.isfinite(values).all(1))[:1]:
            raise UserError(
                f"The state at step {steps[row]} of episode {owners[row]} in {view.path} is NaN or infinite. "
                f"Repair it, or set --config.data.sources.{view.name}.state to other fields or `{NONE}`."
            )
        yield values[usable & trains[owners]].astype(np.float64)
