"""The rows of `reproduce terra`, and what terra/plus adds. tests/slow runs the command."""

import types
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special
from scipy.spatial import distance

from terra_jax.calibration import Batches, measure_whitening
from terra_jax.losses import info_nce
from terra_jax.reproduction_rows import START, Budget, row_configs
from terra_jax.stages import jittered
from tests.helpers import refusal, write_videos
from tests.properties import quick
from visuomotor.data.sampling import ClipPool
from visuomotor.data.usable import Windows


def test_every_row_has_the_same_updates_clips_and_held_out_episodes():
    clashing = {"model.modes": 3, "refine.relation_weight": 0.7}
    rows = row_configs(Budget(), 4, Path("runs"), {"data.stride": "2", "codebook.method": "fsq"} | clashing)
    shared = sum(rows.pop(START).stages.values())
    assert {"lapa", "univla", "net_only", "stage1", "reconstruction", "eat_no_inv", "eat", "plus"} <= set(rows)
    assert {sum(row.stages.values()) + shared * bool(row.init_from) for row in rows.values()} == {1200}
    assert {(r.batch_size, r.seed, r.data.fold, r.data.stride * (r.FRAMES - 1)) for r in rows.values()} == {
        (32, 4, 1, 8)
    }
    assert rows["lapa"].codebook.method == "fsq" and rows["net_only"].model.modes == 1
    assert (rows["eat_no_rel"].refine.relation_weight, rows["eat"].refine.relation_weight) == (0, 0.7)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["terra", "--config.rows=eat,lappa"], "no trained row named 'lappa'"),
        (["terra", "--config.model.widht=3"], "No row has the config key 'model.widht'"),
        (["terra", "--config.episodes=0"], "Give datasets with --data"),
        (["terra", "--seed=-1"], "'seed' cannot be -1"),
        (["terra", "--data", "phone"], "phone has no actions, so no reader can score it"),
        (["tera"], "no comparison named 'tera'. Choose one of: executors, guidance, planner, terra"),
    ],
)
def test_a_mistake_is_named_before_any_work(tmp_path, monkeypatch, capsys, words, message):
    monkeypatch.chdir(tmp_path)
    write_videos(tmp_path / "phone", [0])
    assert message in refusal(capsys, ["reproduce", *words, "--workdir", "out"])
    assert not (tmp_path / "out").exists()


def test_a_workdir_keeps_its_budget_and_other_files_are_not_replaced(squares, tmp_path, capsys):
    command = ["reproduce", "terra", "--workdir", tmp_path, "--data", squares, "--config.data.weights.metaworld_open=0"]
    (tmp_path / "results.json").write_text("mine")
    assert "not a comparison's folder, yet it has results.json" in refusal(capsys, command)
    (tmp_path / "reproduction.json").write_text('{"format_version": 1, "seed": 0, "steps": 900, "refine_steps": 300}')
    (tmp_path / "runs" / "start").mkdir(parents=True)
    assert "steps: 900 there, 1800 here" in refusal(capsys, [*command, "--config.steps=1800"])
    assert (tmp_path / "results.json").read_text() == "mine"


def test_whitening_keeps_faint_motion_and_drops_strong_flicker():
    rng = np.random.default_rng(0)
    axes = np.linalg.qr(rng.normal(size=(6, 6)))[0]
    drift = rng.normal(size=(4, 500, 1, 3, 2)) * np.arange(5)[:, None, None]
    hidden = np.concatenate([drift + 0.1 * rng.normal(size=drift.shape), 3 * rng.normal(size=(4, 500, 5, 3, 4))], -1)
    clips = (hidden @ axes + 7).astype(np.float32)
    found = measure_whitening(Batches(clips.__getitem__, 4), 2)
    whitened = (clips - found["centre"]) @ found["whitening"]
    assert np.square(whitened[:, :, 0]).mean() == pytest.approx(1, rel=1e-2)
    recoloured, motion = np.diff(whitened, axis=2).sum(2) @ found["colouring"], 4 * drift[:, :, 1] @ axes[:2]
    assert np.square(recoloured - motion).mean() < 0.01 * np.square(motion).mean()


def test_info_nce():
    left, right = 2 + np.random.default_rng(0).normal(size=(2, 7, 5))
    logits = (1 - distance.cdist(left - left.mean(0), right - right.mean(0), "cosine")) / 0.2
    expected = np.mean([special.logsumexp(logits, axis) - logits.diagonal() for axis in (0, 1)])
    assert float(info_nce(left, right)) == pytest.approx(expected, rel=1e-5)


@quick
@given(st.lists(st.integers(1, 20), min_size=1, max_size=5), st.integers(1, 6), st.integers(0, 3))
def test_a_jittered_clip_stays_near_and_within_its_episode(counts, most, skipped):
    counts = np.array(counts)
    source = types.SimpleNamespace(windows=Windows(np.full(len(counts), skipped), None), clip_counts=counts)
    picks = ClipPool(0, source, np.arange(len(counts))).spread(100)
    moved = jittered([source], picks, most, np.random.default_rng(0))
    assert (moved.episode == picks.episode).all() and (np.abs(moved.start - picks.start) <= most).all()
    assert ((skipped <= moved.start) & (moved.start < skipped + counts[moved.episode])).all()
