"""Chooses the settings of `reproduce terra` on its validation fold, whose episodes no reported seed scores.

`rates` gives every row two learning rates to try. `search` changes one part of terra/plus at a time. The runs
stay in --workdir, so an interrupted job resumes.
"""

import argparse
from pathlib import Path

from benchmarks.timing import SHARED_RECORDINGS, emit
from terra_jax.evaluation import sources_of
from terra_jax.inference import of_run
from terra_jax.reproduction import simulated_sources
from terra_jax.reproduction_rows import RATES, REPORTED_FOLDS, START, Budget, row_configs
from terra_jax.scoring import Scoring
from terra_jax.training import trained
from visuomotor.report.table import Table
from visuomotor.workers import keep_freed_memory

FRESH_RATES, REFINING_RATES = (1e-3, 2e-3), (3e-4, 1e-3)
VARIATIONS: dict[str, dict[str, object]] = {
    "plus@0.002": {},
    "net_only": {"model.modes": 1},
    "four_modes": {"model.modes": 4},
    "deeper_decoder": {"model.decoder_layers": 2},
    "two_views": {"features.augmented_views": 2},
    "not_whitened": {"model.whitened_channels": 0},
    "eat_late": {"steps": 900, "refine_steps": 300},
    "no_contrast": {"refine.contrast_weight": 0, "refine.invariance_weight": 1},
    "no_reverse": {"refine.reverse": False},
    "no_jitter": {"refine.jitter": 0},
}
METRICS = ("action_nmse", "action_nmse_with_first_frame", "profile_nmse", "transport_nmse_q4")


def trials(job: str, runs: Path, only: list[str]) -> dict[str, object]:
    def configs(row: str, **settings: object) -> dict[str, object]:
        validation = {"data.fold": REPORTED_FOLDS, "distractor_clips": 0}
        return row_configs(Budget(rows=row), REPORTED_FOLDS, runs, validation | settings)

    if job == "search":
        return {name: configs("plus", **VARIATIONS[name])["plus"] for name in only or VARIATIONS}
    found = {}
    for row in only or RATES:
        shared = {name: config for name, config in configs(row).items() if name == START}
        key = "optimizer.learning_rate" if configs(row)[row].steps else "refine.learning_rate"
        found |= shared | {
            f"{row}@{rate}": configs(row, **{key: rate})[row] for rate in (REFINING_RATES if shared else FRESH_RATES)
        }
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", nargs="?", choices=["rates", "search"], default="rates")
    parser.add_argument("--workdir", type=Path, default=Path("runs/recipe"))
    parser.add_argument("--only", nargs="*", default=[], metavar="NAME", help="some rows or variations")
    arguments = parser.parse_args()
    keep_freed_memory()
    paths, runs = [*simulated_sources(Budget().episodes), *filter(Path.exists, [SHARED_RECORDINGS])], {}
    for name, config in trials(arguments.job, arguments.workdir, arguments.only).items():
        with trained(config, paths, arguments.workdir / name) as (run, _):
            runs[name] = run
    first = next(iter(runs.values()))
    rows = Scoring(first, sources_of(first), {name: of_run(run) for name, run in runs.items()}).results()[0]["rows"]
    print(Table.from_rows(rows, METRICS).as_text())
    emit({name: {metric: row.get(metric) for metric in METRICS} for name, row in rows.items()})


if __name__ == "__main__":
    main()
