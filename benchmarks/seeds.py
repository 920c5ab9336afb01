"""`reproduce terra` over three seeds: the means, and each claim's gain with its interval over sources."""

import argparse
from pathlib import Path

import terra_jax
from benchmarks.timing import SHARED_RECORDINGS, emit
from terra_jax import aggregate, findings
from terra_jax.reproduction import CLAIMS
from visuomotor.files import read_json
from visuomotor.report.table import Table
from visuomotor.workers import keep_freed_memory

METRICS = ("action_nmse", "action_nmse_with_first_frame", "profile_nmse", "transport_nmse_q4", "nuisance_drop")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workdir", type=Path, default=Path("runs/terra"), help="holds seed0, seed1 and seed2")
    folder = parser.parse_args().workdir
    keep_freed_memory()
    seeds = []
    for seed in range(3):
        if not (done := folder / f"seed{seed}" / "comparison.json").exists():
            terra_jax.reproduce(done.parent, seed, list(filter(Path.exists, [SHARED_RECORDINGS])))
        seeds.append(read_json(done))
    each_source = zip(*(seed["sources"] for seed in seeds), strict=True)
    tables = [aggregate.macro_average([source["rows"] for source in same]) for same in each_source]
    rows = aggregate.macro_average(tables)
    print(Table.from_rows(rows, METRICS, aggregate.intervals(tables)).as_text())
    print(*findings.answers({"rows": rows, "sources": [{"rows": table} for table in tables]}, CLAIMS), sep="\n")
    emit(rows)


if __name__ == "__main__":
    main()
