"""`reproduce uvt` over three seeds: the mean success, and each row's paired gain over raw actions."""

import argparse
from pathlib import Path

import numpy as np

from benchmarks.timing import emit
from uvt_jax import comparison, reproduction
from visuomotor.files import read_json
from visuomotor.report.table import Table
from visuomotor.workers import keep_freed_memory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workdir", type=Path, default=Path("runs/uvt"), help="holds seed0, seed1 and seed2")
    parser.add_argument("--head", choices=("regression", "flow"), default="regression")
    arguments = parser.parse_args()
    keep_freed_memory()
    seeds = []
    for seed in range(3):
        if not (done := arguments.workdir / f"seed{seed}" / "comparison.json").exists():
            reproduction.reproduce(arguments.head, done.parent, seed, overrides={"rows": ",".join(reproduction.ROWS)})
        seeds.append(read_json(done)["successes"])
    successes = {
        row: {key: np.array([list(seed[row][key]) for seed in seeds]) == "1" for key in own}
        for row, own in seeds[0].items()
    }
    rows = {row: {key: x.mean() for key, x in own.items()} for row, own in successes.items()}
    gains, intervals = comparison.gains(successes)
    print(
        *(
            Table.from_rows(table, comparison.METRICS, own).as_text()
            for table, own in ((rows, None), (gains, intervals))
        ),
        sep="\n\n",
    )
    print(*comparison.findings(gains, intervals), sep="\n")
    emit({"rows": rows, "gains": gains, "intervals": intervals})


if __name__ == "__main__":
    main()
