"""`reproduce terra` from recording to report, at a tiny size."""

import json
import math

import numpy as np

import terra_jax
from tests.helpers import TINY, snapshot
from visuomotor import cli


def test_the_comparison_runs_and_resumes(squares, tmp_path):
    settings = TINY | {"steps": 4, "refine_steps": 2, "episodes": 2, "distractor_clips": 16, "text__backbone": "random"}
    settings |= {"features__grid": 2, "calibration_clips": 64, "rows": "lapa,univla,reconstruction,eat,plus"}
    command = ["reproduce", "terra", "--workdir", str(tmp_path), "--data", str(squares), "--seed", "1"]
    command += [f"--config.{key.replace('__', '.')}={value}" for key, value in settings.items()]
    assert cli.main(command) == 0
    rows, whole = (json.loads((tmp_path / f"{name}.json").read_text()) for name in ("results", "comparison"))
    assert len(whole["sources"]) == 5 and {"first_frame", "untrained", "pca", "grid_2x2"} < set(rows)
    for name in settings["rows"].split(","):
        assert rows[name]["updates"] == 6 and "nuisance_drop" in rows[name]
        assert all(math.isfinite(rows[name][f"{part}_nmse"]) for part in ("action", "profile"))
        low, high = whole["intervals"][name]["transport_nmse_q4"]
        assert low < rows[name]["transport_nmse_q4"] < high
    assert rows["eat"]["training_tflop"] > rows["reconstruction"]["training_tflop"]
    assert f"{rows['plus']['action_nmse']:.3f}" in (tmp_path / "report.html").read_text()

    before = snapshot(tmp_path)
    assert cli.main(command) == 0
    changed = {path.name for path, content in snapshot(tmp_path).items() if content != before.get(path)}
    assert changed <= {"report.html"}  # Matplotlib salts the ids in its drawings.

    clips, plus = (
        np.random.default_rng(0).integers(0, 256, (2, 5, 8, 8, 3), np.uint8),
        terra_jax.load(tmp_path / "runs" / "plus"),
    )
    np.testing.assert_array_equal(terra_jax.load(plus.export(tmp_path / "plus")).encode(clips), plus.encode(clips))
