"""The page of `visuomotor inspect`: a contact sheet and action histograms for each dataset."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from visuomotor.data.summary import Survey, facts
from visuomotor.report.page import Picture, Section, filmstrip, histograms, write_page

_EPISODES_SHOWN = 6
_MOST_HISTOGRAMS = 64
_STANDARD_NAMES = ("x", "y", "z", "rotation x", "rotation y", "rotation z", "gripper (1 is open)")


def write_dataset_page(path: Path, surveys: Sequence[Survey], summaries: Sequence[dict[str, Any]]) -> None:
    title = surveys[0].dataset.name if len(surveys) == 1 else f"{len(surveys)} datasets"
    write_page(path, title, [_section(*pair) for pair in zip(surveys, summaries, strict=True)])


def _section(found: Survey, summary: dict[str, Any]) -> Section:
    dataset = found.dataset
    blocks: list[str | Picture | list[Picture]] = [f"Warning: {warning}" for warning in summary["warnings"]]
    blocks += [f"{name.capitalize()}: {text}" for name, text in facts(summary).items() if name != "instruction"]
    for camera, shots in found.shots.items():
        shown = shots[:: -(-len(shots) // _EPISODES_SHOWN) or 1]
        captions = [f"{camera}, episode {shot.episode}: {dataset[shot.episode].instruction[:120]}" for shot in shown]
        blocks.append(
            [
                filmstrip(np.stack(shot.frames), text.removesuffix(": "))
                for shot, text in zip(shown, captions, strict=True)
            ]
        )
    if found.actions:
        dims = np.flatnonzero(dataset.dimension_mask)[:_MOST_HISTOGRAMS]
        values = {_STANDARD_NAMES[dim] if dataset.layout else str(dim): found.actions.sample[:, dim] for dim in dims}
        form = "in the standard convention" if dataset.layout else "as stored"
        blocks.append(histograms(values, f"Actions by dimension, {form}. Counts are on a logarithmic scale."))
    return Section(dataset.name, blocks)
