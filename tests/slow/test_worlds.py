"""World models in Wan's latents and over several devices, in an executor, and in their comparisons."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import robointer_jax
from robointer_jax.executor.evaluation import Offline
from robointer_jax.sources import open_data
from tests import helpers
from visuomotor import cli, load_policy, open_dataset
from visuomotor.errors import UserError
from visuomotor.policy.client import RemotePolicy
from visuomotor.train.metrics import read_metrics
from visuomotor.train.run_folder import open_run

_ON_FOUR_DEVICES = """
import sys, numpy, robointer_jax
from visuomotor import cli
assert cli.main(sys.argv[2:]) == 0
numpy.save(sys.argv[1], robointer_jax.load_world(sys.argv[-1].partition("=")[2]).imagine(numpy.zeros((8, 8, 3), "u1")))
"""
TRACES = {"plan__fields": "trace", "vlm__answer_tokens": 80}


def test_wans_latents_and_a_video_split_over_devices(annotated, tmp_path):
    own = helpers.WORLD | {"vae": "random-wan", "control__encoder": "vae", "history": 2, "data__stride": 1, "steps": 4}
    own |= {"model__change": 0, "model__layers": 2, "log_every": 1, "dtype": "float32", "dropout__history": 0.1}
    own |= {"model__width": 18, "model__heads": 3}  # They do not divide among two devices.
    world = robointer_jax.load_world(helpers.train(annotated, tmp_path / "one", **own))
    assert world.imagine(None, trace=np.full((11, 2), 0.5), guidance=2).shape == (10, 8, 8, 3)
    with pytest.raises(UserError, match="nearest valid values are 2 and 4"):
        world.imagine(None, length=3)

    own |= {"mesh__tensor": 2, "mesh__fsdp": 2, "compute__remat": True, "compute__scan": True, "eval__clips": 0}
    arguments = [*helpers.train_arguments(annotated, tmp_path / "four", **own), f"--workdir={tmp_path / 'four'}"]
    helpers.python(
        "-c", _ON_FOUR_DEVICES, tmp_path / "video.npy", *arguments, env=os.environ | {"JAX_NUM_CPU_DEVICES": "4"}
    )
    losses = [[row["loss"] for row in read_metrics(tmp_path / name)] for name in ("one", "four")]
    np.testing.assert_allclose(*losses, rtol=1e-3)
    np.testing.assert_allclose(np.load(tmp_path / "video.npy"), world.imagine(np.zeros((8, 8, 3), np.uint8)), atol=2)


def test_both_comparisons_and_then_the_guided_executor_acts(tmp_path, capsys):
    def reproduce(name, **values):
        values = {"episodes": 2, "base_steps": 20, "row_steps": 2} | values
        overrides = [f"--config.{key.replace('__', '.')}={value}" for key, value in values.items()]
        assert cli.main(["reproduce", name, "--workdir", str(tmp_path / name), *overrides]) == 0
        return json.loads((tmp_path / name / "results.json").read_text())

    rows = reproduce("world", **helpers.TINY_WORLD | {"image_size": 16, "data__held_out_fraction": 0.3, "every": 9})
    assert list(rows) == ["last_frame", "no_control", "actions", "trace", "seg_trace", "vae"]
    assert len({row["long_moving_psnr"] for row in rows.values()}) == len(rows)

    path = json.loads((tmp_path / "world/runs/base/run.json").read_text())["data"][0]["path"]
    planner = helpers.train(path, tmp_path / "planner", **helpers.PLANNER | TRACES | {"eval_samples": 0, "steps": 400})
    own = helpers.EXECUTOR | TRACES | {"planner": planner, "worlds": tmp_path / "world", "every": 15, "steps": 20}
    rows = reproduce("guidance", **own)
    assert list(rows) == ["none", "no_control", "plan_only", "world", "oracle"] and rows["world"]["malformed"] < 0.5
    assert len({row["action_l1"] for row in rows.values()}) == len(rows)
    assert reproduce("guidance", **own) == rows  # Each row resumes, with a planner or without.
    planned = ["imagine", tmp_path / "world/runs/trace", "--data", path, "--planner", planner]
    assert cli.main(list(map(str, [*planned, "--output", tmp_path / "planned.mp4"]))) == 0
    assert "Conditions: text, trace." in capsys.readouterr().err

    for folder in (planner, tmp_path / "world"):
        shutil.rmtree(folder)
    policy = load_policy(run := tmp_path / "guidance/runs/world")
    path = Path(open_run(run).record["data"][0]["path"])
    offline, dataset = Offline(policy.network, open_data(path, policy.network.config), 0), open_dataset(path)
    episode = dataset[int(offline.picks.episode[0])]
    request = {"observation/image": episode.frames("image", [0])[0], "prompt": episode.instruction}
    wanted = policy._commands(offline.predictions()["policy"][:1])
    with helpers.serving(policy) as url:
        np.testing.assert_allclose((client := RemotePolicy(url)).act([request]), wanted, atol=5e-3)
        client.close()
    assert cli.main(["rollout", str(run), "--episodes", "1", "--max-steps", "4", "--tasks", "drawer-open"]) == 0
    assert "cannot act" in helpers.refusal(capsys, ["serve", tmp_path / "guidance/runs/oracle"])
