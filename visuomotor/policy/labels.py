"""What a target needs besides the actions: a column with a value for each step. Latent actions are one such."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from jaxtyping import Bool, Shaped

from visuomotor.data.clips import Picks
from visuomotor.data.columns import Column, Parts
from visuomotor.data.sources import Paths
from visuomotor.data.splits import Split
from visuomotor.errors import UserError
from visuomotor.policy import targets
from visuomotor.policy.chunks import Chunks
from visuomotor.policy.config import PolicyConfig
from visuomotor.policy.targets import Actions, Params
from visuomotor.presets import find_entry, system_of


class Labels(Protocol):
    @property
    def fingerprint(self) -> str: ...

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def entries(self) -> int:
        """Of the codebook, or 0 if the values are continuous."""

    @property
    def decoder(self) -> int:
        """The width of a network in `variables` that turns the values into actions, or 0."""

    @property
    def trained_ids(self) -> np.ndarray:
        """The episodes that the labelling models have seen."""

    @property
    def variables(self) -> Params:
        """Those of the target's that start from the labelling model's."""

    def columns(self, chunks: Chunks, splits: Sequence[Split]) -> list[Column]:
        """Each source's, built if need be."""


class TargetKind(NamedTuple):
    """What the entry point group `visuomotor.targets` holds."""

    model: type[Actions]
    labels: Callable[
        [PolicyConfig, Paths, Path, int], Labels | None
    ]  # Of a config, its data, workdir and action width.
    usual_label: tuple[int, ...] = ()  # For plans, which have no tokenizer.


def find_target(name: str) -> TargetKind:
    return find_entry("targets", name, f"target.kind is {name!r}. Set it to")


class LatentActions:
    """A tokenizer's output for the frames that each step's chunk spans."""

    def __init__(self, name: str, kind: str = "") -> None:
        """`kind` is `codes` or `latents`, if only one will do."""
        if not name:
            raise UserError(
                "This target needs latent actions. Set --config.tokenizer to a tokenizer's run folder, export or hub "
                "name. A policy on raw actions needs none: --config.target.kind=actions."
            )
        self._system = system_of(name)
        if not hasattr(self._system, "built_labels"):
            raise UserError(f"tokenizer is {name}, which is no tokenizer. Give a run of terra, lapa or univla.")
        self._tokenizer = tokenizer = self._system.load(name)
        self.shape, self.entries, self.trained_ids = (
            tokenizer.label_shape,
            tokenizer.codebook_size,
            tokenizer.trained_ids,
        )
        self.fingerprint, self.variables, self.decoder = tokenizer.fingerprint, dict[str, Any](), 0
        if kind not in ("", found := "codes" if self.entries else "latents"):
            makers = "lapa and univla give" if kind == "codes" else "terra gives"
            raise UserError(f"This target needs {kind}, which {makers}, and the tokenizer {name} gives {found}.")

    def columns(self, chunks: Chunks, splits: Sequence[Split]) -> list[Column]:
        frames = self._tokenizer.frames
        stride = max(1, round(chunks.horizon / (frames - 1)))
        clips = [dataclasses.replace(source, stride=stride, frames=frames) for source in chunks.sources]
        parts = (Parts(source, split.episodes) for source, split in zip(clips, splits, strict=True))
        return [self._system.built_labels(self._tokenizer, own) for own in parts]


def read_labels(
    columns: Sequence[Column], picks: Picks
) -> tuple[Shaped[np.ndarray, "picks ..."], Bool[np.ndarray, " picks"]]:
    """The labels, and which of them describe frames that all lie within their episode."""
    values = np.empty((len(picks.source), *columns[0].shape), columns[0].row["value"].base)
    whole = np.empty(len(picks.source), bool)
    for number in set(picks.source.tolist()):
        _, episodes, steps = picks.take(chosen := picks.source == number)
        source = columns[number].parts.source
        values[chosen], whole[chosen] = (
            columns[number].at(episodes, steps),
            steps + source.span < source.dataset.lengths[episodes],
        )
    return values, whole


def with_latent_actions(model: type[Actions]) -> TargetKind:
    return TargetKind(
        model, functools.partial(_latent_actions, model.LABELS), (4,) if model.LABELS == "codes" else (4, 64)
    )


def _latent_actions(kind: str, config: PolicyConfig, data: Paths, workdir: Path, action: int) -> Labels:
    return LatentActions(config.tokenizer, kind)


ACTIONS = TargetKind(Actions, lambda *_: None)
AUXILIARY_CODES = with_latent_actions(targets.AuxiliaryCodes)
AUXILIARY_LATENT = with_latent_actions(targets.AuxiliaryLatent)
