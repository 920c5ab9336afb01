"""What `visuomotor inspect` says of a dataset, and what in it would spoil a run."""

import collections
import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float32, Int

from visuomotor.data import frames, images
from visuomotor.data.dataset import Dataset
from visuomotor.data.usable import action_passes, locate
from visuomotor.errors import UserError
from visuomotor.storage import is_remote, overlapped

THUMBNAIL = 128
_SAMPLED_EPISODES = 16
_SAMPLED_ACTIONS = 200_000
_BLACK, _STILL = 8, 0.05  # Levels out of 255: the brightest pixel, and the mean change.


class Shot(NamedTuple):
    """The first, middle and last frame of an episode."""

    episode: int
    frames: list[images.Image]


class Actions(NamedTuple):
    sample: Float32[np.ndarray, "steps dim"]  # Evenly spaced.
    constant: list[int]  # Dimensions, over every step.
    not_finite: Int[np.ndarray, " episodes"]


class Survey(NamedTuple):
    dataset: Dataset
    shots: dict[str, list[Shot]]
    actions: Actions | None  # None where there are none, or they have to be chosen.
    questions: list[str]  # What training would ask.


def survey(dataset: Dataset) -> Survey:
    questions, actions, swapped = [], None, []
    try:
        swapped = dataset.bgr_cameras
    except UserError as error:
        questions.append(str(error))
    with contextlib.suppress(UserError):
        actions = _survey_actions(dataset) if dataset.action_dim else None
    shots = {camera: _shots(dataset, camera, camera in swapped) for camera in dataset.camera_names}
    return Survey(dataset, shots, actions, questions)


def _shots(dataset: Dataset, camera: str, is_bgr: bool) -> list[Shot]:
    def shoot(number: int) -> Shot:
        last = len(dataset[number]) - 1
        stored = frames.read_stored(dataset[number], camera, [0, last // 2, last], THUMBNAIL)
        small = [images.resize(frame, THUMBNAIL) for frame in stored]
        return Shot(number, list(map(images.swap_red_and_blue, small)) if is_bgr else small)

    filmed = np.flatnonzero(dataset.filmed_by(camera))
    places = np.linspace(0, len(filmed) - 1, min(len(filmed), _SAMPLED_EPISODES)).astype(int)
    return overlapped(shoot, filmed[places].tolist(), remote=is_remote(dataset.path))


def _survey_actions(dataset: Dataset) -> Actions:
    every, samples, broken = -(-max(dataset.first_steps[-1], 1) // _SAMPLED_ACTIONS), [], []
    least, most = np.full(len(dataset.dimension_mask), np.inf), np.full(len(dataset.dimension_mask), -np.inf)
    for episodes, actions in action_passes(dataset):
        finite = np.isfinite(actions).all(1)
        broken.append(np.unique(locate(dataset, episodes, np.flatnonzero(~finite))[0]))
        actions = actions if finite.all() else actions[finite]
        least, most = (
            np.minimum(least, actions.min(0, initial=np.inf)),
            np.maximum(most, actions.max(0, initial=-np.inf)),
        )
        samples.append(actions[::every].copy())
    constant = np.flatnonzero((least == most) & dataset.dimension_mask).tolist()
    return Actions(np.concatenate(samples), constant, np.concatenate(broken))


def warnings_of(found: Survey) -> Iterator[str]:
    dataset = found.dataset
    yield from dataset.notes
    yield from found.questions
    for camera, shots in found.shots.items():
        black = sum(max(frame.max() for frame in shot.frames) < _BLACK for shot in shots)
        still = sum(np.abs(np.diff(np.array(shot.frames, np.int16), axis=0)).mean() < _STILL for shot in shots) - black
        for count, fault in ((black, "is black"), (still, "never changes")):
            if count > 0:
                yield f"The camera {camera} {fault} in {count} of the {len(shots)} episodes sampled."
    if found.actions and found.actions.constant:
        yield f"{len(found.actions.constant)} action dimensions never change: {found.actions.constant}."
    if found.actions and len(broken := found.actions.not_finite):
        yield f"Actions are NaN or infinite in {len(broken):,} episodes, the first being {broken[0]}."
    reserved, repeats = dataset.ids[dataset.reserved], len(dataset) - len(np.unique(dataset.ids))
    if leaked := np.isin(reserved, dataset.ids[~dataset.reserved]).sum():
        yield (
            f"{leaked:,} of the {len(reserved):,} validation and test episodes repeat training episodes. The copies "
            "are not used, and others are held out."
        )
    if repeats > leaked:
        yield f"{repeats - leaked:,} episodes are copies of others, and are not used."


def summarize(found: Survey) -> dict[str, Any]:
    """`action_dim` is None where the action has to be chosen among `action_candidates`, and 0 where there is none."""
    dataset, lengths, index = found.dataset, found.dataset.lengths, found.dataset.index
    splits = collections.Counter(dataset.shards.splits[shard] for shard in index["shard"].tolist())
    action, action_dim = None, None
    with contextlib.suppress(UserError):
        action, action_dim = dataset.action, dataset.action_dim
    return {
        "name": dataset.name,
        "path": str(dataset.path),
        "format": dataset.format,
        "record": dataset.record.like,
        "episodes": len(dataset),
        "steps": int(lengths.sum()),
        "splits": dict(splits),
        "episode_steps": {"min": int(lengths.min()), "median": int(np.median(lengths)), "max": int(lengths.max())},
        "rate_hz": dataset.record.rate_hz or None,
        "cameras": {name: list(size) for name, size in dataset.cameras.items()},
        "action": action,
        "action_dim": action_dim,
        "action_candidates": dataset.action_candidates,
        "fields": {
            name: f"{index.dtypes[f'field/{name}']}{list(index.shapes[f'field/{name}'][1:])}" for name in dataset.fields
        },
        "instruction": dataset[0].instruction,
        "warnings": list(warnings_of(found)),
    }


def facts(summary: dict[str, Any]) -> dict[str, str]:
    def listed(key: str, pattern: str) -> str:
        return ", ".join(pattern.format(*item) for item in summary[key].items()) or "none"

    choice = f"choose with --config.data.action among {', '.join(summary['action_candidates'])}"
    action = f"{summary['action_dim']} dimensions ({summary['action']})" if summary["action_dim"] else "none"
    record = f", read with the record {summary['record']}" if summary["record"] else ""
    rate = f" at {summary['rate_hz']:.4g} Hz" if summary["rate_hz"] else ""
    return {
        "dataset": f"{summary['name']} ({summary['format']}{record}) at {summary['path']}",
        "episodes": f"{summary['episodes']:,} ({listed('splits', '{} {:,}')})",
        "steps": f"{summary['steps']:,}{rate} (an episode has {listed('episode_steps', '{} {:,}')})",
        "cameras": listed("cameras", "{0} {1[0]}x{1[1]}"),
        "action": choice if summary["action_dim"] is None else action,
        "fields": listed("fields", "{} {}"),
        "instruction": f"{summary['instruction']!r} in episode 0",
    }


def describe(summary: dict[str, Any]) -> str:
    lines = [*facts(summary).items(), *(("warning", warning) for warning in summary["warnings"])]
    return "\n".join(f"{name:<13}{text}" for name, text in lines)
