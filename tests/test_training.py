"""The whole job through the command: outputs, resuming, and loading."""

import json
import re
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest
from tensorboardX.proto.event_pb2 import Event

import terra_jax
from terra_jax import stages
from tests.helpers import assert_trees_equal, moving_square, refusal, train, train_arguments, write_squares
from visuomotor import UserError, cli, load_config, open_dataset, write_rlds
from visuomotor.backbones.features import CachedFeatures
from visuomotor.data.formats import tfrecord
from visuomotor.train.metrics import read_metrics
from visuomotor.train.run_folder import open_run


def weights(workdir):
    run = open_run(workdir)
    return run.model(run.latest()[0])


def losses(workdir):
    return {row["step"]: row["loss"] for row in read_metrics(workdir)}


def steps(workdir):
    return [json.loads(line)["step"] for line in (workdir / "metrics.jsonl").read_text().splitlines()]


def test_a_run_writes_its_metrics_and_report(finished):
    rows = read_metrics(finished)
    assert [(row["step"], row["stage"]) for row in rows] == [
        (n, "pretrain" if n <= 20 else "refine") for n in range(1, 31)
    ]
    assert {"self", "effect", "relation", "distribution", "invariance", "input_wait"} < set(rows[-1])

    events = [
        Event.FromString(record)
        for file in (finished / "tensorboard").iterdir()
        for _, record in tfrecord.read_records(file)
    ]
    logged = {
        event.step: value.simple_value for event in events for value in event.summary.value if value.tag == "loss"
    }
    assert logged == pytest.approx(losses(finished))

    results = json.loads((finished / "eval.json").read_text())
    assert {"first_frame", "first_frame_and_latent", "untrained", "pca", "stage1", "latent"} < set(results["rows"])
    scores = results["rows"]["latent"]
    errors = [value for name, value in scores.items() if "nmse" in name]
    assert len(errors) == 5 + 2 + 1 + 8 + 4 + 2 and all(0 < value < 10 for value in errors)
    assert scores["effective_rank"] > 1 and scores["context_sensitivity"] > 0
    assert scores["distracted_net_nmse_0"] != scores["distracted_net_nmse_100"]
    page = (finished / "report.html").read_text()
    assert f"{results['rows']['latent']['action_nmse']:.3f}" in page
    assert {source[:15] for source in re.findall(r'(?:src|href)="([^"]*)', page)} == {
        "data:image/svg+",
        "data:image/jpeg",
    }


def test_training_teaches_the_latent_the_action(tmp_path):
    def drifting_colour(seed):
        colours = 128 + np.random.default_rng(seed).normal(0, 10, (25, 3)).cumsum(0).clip(-120, 120)
        frames = np.broadcast_to(colours[:-1, None, None], (24, 16, 16, 3)).astype(np.uint8)
        return {"image": frames, "action": np.diff(colours, axis=0)}

    data = write_rlds(tmp_path / "data", [drifting_colour(seed) for seed in range(120)])
    settings = {
        "steps": 600,
        "refine_steps": 0,
        "batch_size": 32,
        "checkpoint_every": 1000,
        "features.backbone": "random",
        "model.latent_dim": 3,  # In a wide latent, even random weights leave the change readable.
    }
    config = load_config("terra/debug", settings | {"log_every": 100, "optimizer.learning_rate": 2e-3})
    rows = terra_jax.train(config, data, tmp_path / "run")["rows"]
    assert rows["latent"]["net_nmse"] < rows["untrained"]["net_nmse"] - 0.1
    assert rows["first_frame_and_latent"]["net_nmse"] < rows["first_frame"]["net_nmse"] - 0.3
    assert rows["latent"]["reconstruction_nmse"] < rows["latent"]["shuffled_reconstruction_nmse"] - 0.3


def test_held_out_episodes_reach_neither_training_nor_its_statistics(squares, tmp_path, monkeypatch):
    read, original = set(), CachedFeatures._read
    monkeypatch.setattr(
        CachedFeatures, "_read", lambda self, picks, views: read.update(picks.episode) or original(self, picks, views)
    )
    monkeypatch.setattr("terra_jax.training.evaluate_run", lambda *_: {})
    terra_jax.train("terra/debug", squares, tmp_path / "run")
    [split] = open_run(tmp_path / "run").splits()
    assert read == set(split.train) and len(split.held_out) >= 3


def test_a_killed_run_resumes_to_the_same_bits(squares, finished, tmp_path):
    arguments = train_arguments(squares, run := tmp_path / "essai [1] é", checkpoint_every=2)
    for step in (9, 25):
        job = subprocess.Popen([sys.executable, "-m", "visuomotor", *arguments], stderr=subprocess.DEVNULL)
        while len(read_metrics(run)) < step and job.poll() is None:
            time.sleep(0.005)
        job.kill()
        assert job.wait() == -9 and open_run(run).latest()[1] < 30
    with (run / "metrics.jsonl").open("a") as log:
        log.write('{"step": 2')
    train(squares, run, workers=1)
    assert steps(run) == list(range(1, 31)) and losses(run) == losses(finished)
    assert_trees_equal(weights(run), weights(finished))


def test_a_finished_run_trains_no_further(squares, finished, tmp_path):
    run = train(shutil.copytree(squares, tmp_path / "moved data"), shutil.copytree(finished, tmp_path / "run"))
    assert read_metrics(run) == read_metrics(finished)
    assert (
        json.loads((run / "eval.json").read_text())["rows"] == json.loads((finished / "eval.json").read_text())["rows"]
    )


def test_step_counts_may_grow(squares, finished, tmp_path):
    run = train(squares, shutil.copytree(finished, tmp_path / "run"), refine_steps=12)
    assert steps(run) == list(range(1, 33)) and read_metrics(run)[:30] == read_metrics(finished)
    earlier, report = (read_metrics(run), weights(run)), (run / "report.html").read_text()
    train(squares, run, steps=24)
    assert [row["stage"] for row in read_metrics(run)] == ["pretrain"] * 24 + ["refine"] * 10
    kept = run / "superseded" / "1"
    assert_trees_equal((read_metrics(kept), weights(kept)), earlier)
    assert terra_jax.load(kept).step == 32 and (kept / "report.html").read_text() == report


def test_refining_another_runs_first_stage_equals_one_run(squares, finished, tmp_path):
    parent = train(squares, tmp_path / "parent", refine_steps=0)
    child = train(squares, tmp_path / "child", steps=0, init_from=parent)
    assert_trees_equal(weights(child), weights(finished))

    control = train(
        squares, tmp_path / "control", steps=0, init_from=parent, refine__objective="reconstruction", data__fold=1
    )
    assert "effect" not in read_metrics(control)[-1]
    assert not set(open_run(control).splits()[0].held_out) & set(open_run(parent).splits()[0].train)

    shutil.rmtree(parent)
    train(squares, child, steps=0, init_from=parent)


def test_features_on_the_fly_train_as_cached_ones_do(squares, finished, tmp_path):
    live, cached = (
        list(losses(run).values()) for run in (train(squares, tmp_path / "run", features__cached=False), finished)
    )
    np.testing.assert_allclose(live[:20], cached[:20], rtol=1e-3)
    assert len(live) == 30


def test_sources_with_their_own_cameras_actions_and_rates(squares, tmp_path):
    def two_cameras(seed):
        episode = moving_square(seed, steps=30, size=40)
        frames = episode["observation"]["image"]
        action = {"move": episode["action"], "grip": episode["action"][:, 0] > 0}
        return {
            "observation": {"side": frames, "wrist": frames * 0},
            "action": action,
            "language_instruction": "<script>$x^$",
        }

    other = write_rlds(tmp_path / "arm.v2", [two_cameras(seed) for seed in range(20, 30)])
    own = {"camera": "side", "action": "action/move,action/grip", "rate_hz": 20}
    settings = {f"data__sources__arm_v2__{key}": value for key, value in own.items()}
    run = train(
        [squares, other], tmp_path / "run", data__stride_seconds=0.2, data__rate_hz=10, dtype="bfloat16", **settings
    )
    assert terra_jax.load(run).strides == {"squares": 2, "arm_v2": 4}
    queued = weights(run)[1]["queued_batches"]
    assert queued.sum() == 10 and queued.min() > 0
    assert [source["name"] for source in json.loads((run / "eval.json").read_text())["sources"]] == [
        "squares",
        "arm_v2",
    ]
    page = (run / "report.html").read_text()
    assert "&lt;script&gt;$x^$" in page and "<script>" not in page
    rows = json.loads((run / "eval.json").read_text())["rows"]
    assert terra_jax.evaluate(run, [squares, other.parent.rename(tmp_path / "renamed")])["rows"] == rows


def test_a_moved_run_encodes_as_in_training_with_data_and_cache_gone(squares, finished, tmp_path, monkeypatch):
    calls, original = [], stages._pretrain
    monkeypatch.setattr(stages, "_pretrain", lambda *given: calls.append((given[2], given[1].task)) or original(*given))
    run = train(data := shutil.copytree(squares, tmp_path / "data"), shutil.copytree(finished, tmp_path / "run"))
    [(inputs, task)], (params, state) = calls, weights(run)
    picks = inputs.pools[0].spread(40)
    expected = task.model.encode(params["tokenizer"], inputs.features.clean(picks), state["sigma"])
    dataset = open_dataset(data)
    clips = np.stack(
        [dataset[number].frames("image", start + 3 * np.arange(5)) for _, number, start in zip(*picks, strict=True)]
    )

    shutil.rmtree(data)
    monkeypatch.setenv("VISUOMOTOR_CACHE", str(tmp_path / "empty"))
    tokenizer = terra_jax.load(run.rename(tmp_path / "moved"))
    latents = tokenizer.encode(clips)
    assert (latents.shape, latents.dtype) == ((len(clips), 4, 64), np.float32)
    np.testing.assert_allclose(latents, expected, atol=2e-2)
    np.testing.assert_allclose(tokenizer.encode(clips[3:4]), latents[3:4], atol=2e-2)
    assert tokenizer.encode(clips[:0]).shape == (0, 4, 64)
    for wrong in (clips[0], clips[:, :4], clips / 255, clips.transpose(0, 1, 4, 2, 3)):
        with pytest.raises(UserError, match=r"uint8 RGB of shape \[clips, 5"):
            tokenizer.encode(wrong)


def test_eval_finds_moved_data_and_refuses_other_data(squares, finished, tmp_path, capsys):
    run = train(data := shutil.copytree(squares, tmp_path / "data"), shutil.copytree(finished, tmp_path / "run"))
    (run / "eval.json").unlink()
    shutil.rmtree(data)
    assert "give it with --data" in refusal(capsys, ["eval", run])
    assert "not the data" in refusal(capsys, ["eval", run, "--data", write_squares(tmp_path / "other", range(1, 13))])
    assert cli.main(["eval", str(run), "--data", str(squares)]) == 0
    assert (run / "eval.json").read_text() == (finished / "eval.json").read_text()


def test_eval_builds_no_column(squares, finished, tmp_path, own_cache):
    rows = terra_jax.evaluate(shutil.copytree(finished, tmp_path / "run"))["rows"]
    assert rows["latent"] == pytest.approx(json.loads((finished / "eval.json").read_text())["rows"]["latent"], abs=1e-3)
    assert not (own_cache / "columns").exists()
