"""A world model's predictions of held-out episodes, at a short and a long horizon."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from robointer_jax.planner.config import MOVABLE
from robointer_jax.sources import Data, reopen_data
from robointer_jax.world import scores, stored, trials
from robointer_jax.world.config import WorldConfig
from robointer_jax.world.predicting import Predictor
from robointer_jax.world.trials import CEILING, LAST_FRAME, Film, Trial
from visuomotor import cluster, hosts
from visuomotor.data.sources import Paths
from visuomotor.errors import UserError
from visuomotor.policy.scores import Rows, Score, write_results
from visuomotor.report import run as run_report
from visuomotor.report.page import Picture, Section, filmstrip, write_page
from visuomotor.report.table import Table
from visuomotor.settings import validate
from visuomotor.storage import PathLike, any_path
from visuomotor.train.reopening import opened_with
from visuomotor.train.run_folder import Run

HEADLINES = ("psnr", "moving_psnr", "ssim", "lpips", "long_psnr", "long_moving_psnr", "long_ssim", "long_lpips")
ALL = (*scores.METRICS, *(f"long_{name}" for name in scores.METRICS))
METHOD = (
    "last_frame repeats the present, and vae is the true future; both pass through the VAE. moving_ is within the "
    "region where the true frame differs from the present. long_ feeds predictions back, and scores the last frame of "
    "each window."
)
_CHANGEABLE = ("eval.clips", "eval.windows", "eval.lpips", "sampling.steps", "sampling.guidance")
_MOST_SHOWN = 8  # Frames in a strip.


def evaluate(
    workdir: PathLike, data: Paths | None = None, grids: bool = False, overrides: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Evaluates a run's latest weights and returns what eval.json holds. Give `data` if it has moved."""
    if grids:
        raise UserError("--grids is a study of tokenizers, and this run is a world model.")
    with cluster.together(any_path(workdir)):
        model = stored.of_run(run := opened_with(workdir, overrides, [*_CHANGEABLE, *MOVABLE])).model
        return evaluate_run(run, reopen_data(run, validate(WorldConfig, run.record["config"]), data, model.frames))


def evaluate_run(run: Run, data: Data) -> dict[str, Any]:
    run = run.pinned()
    return hosts.alone(lambda: _evaluated(run, data))


def _evaluated(run: Run, data: Data) -> dict[str, Any]:
    world, scored, pictures = Predictor(stored.of_run(run)), [], list[Picture]()
    for number, split in enumerate(run.splits()):
        name, parts = data.sources[number].dataset.name, dict[str, list[Any]]()
        for prefix, trial in (horizons := trials.horizons(world, data, number, split.held_out)).items():
            films = {LAST_FRAME: trial.last_frame, "world": trial.predicted(world), CEILING: trial.ceiling}
            for row, film in films.items():
                parts.setdefault(row, []).append((prefix, trial.score(prefix + row, film)))
            pictures += strips(trial, {"world": films["world"]})
        if horizons:
            rows = {row: trials.means(trials.prefixed(found)) for row, found in parts.items()}
            scored.append(Score(name, len(np.unique(horizons[""].picks.episode)), len(horizons[""]), rows))
    results = write_results(run, scored, HEADLINES, _finding)
    summary = [*results["findings"], Table.from_rows(results["rows"], results["headline_metrics"]), METHOD]
    sections = [Section("Summary", summary), Section("Predictions", pictures or ["None."])]
    sections += [Section(f"Source: {one.name}", [Table.from_rows(one.rows, ALL)]) for one in scored]
    sections += [run_report.training(run, {"Loss": ["loss"]}), run_report.settings(run)]
    write_page(run.path / "report.html", f"World model {run.path.name}", sections)
    return results


def strips(trial: Trial, films: Mapping[str, Film]) -> list[Picture]:
    """Two clips, with a line for the truth and for each film."""
    rows, pictures = np.unique(np.array([1, 3]) * len(trial) // 4), []
    lines = [film(rows)[:, ::-1] for film in (trial.truth, *films.values())]
    lines = [line[:, :: -(-line.shape[1] // _MOST_SHOWN)][:, ::-1] for line in lines]
    for episode, present, *own in zip(
        trial.picks.episode[rows], trial.frames(rows)[:, trial.past - 1], *lines, strict=True
    ):
        caption = f"{trial.source.dataset.name}, episode {episode}: the present, then {trial.count} window(s)."
        frames = np.hstack([np.concatenate([present[None], line]) for line in own])
        pictures.append(filmstrip(frames, f"{caption} From the top: truth, {', '.join(films)}."))
    return pictures


def _finding(rows: Rows) -> str:
    metric = "moving_psnr" if "moving_psnr" in rows["world"] else "psnr"
    ours, still, best = (rows[name][metric] for name in ("world", LAST_FRAME, CEILING))
    return f"The model's {metric} is {ours:.2f} dB, against {still:.2f} for the last frame and the VAE's {best:.2f}."
