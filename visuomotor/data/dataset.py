"""Datasets and episodes: views of the sidecar index under a source's record."""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Float32, Int, Shaped, UInt8, UInt64

from visuomotor.config import SourceConfig
from visuomotor.data import convention, frames
from visuomotor.data.index import Index
from visuomotor.data.selectors import Selector, parse_selectors, split_names, width_of
from visuomotor.errors import UserError
from visuomotor.files import digest

NO_ACTION = "none"
_RESERVED_SPLIT = re.compile(r"(^|_)(e?val|test|dev($|_)|held_?out|holdout)", re.IGNORECASE)
_INSTRUCTIONS = (
    "language_instruction",
    "observation/natural_language_instruction",
    "natural_language_instruction",
    "observation/instruction",
    "task",
)


class Shards(NamedTuple):
    """The pieces in which a dataset was indexed: the file with each one's encoded images, and its split."""

    folder: Path
    names: Sequence[str]
    splits: Sequence[str]

    def path(self, number: int) -> Path:
        return self.folder / self.names[number]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """The readable episodes of all splits."""

    name: str
    format: str
    root: Path  # The folder that holds all its versions.
    path: Path
    index: Index
    shards: Shards
    notes: Sequence[str] = ()  # What is missing or odd.
    record: SourceConfig = dataclasses.field(default_factory=SourceConfig)
    tasks: Mapping[int, str] = dataclasses.field(default_factory=dict)  # Instructions that episodes give by number.
    skip_damaged: bool = False
    config_key: str = "data"  # Where messages tell the user to change the record.

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, number: int) -> Episode:
        if not -len(self) <= operator.index(number) < len(self):
            raise IndexError(f"{self.name} has {len(self)} episodes, so there is no episode {number}.")
        return Episode(self, int(number) % len(self))

    def __iter__(self) -> Iterator[Episode]:
        return (Episode(self, number) for number in range(len(self)))

    def __repr__(self) -> str:
        return f"Dataset({self.name!r}, {len(self)} episodes, {self.first_steps[-1]} steps)"

    @property
    def lengths(self) -> Int[np.ndarray, " episodes"]:
        return self.index["length"]

    @property
    def ids(self) -> UInt64[np.ndarray, " episodes"]:
        """Hashes of the episodes' content."""
        return self.index["id"]

    @functools.cached_property
    def reserved(self) -> Bool[np.ndarray, " episodes"]:
        """Which episodes the dataset's own splits keep from training."""
        return np.array([bool(_RESERVED_SPLIT.search(name)) for name in self.shards.splits])[self.index["shard"]]

    @functools.cached_property
    def first_steps(self) -> Int[np.ndarray, " episodes+1"]:
        """Where each episode begins in the per-step arrays, then where the last one ends."""
        return np.concatenate([[0], np.cumsum(self.lengths)])

    @functools.cached_property
    def fingerprint(self) -> str:
        """Names the content. A moved or copied dataset keeps it."""
        return digest(self.ids.tobytes(), self.index["shard"].tobytes(), self.shards.splits)

    @functools.cached_property
    def camera_names(self) -> list[str]:
        return self.index.names("frames")

    @functools.cached_property
    def cameras(self) -> dict[str, tuple[int, int]]:
        """Each camera's height and width in its first frame."""
        firsts = {name: np.flatnonzero(self.filmed_by(name))[:1] for name in self.camera_names}
        return {
            name: next(frames.read_stored(self[episode], name, [0])).shape[:2]
            for name, some in firsts.items()
            for episode in some
        }

    def filmed_by(self, camera: str) -> Bool[np.ndarray, " episodes"]:
        """Which episodes have frames of a camera. In a partial download some may not."""
        has_frames = self.index[f"count/packets/{camera}" if frames.is_video(self, camera) else "length"] > 0
        return has_frames & ~self.damaged_in(camera)

    def damaged_in(self, camera: str) -> Bool[np.ndarray, " episodes"]:
        """Which episodes are readable but for this camera."""
        return self.index[f"count/fault/{camera}"] > 0 if f"fault/{camera}" in self.index else np.zeros(len(self), bool)

    @functools.cached_property
    def camera(self) -> str:
        """The camera to train on."""
        if not self.camera_names:
            raise UserError(f"{self.path} has no camera. Give a dataset that has one.")
        if not self.record.camera and len(self.camera_names) > 1:
            raise self.ask("camera", "has several cameras", self.camera_names)
        return self.camera_named(self.record.camera or self.camera_names[0])

    def camera_named(self, name: str) -> str:
        """A camera's short name, from that or from its whole key in the files."""
        if name not in self.camera_names and (name := frames.short_name(name)) not in self.camera_names:
            raise self.ask("camera", f"has no camera named '{name}'", self.camera_names)
        return name

    @functools.cached_property
    def bgr_cameras(self) -> list[str]:
        """The cameras whose channels are stored in reverse."""
        suspects = list(map(self.camera_named, split_names(self.record.bgr_cameras)))
        # The script that corrects Open X-Embodiment's colours writes JPEG, so a copy in PNG has not been through it.
        if suspects and not self.record.pixels and not frames.is_png(self, suspects[0]):
            raise UserError(
                f"{self.name} was released with red and blue swapped in {', '.join(suspects)}, and this copy may or "
                f"may not have been corrected. `visuomotor inspect` shows its frames as stored. If they look wrong, "
                f"set --config.{self.config_key}.pixels=raw; if right, --config.{self.config_key}.pixels=preprocessed."
            )
        return [] if self.record.pixels == "preprocessed" else suspects

    @functools.cached_property
    def fields(self) -> dict[str, int]:
        """The small tensors, with their values per step."""
        return {name: math.prod(self.index.shapes[f"field/{name}"][1:]) for name in self.index.names("field")}

    @property
    def action_candidates(self) -> list[str]:
        return [name for name in self.fields if re.match(r"actions?($|[/.])", name)]

    @functools.cached_property
    def action(self) -> str:
        """The fields that, side by side, are the stored action."""
        record, candidates = self.record, self.action_candidates
        if record.action:
            return ",".join(split_names(record.action))
        if whole := [name for name in candidates if name in ("action", "actions")]:
            return whole[0]
        if record.has_layout:
            return ",".join(filter(None, (getattr(record, part) for part in convention.PARTS)))
        # An RLDS dict also holds flags and alternatives, while LeRobot's `action.*` columns are one action's parts.
        if len(candidates) > 1 and self.format == "rlds":
            raise self.ask("action", "has several action fields", [*candidates, NO_ACTION])
        return ",".join(candidates) or NO_ACTION

    @functools.cached_property
    def action_selectors(self) -> list[Selector]:
        return parse_selectors(None if self.action == NO_ACTION else self.action, self.fields)

    @property
    def action_dim(self) -> int:
        return width_of(self.action_selectors)

    @functools.cached_property
    def layout(self) -> dict[str, list[Selector]]:
        """The parts of the standard action that this robot has."""
        texts = {part: getattr(self.record, part) for part in convention.PARTS}
        return {part: parse_selectors(text, self.fields) for part, text in texts.items() if text}

    @property
    def layout_widths(self) -> dict[str, int]:
        return {part: width_of(selectors) for part, selectors in self.layout.items()}

    @property
    def dimension_mask(self) -> Bool[np.ndarray, " dim"]:
        return convention.dimension_mask(self.layout_widths) if self.layout else np.ones(self.action_dim, bool)

    def read_columns(self, selectors: Sequence[Selector], start: int, stop: int) -> Float32[np.ndarray, "steps dim"]:
        """At steps counted from the start of the dataset."""
        parts = [
            self.index.rows(f"field/{field}", start, stop).reshape(stop - start, self.fields[field])[:, begin:end]
            for field, begin, end in selectors
        ]
        return np.concatenate([np.zeros((stop - start, 0)), *parts], axis=1, dtype=np.float32)

    def standard_actions(self, start: int, stop: int) -> Float32[np.ndarray, "steps dim"]:
        """Of the episodes from `start` to `stop`, end to end. Without a layout in the record, these are as stored."""
        steps = self.first_steps[[start, stop]].tolist()
        if not self.layout:
            return self.read_columns(self.action_selectors, *steps)
        parts = {part: self.read_columns(selectors, *steps) for part, selectors in self.layout.items()}
        return convention.to_standard(self.record, parts, self.lengths[start:stop])

    def robot_actions(self, actions: Float[np.ndarray, "... dim"]) -> Float[np.ndarray, "... stored_dim"]:
        """Standard actions as this robot takes them: its translation, rotation and gripper, side by side."""
        return convention.to_robot(self.record, np.asarray(actions), self.layout_widths)

    def ask(self, key: str, fault: str, candidates: Sequence[str]) -> UserError:
        value = "NAME" if key == "camera" else "NAME[,NAME...]"
        return UserError(
            f"{self.name} {fault}. The candidates are: {', '.join(candidates)}. Choose with "
            f"--config.{self.config_key}.{key}={value}, or open_dataset(path, {key}=...) in Python."
        )


@dataclasses.dataclass(frozen=True)
class Episode:
    dataset: Dataset
    number: int

    def __len__(self) -> int:
        return int(self.dataset.lengths[self.number])

    @property
    def split(self) -> str:
        return self.dataset.shards.splits[self.shard]

    @property
    def instruction(self) -> str:
        """The first instruction that is not empty, or ''."""
        index, chosen = self.dataset.index, self.dataset.record.text
        if not chosen and "task" in index and (task := self.dataset.tasks.get(int(index["task"][self.number]))):
            return task
        name = chosen or next((name for name in _INSTRUCTIONS if f"text/{name}" in index), None)
        return index.entry(f"text/{name}", self.number).tobytes().decode(errors="replace") if name else ""

    @property
    def actions(self) -> Float32[np.ndarray, "steps dim"]:
        """As stored."""
        return self.dataset.read_columns(self.dataset.action_selectors, *self.steps)

    @property
    def standard_actions(self) -> Float32[np.ndarray, "steps dim"]:
        return self.dataset.standard_actions(self.number, self.number + 1)

    @property
    def action_mask(self) -> Bool[np.ndarray, "steps dim"]:
        """Which standard actions are real."""
        mask = np.tile(self.dataset.dimension_mask, (len(self), 1))
        mask[-1:, :6] &= self.dataset.record.motion != "state"  # No state follows the last.
        return mask

    @property
    def camera(self) -> str:
        """The camera to train on. The record's `other_camera` takes half of the episodes."""
        other = self.dataset.record.other_camera
        return self.dataset.camera_named(other) if other and self.dataset.ids[self.number] % 2 else self.dataset.camera

    def field(self, name: str) -> Shaped[np.ndarray, "steps ..."]:
        """A small tensor by its name in the files, such as `observation/state`."""
        if name not in self.dataset.fields:
            raise UserError(f"{self.dataset.name} has no field '{name}'. It has: {', '.join(self.dataset.fields)}.")
        return self.dataset.index.rows(f"field/{name}", *self.steps).copy()

    def frames(self, camera: str, steps: Iterable[int]) -> UInt8[np.ndarray, "steps height width 3"]:
        """RGB frames at their stored size."""
        camera = self.dataset.camera_named(camera)
        read = frames.CACHE.read(self, camera, frames.checked_steps(self, steps))
        if len({frame.shape for frame in read}) > 1:
            place = f"episode {self.number} of {self.dataset.path}"
            raise UserError(f"Frames of '{camera}' differ in size in {place}. Read them one at a time.")
        return np.stack(read) if read else np.zeros((0, *self.dataset.cameras[camera], 3), np.uint8)

    @property
    def shard(self) -> int:
        return int(self.dataset.index["shard"][self.number])

    @property
    def steps(self) -> list[int]:
        """Where it begins and ends among the dataset's steps."""
        return self.dataset.first_steps[self.number : self.number + 2].tolist()
