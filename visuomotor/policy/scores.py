"""The eval.json of a model of chunks: each source's rows on its held-out steps, and their mean."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from visuomotor.data.clips import ClipSource, Picks
from visuomotor.data.sampling import ClipPool
from visuomotor.files import write_json
from visuomotor.train.run_folder import Run

FORMAT_VERSION = 1

Rows = dict[str, dict[str, float]]


class Score(NamedTuple):
    name: str
    held_out_episodes: int
    samples: int
    rows: Rows


def held_out(run: Run, sources: Sequence[ClipSource], most: int) -> Iterator[tuple[Picks, Callable[[Rows], Score]]]:
    """Evenly spaced steps of each source that can be scored, and what makes a score of its rows."""
    for number, (source, split) in enumerate(zip(sources, run.splits(), strict=True)):
        if source.dataset.action_dim and len(split.held_out):
            picks = ClipPool(number, source, split.held_out).spread(most)
            yield picks, functools.partial(Score, source.dataset.name, len(split.held_out), len(picks.start))


def write_results(
    run: Run, scores: Sequence[Score], metrics: Sequence[str], finding: Callable[[Rows], str], **more: Any
) -> dict[str, Any]:
    """Sources count equally."""
    found: dict[str, dict[str, list[float]]] = {}
    for name, row in (item for score in scores for item in score.rows.items()):
        for metric, value in row.items():
            found.setdefault(name, {}).setdefault(metric, []).append(value)
    rows = {name: {metric: float(np.mean(values)) for metric, values in row.items()} for name, row in found.items()}
    summary = finding(rows) if rows else "No source has anything held out to score."
    results = {
        "format_version": FORMAT_VERSION,
        "step": run.latest()[1],
        "headline_metrics": [metric for metric in metrics if any(metric in row for row in rows.values())],
        "findings": list(filter(None, [summary, run.unfinished()])),
        "rows": rows,
        "sources": [score._asdict() for score in scores],
        **more,
    }
    write_json(run.path / "eval.json", results)
    return results
