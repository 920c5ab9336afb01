"""Each mistake ends in one message that names its cause, and overwrites nothing."""

import json
import os
import shutil

import pytest

from tests.helpers import refusal, snapshot, train, train_arguments, write_squares
from visuomotor.train import lease
from visuomotor.train.run_folder import open_run


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"stepz": 3}, "Unknown config key 'stepz'. Did you mean 'steps'?"),
        ({"modle__width": 3}, "Unknown config key 'modle.width'. Did you mean 'model.width'?"),
        ({"camera": "image"}, "Did you mean 'data.camera'?"),
        ({"steps__more": 3}, "'steps' is a value"),
        ({"steps": "many"}, "'steps' cannot be 'many'"),
        ({"steps": 2.5}, "'steps' cannot be 2.5"),
        ({"batch_size": 1}, "'batch_size' cannot be 1"),
        ({"optimizer__learning_rate": "inf"}, "must be a finite number"),
        ({"model__heads": 5}, "multiple of heads"),
        ({"model": 5}, "'model' cannot be"),
        ({"system": "other"}, "one of: executor, lapa, planner, policy, task, terra, univla, uvt_vae, world."),
        ({"mesh__fsdp": 3}, "divisor of the number of devices"),
        ({"features__image_size": 100}, "multiple of the backbone's 14-pixel patch"),
        ({"data__camera": "wrist"}, "no camera named 'wrist'. The candidates are: image"),
        ({"data__sources__typo__camera": "image"}, "settings for 'typo'"),
        ({"data__stride": 6}, "needs 25 steps, and the longest episode has 24. Set --config.data.stride=5"),
        ({"data__stride_seconds": 0.3}, "--config.data.rate_hz"),
        ({"init_from": "absent"}, "is not a run folder"),
    ],
)
def test_bad_settings(squares, tmp_path, capsys, settings, cause):
    assert cause in refusal(capsys, train_arguments(squares, tmp_path / "run", **settings))
    assert not (tmp_path / "run").exists()


def test_bad_data(squares, tmp_path, capsys):
    def message(data):
        return refusal(capsys, train_arguments(data, tmp_path / "run"))

    assert f"{tmp_path / 'absent'} does not exist" in message(tmp_path / "absent")
    assert "too few episodes to split: 4 are" in message(write_squares(tmp_path / "few", range(4)))
    assert "hold the same episodes" in message([squares, squares.parent])
    shard = max(shutil.copytree(squares, tmp_path / "cut").glob("*.tfrecord*"))
    os.truncate(shard, shard.stat().st_size - 100)
    assert f"{shard} is truncated" in message(tmp_path / "cut")
    assert not snapshot(tmp_path / "run")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"seed": 1, "model__width": 64}, "seed: 0 there, 1 here\n  model.width: 32 there, 64 here"),
        ({"steps": 10}, "has already made 20 steps"),
        ({"refine_steps": 5}, "has already made 10 steps"),
        ({"refine_steps": 0}, "has already trained stage refine"),
    ],
)
def test_a_workdir_of_another_config(squares, run, capsys, settings, cause):
    before = snapshot(run)
    assert cause in refusal(capsys, train_arguments(squares, run, **settings))
    assert snapshot(run) == before


def test_a_workdir_of_other_data_or_weights(squares, finished, run, tmp_path, capsys):
    before = snapshot(run)
    assert "content: '12 episodes" in refusal(capsys, train_arguments(write_squares(tmp_path / "new", range(13)), run))
    assert "init_from: '' there" in refusal(capsys, train_arguments(squares, run, init_from=finished))
    backbone = shutil.copytree(run / "backbone", tmp_path / "backbone")
    (backbone / "config.json").write_text((backbone / "config.json").read_text().replace("{", '{"layer_norm_eps": 1,'))
    assert "backbone: " in refusal(capsys, train_arguments(squares, run, features__backbone=backbone))
    assert "model.heads: 2 there, 4 here" in refusal(
        capsys, train_arguments(squares, tmp_path / "child", init_from=run, model__heads=4)
    )
    assert snapshot(run) == before


def test_workdirs_that_are_not_ours_to_write(squares, run, tmp_path, capsys):
    (tmp_path / "report.html").write_text("someone's work")
    assert "not a run folder, yet it has report.html" in refusal(capsys, train_arguments(squares, tmp_path))
    assert "is a file" in refusal(capsys, train_arguments(squares, tmp_path / "report.html"))
    for inside in (squares / "run", squares.parent):
        assert "inside the dataset" in refusal(capsys, train_arguments(squares, inside))
    with lease.locked(run):
        assert "Another job" in refusal(capsys, train_arguments(squares, run))
    assert (tmp_path / "report.html").read_text() == "someone's work" and not (squares / "run").exists()


def test_a_diverged_run_saves_nothing(squares, tmp_path, capsys):
    arguments = train_arguments(squares, tmp_path / "run", optimizer__learning_rate=1e30, log_every=100)
    assert "diverged at step 2" in refusal(capsys, arguments)
    assert not open_run(tmp_path / "run").saved_steps()
    train(squares, tmp_path / "run")  # It had nothing to lose, so the folder is free for another config.


def test_a_damaged_checkpoint_names_the_way_back(squares, run, capsys):
    latest = run / "checkpoints" / "refine" / "30"
    for file in (latest / "model").rglob("d/*"):
        file.write_bytes(b"")
    assert f"The checkpoint {latest} cannot be read" in refusal(capsys, ["eval", run])
    shutil.rmtree(latest)
    assert open_run(train(squares, run)).latest()[1] == 30


def test_a_run_from_a_later_release(run, capsys):
    (run / "run.json").write_text(json.dumps({"format_version": 99}))
    assert "run format 99" in refusal(capsys, ["eval", run])
