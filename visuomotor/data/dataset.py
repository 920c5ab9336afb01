"""Datasets and episodes: views of the sidecar index that read single frames from the shards."""

from __future__ import annotations

import dataclasses
import functools
import operator
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import google_crc32c
import numpy as np
from jaxtyping import Bool, Float32, Int, Shaped, UInt8, UInt64

from visuomotor.data import images
from visuomotor.data.index import Arrays
from visuomotor.errors import UserError
from visuomotor.files import digest

_RESERVED_SPLIT = re.compile(r"(^|_)(e?val|test|dev($|_)|held_?out|holdout)", re.IGNORECASE)
_INSTRUCTIONS = ("language_instruction", "observation/natural_language_instruction", "natural_language_instruction")


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """The episodes of all splits, `train` first."""

    name: str
    format: str
    root: Path  # The folder that holds all its versions.
    path: Path
    index: Arrays
    shards: Sequence[Path]
    shard_splits: Sequence[str]
    chosen_camera: str = ""
    chosen_action: str = ""
    config_key: str = "data"  # Where messages tell the user to make those choices.

    def choose(self, camera: str, action: str, config_key: str = "data") -> Dataset:
        return dataclasses.replace(self, chosen_camera=camera, chosen_action=action, config_key=config_key)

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
        return np.array([bool(_RESERVED_SPLIT.search(name)) for name in self.shard_splits])[self.index["shard"]]

    @functools.cached_property
    def first_steps(self) -> Int[np.ndarray, " episodes+1"]:
        """Where each episode begins in the per-step arrays, then where the last one ends."""
        return np.concatenate([[0], np.cumsum(self.lengths)])

    @functools.cached_property
    def fingerprint(self) -> str:
        """Names the content. A moved or copied dataset keeps it."""
        return digest(self.ids.tobytes(), self.index["shard"].tobytes(), self.shard_splits)

    @functools.cached_property
    def frame_tables(self) -> Arrays:
        return {name.removeprefix("observation/"): table for name, table in self._group("frames/").items()}

    @functools.cached_property
    def fields(self) -> Arrays:
        """The small tensors, each with a row for every step of the dataset."""
        return self._group("field/")

    @functools.cached_property
    def cameras(self) -> dict[str, tuple[int, int]]:
        """Each camera's height and width in the first frame."""
        first = next((episode for episode in self if len(episode)), None)
        if first is None:
            return {}
        return {name: first.frames(name, [0]).shape[1:3] for name in self.frame_tables}

    @functools.cached_property
    def camera(self) -> str:
        """The camera to train on."""
        name, candidates = self.chosen_camera.removeprefix("observation/"), list(self.frame_tables)
        return self._choose("camera", [name] if name else [], candidates, candidates)[0]

    @property
    def action_candidates(self) -> list[str]:
        return [name for name in self.fields if name.split("/")[0] in ("action", "actions")]

    @functools.cached_property
    def action_fields(self) -> list[str]:
        """The fields that, side by side, are the action."""
        names = [name.strip() for name in self.chosen_action.split(",") if name.strip()]
        return self._choose("action", names, self.action_candidates, list(self.fields))

    @property
    def action_dim(self) -> int:
        return self.actions(slice(0)).shape[-1]

    def actions(self, steps: slice | Int[np.ndarray, " steps"]) -> Float32[np.ndarray, "steps dim"]:
        """The actions at steps counted from the start of the dataset."""
        parts = [self.fields[name][steps] for name in self.action_fields]
        flat = [part.reshape(len(part), np.prod(part.shape[1:], dtype=int)) for part in parts]
        return np.concatenate(flat, axis=1, dtype=np.float32)

    @functools.cached_property
    def _instructions(self) -> tuple[UInt8[np.ndarray, " bytes"], Int[np.ndarray, " episodes+1"]]:
        for name in _INSTRUCTIONS:
            if f"text/{name}" in self.index:
                return self.index[f"text/{name}"], np.concatenate([[0], np.cumsum(self.index[f"text_size/{name}"])])
        return np.zeros(0, np.uint8), np.zeros(len(self) + 1, int)

    def _group(self, prefix: str) -> Arrays:
        return {name.removeprefix(prefix): array for name, array in self.index.items() if name.startswith(prefix)}

    def _choose(self, what: str, chosen: list[str], candidates: list[str], allowed: list[str]) -> list[str]:
        unknown = [name for name in chosen if name not in allowed]
        if not unknown and (chosen or len(candidates) == 1):
            return chosen or candidates
        if not allowed:
            raise UserError(f"{self.path} has no field that could be the {what}. Give a dataset that has one.")
        if unknown:
            fault = f"has no {what} named '{unknown[0]}'"
        else:
            fault = f"has several {what} fields" if candidates else f"has no field named `{what}`, which scoring needs"
        value = "NAME" if what == "camera" else "NAME[,NAME...]"
        raise UserError(
            f"{self.name} {fault}. The candidates are: {', '.join(candidates or allowed)}. Choose with "
            f"--config.{self.config_key}.{what}={value}, or open_dataset(path, {what}=...) in Python."
        )


@dataclasses.dataclass(frozen=True)
class Episode:
    dataset: Dataset
    number: int

    def __len__(self) -> int:
        return int(self.dataset.lengths[self.number])

    @property
    def split(self) -> str:
        return self.dataset.shard_splits[self._shard]

    @property
    def instruction(self) -> str:
        """The first instruction that is not empty, or ''."""
        text, starts = self.dataset._instructions
        return text[starts[self.number] : starts[self.number + 1]].tobytes().decode(errors="replace")

    @property
    def actions(self) -> Float32[np.ndarray, "steps dim"]:
        return self.dataset.actions(self._steps)

    def field(self, name: str) -> Shaped[np.ndarray, "steps ..."]:
        """A small tensor by its path in a step, such as `observation/state`."""
        if name not in self.dataset.fields:
            raise UserError(f"{self.dataset.name} has no field '{name}'. It has: {', '.join(self.dataset.fields)}.")
        return self.dataset.fields[name][self._steps].copy()

    def frames(self, camera: str, steps: Iterable[int]) -> UInt8[np.ndarray, "steps height width 3"]:
        """RGB frames at their stored size."""
        frames = list(self.read_frames(camera, steps))
        if len({frame.shape for frame in frames}) > 1:
            raise UserError(f"Frames of '{camera}' differ in size in {self._place}. Read them one at a time.")
        return np.stack(frames) if frames else np.zeros((0, *self.dataset.cameras[camera], 3), np.uint8)

    def read_frames(
        self, camera: str, steps: Iterable[int], shrink_to: int = 0
    ) -> Iterator[UInt8[np.ndarray, "height width 3"]]:
        """Reads, verifies and decodes only the frames asked for. `images.decode` explains `shrink_to`."""
        if camera not in self.dataset.frame_tables:
            names = ", ".join(self.dataset.frame_tables)
            raise UserError(f"{self.dataset.name} has no camera '{camera}'. It has: {names}.")
        table = self.dataset.frame_tables[camera][self._steps]
        with self.dataset.shards[self._shard].open("rb", buffering=0) as shard:
            for step in steps:
                if not -len(table) <= step < len(table):
                    raise IndexError(f"Episode {self.number} has {len(table)} steps, so there is no step {step}.")
                offset, size, crc = table[step].item()
                data = os.pread(shard.fileno(), size, offset)
                try:
                    if google_crc32c.value(data) != crc:
                        raise ValueError("it fails its checksum, so the shard is corrupt")
                    frame = images.decode(data, shrink_to)
                except ValueError as error:
                    raise UserError(
                        f"Cannot read frame {step} of '{camera}' in {self._place}: {error}. Replace this shard."
                    ) from error
                yield frame

    @property
    def _shard(self) -> int:
        return int(self.dataset.index["shard"][self.number])

    @property
    def _steps(self) -> slice:
        return slice(*self.dataset.first_steps[self.number : self.number + 2])

    @property
    def _place(self) -> str:
        return f"episode {self.number} ({self.dataset.shards[self._shard]})"
