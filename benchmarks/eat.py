"""Does EAT beat as many further steps of reconstruction? terra/small, from one shared first stage for each fold.

Fold k is trained with seed k. Folds 0, 1 and 2 are for reporting; settings are chosen on fold 3, which holds out other
episodes. The runs stay in --workdir, so an interrupted comparison resumes.
"""

import argparse
from pathlib import Path

import numpy as np

import terra_jax
import visuomotor
from benchmarks.timing import SHARED_RECORDINGS, emit
from terra_jax.protocol import DIMENSION_PREFIX
from visuomotor.report.table import Table
from visuomotor.sim.metaworld import record
from visuomotor.sim.recording import Recording

METRICS = ("action_nmse", "profile_nmse", "transport_nmse_q1", "transport_nmse_q4")


def compare(data: Path, fold: int, workdir: Path, overrides: dict[str, str]) -> dict[str, dict[str, float]]:
    def run(name: str, **settings: object) -> dict[str, dict[str, float]]:
        config = visuomotor.load_config("terra/small", {**overrides, "seed": fold, "data.fold": fold, **settings})
        return terra_jax.train(config, data, workdir / name)["rows"]

    run("stage1", refine_steps=0)
    refine = {"steps": 0, "init_from": str(workdir / "stage1")}
    control = run("reconstruction", **refine, **{"refine.objective": "reconstruction"})
    rows = run("eat", **refine)
    return rows | {"reconstruction": control["latent"], "eat": rows["latent"]}


def default_datasets(workdir: Path) -> list[Path]:
    """The demo's sample is too small for four folds, so this records more episodes, from another seed."""
    recorded = workdir / "data" / "metaworld"
    if not any(recorded.glob("[!.]*")):
        record(recorded, Recording(episodes=20, max_steps=100, seed=1))
    return [path for path in (SHARED_RECORDINGS, recorded) if path.exists()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workdir", type=Path, default=Path("runs/eat"))
    parser.add_argument(
        "--data", type=Path, action="append", help="default: cr5_banana if present, and a Meta-World recording"
    )
    parser.add_argument("--folds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--set", nargs="*", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    overrides = dict(setting.split("=", 1) for setting in arguments.set)

    results = {}
    for data in arguments.data or default_datasets(arguments.workdir):
        folds = [compare(data, k, arguments.workdir / data.name / f"fold{k}", overrides) for k in arguments.folds]
        means = {
            name: {metric: float(np.mean([fold[name][metric] for fold in folds])) for metric in row}
            for name, row in folds[0].items()
            if name != "latent"
        }
        dims = [metric for metric in means["eat"] if metric.startswith(DIMENSION_PREFIX)]
        print(data.name, *(Table.from_rows(means, metrics).as_text() for metrics in (METRICS, dims)), "", sep="\n")
        results[data.name] = {
            name: {"mean": means[control][metric] - means[row][metric]}
            | {"folds": [fold[control][metric] - fold[row][metric] for fold in folds]}
            for name, row, control, metric in [
                ("action_gain", "eat", "reconstruction", "action_nmse"),
                ("far_transport_gain", "eat", "reconstruction", "transport_nmse_q4"),
                ("gain_over_first_frame", "first_frame_and_latent", "first_frame", "action_nmse"),
            ]
        }
    emit(results)


if __name__ == "__main__":
    main()
