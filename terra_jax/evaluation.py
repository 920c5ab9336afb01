"""Evaluates one run into eval.json and report.html, or several side by side."""

import collections
import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from terra_jax import findings, report
from terra_jax.config import EVALUATION_KEYS
from terra_jax.inference import LatentActionTokenizer, load, of_run
from terra_jax.metrics import NUISANCE_DROP, READER_METRICS, RECONSTRUCTION, TRANSPORT_METRICS
from terra_jax.scoring import Scoring
from terra_jax.systems import read_config
from visuomotor import cluster, hosts
from visuomotor.data.clips import ClipSource
from visuomotor.data.sources import Paths
from visuomotor.errors import UserError
from visuomotor.files import write_json
from visuomotor.report.page import Picture
from visuomotor.storage import PathLike, any_path
from visuomotor.train import reopening
from visuomotor.train.run_folder import Run

FORMAT_VERSION = 1
_HEADLINES = [*READER_METRICS[:2], "profile_nmse", *TRANSPORT_METRICS[::3], NUISANCE_DROP]
_CONTROLS = ("first_frame", "pca", "real_increments", "latent", "first_frame_and_latent")

Overrides = Mapping[str, Any] | None


def evaluate(
    workdir: PathLike, data: Paths | None = None, grids: bool = False, overrides: Overrides = None
) -> dict[str, Any]:
    """Evaluates a run's latest weights and returns what eval.json holds. Give `data` if the datasets have moved."""
    with cluster.together(any_path(workdir)):
        run = reopening.opened_with(workdir, overrides, EVALUATION_KEYS)
        run.latest()  # Says so if the run has not got far enough.
        return evaluate_run(run, sources_of(run, data), grids)


def evaluate_run(run: Run, sources: Sequence[ClipSource], grids: bool = False) -> dict[str, Any]:
    latest = of_run(run := run.pinned())
    first = next(iter(run.saved_steps()))
    was_pretrained = first.name == "pretrain" and (first.steps or latest.config.init_from)
    refined = {"stage1": of_run(run, first)} if was_pretrained and first != run.latest()[0] else {}
    tokenizers = {"untrained": untrained(latest), **refined, "latent": latest}
    scored, galleries = Scoring(run, sources, tokenizers, grids).results(report.neighbours)
    lines = findings.of_run(scored) + findings.cautions(scored, tokenizers) + list(filter(None, [run.unfinished()]))
    results = {"step": latest.step} | with_findings(scored, lines)
    if hosts.is_first():
        write_json(run.path / "eval.json", results)
        report.write_report(run, results, [[Picture(*one) for one in pair] for pairs in galleries for pair in pairs])
    return results


def compare(
    names: Sequence[PathLike],
    data: Paths | None = None,
    output: PathLike | None = None,
    grids: bool = False,
    overrides: Overrides = None,
) -> dict[str, Any]:
    """Scores tokenizers on the first one's held-out clips, into comparison.json and comparison.html.

    The first is a run folder, where the files go unless `output` names another. The rest are whatever `load` opens.
    """
    names = [names] if isinstance(names, str | os.PathLike) else names
    with cluster.together(any_path(names[0])):
        run, folder = reopening.opened_with(names[0], overrides, EVALUATION_KEYS).pinned(), any_path(output or names[0])
        tokenizers = dict(zip(_row_names(names), map(load, names), strict=True))
        sources = sources_of(run, data)
        scored, _ = Scoring(run, sources, tokenizers, grids).results()
        lines = findings.ranking(scored, list(tokenizers)) + findings.cautions(scored, tokenizers)
        results = with_findings(scored, lines + findings.other_gaps(sources, tokenizers))
        if hosts.is_first():
            write_json(folder / "comparison.json", results)
            report.write_comparison(folder / "comparison.html", "Tokenizers side by side", results)
        return results


def untrained(tokenizer: LatentActionTokenizer) -> LatentActionTokenizer:
    return dataclasses.replace(tokenizer, weights=tokenizer.weights.untrained(tokenizer.config.seed))


def sources_of(run: Run, data: Paths | None = None) -> list[ClipSource]:
    config = read_config(run.record["config"])
    return reopening.sources_of(run, config.data, config.FRAMES, data)


def with_findings(scored: Mapping[str, Any], lines: Sequence[str]) -> dict[str, Any]:
    present = {metric for row in scored["rows"].values() for metric in row}
    headlines = [metric for metric in _HEADLINES if metric in present] or [RECONSTRUCTION]
    return {"format_version": FORMAT_VERSION, "headline_metrics": headlines, "findings": list(lines), **scored}


def _row_names(names: Sequence[PathLike]) -> list[str]:
    """Each folder's name, with as many of its parents as set it apart from the others and from the controls."""
    paths: list[Path] = list(map(any_path, names))
    if repeated := [path for path, count in collections.Counter(paths).items() if count > 1]:
        raise UserError(f"{repeated[0]} is named twice. Give each tokenizer once.")

    def short(path: Path) -> str:
        for depth in range(1, len(path.parts)):
            name = "/".join(tail := path.parts[-depth:])
            is_control = name in _CONTROLS or (depth == 1 and name.startswith("grid_"))
            if not is_control and sum(other.parts[-depth:] == tail for other in paths) == 1:
                return name
        return str(path)

    return list(map(short, paths))
