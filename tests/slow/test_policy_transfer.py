"""Pretraining on a mixture with video, fine-tuning on another robot, and the VLM backbone."""

import json
import os

import numpy as np
import pytest
from flax.traverse_util import flatten_dict

from tests.helpers import (
    POLICY,
    TINY_VLM,
    python,
    refusal,
    train,
    train_arguments,
    two_arms,
    write_lerobot,
    write_videos,
)
from tests.test_bases import PI05
from tests.test_policy import assert_served_as_evaluated
from visuomotor import UserError, load_policy, open_dataset, write_rlds
from visuomotor.backbones.pretrained import find_vlm
from visuomotor.train.metrics import read_metrics
from visuomotor.train.run_folder import open_run

ARMS = {"observation__cameras": "main,left_wrist,right_wrist", "data__sources__arms__camera": "image", "horizon": 25}
ARMS |= {"data__sources__arms__state": "observation/joints,observation/grip"}
_SPLIT = """
import sys, numpy, visuomotor
from visuomotor.policy import weights
weights.fits_one_device = lambda size: False
policy = visuomotor.load_policy(sys.argv[1])
assert not policy.network.variables["backbone"]["vlm"]["decoder"]["block_0"]["up"]["kernel"].is_fully_replicated
numpy.save(sys.argv[2], policy.act([policy.example()]))
"""


@pytest.fixture(scope="module")
def arms(tmp_path_factory):
    return write_rlds(tmp_path_factory.mktemp("data") / "arms", [two_arms(seed) for seed in range(300, 310)])


def weights(folder):
    run = open_run(folder)
    return [flatten_dict(tree, sep="/") for tree in run.model(run.spans[0])]


def test_a_mixture_with_video_pretrains_a_robot_of_another_width(squares, arms, finished, tmp_path, capsys):
    terra = POLICY | {"preset": "terra/policy_small", "tokenizer": finished, "steps": 150, "checkpoint_every": 150}
    mixture = [squares, write_lerobot(tmp_path / "lerobot"), write_videos(tmp_path / "videos")]
    base = train(mixture, tmp_path / "base", **terra)
    rows = read_metrics(base)
    assert all(np.mean([row[term] for row in rows[-20:]]) < 0.8 * rows[0][term] for term in ("latent", "actions"))
    with pytest.raises(UserError, match=r"The run has: squares, lerobot\.$"):
        load_policy(base)
    assert_served_as_evaluated(base, "squares")

    started = weights(train(arms, tmp_path / "tuned", **terra | ARMS | {"init_from": base, "steps": 0}))[0]
    kept = {name for name, x in weights(base)[0].items() if np.array_equal(x, started.get(name))}
    fresh = {"/".join(name.split("/")[:2]) for name in set(started) - kept}
    assert fresh == {"backbone/state", "head/actions_in", "head/actions_out", "head/places"} | {
        f"backbone/camera_{n}{part}" for n in (1, 2) for part in ("", "_cells")
    }
    rows = read_metrics(tuned := train(arms, tmp_path / "tuned", **terra | ARMS | {"init_from": base}))
    assert np.mean([row["actions"] for row in rows[-20:]]) < 0.8 * rows[0]["actions"]
    assert_served_as_evaluated(tuned)
    plain = {"init_from": base, "steps": 0, "target__kind": "actions", "backbone__queries": 2}
    assert weights(train(squares, tmp_path / "plain", **terra | plain))[0]["backbone/queries"].shape == (2, 16)
    wider = train_arguments(arms, tmp_path / "wider", **terra | ARMS | {"init_from": base, "head__width": 32})
    assert "head.width: 16 there, 32 here" in refusal(capsys, wider)


def test_lora_on_a_vlm_with_two_arm_chunks_and_a_continuous_tokenizer(arms, finished, tmp_path):
    settings = (
        POLICY | TINY_VLM | ARMS | {"preset": "uvt/adapter", "tokenizer": finished, "optimizer__learning_rate": 3e-3}
    )
    run = train(arms, tmp_path / "run", **settings | {"batch_size": 8, "dtype": "float32"})
    assert json.loads((run / "vae" / "eval.json").read_text())["rows"]["decoded"]["latent_nmse"] < 1
    (params, state), published = (
        weights(run),
        {name: leaf[()] for name, leaf in flatten_dict(find_vlm("random").weights(), sep="/").items()},
    )
    assert all(np.array_equal(x, published[name.removeprefix("backbone/vlm/")]) for name, x in state.items())
    assert all(np.abs(x).max() > 0 for name, x in params.items() if name.endswith("lora_up"))
    assert sorted(path.name for path in (run / "backbone").iterdir()) == ["config.json", "tokenizer.json"]
    assert_served_as_evaluated(run, atol=1e-4)
    policy = load_policy(run)
    alone, beside = (
        policy.act([policy.example() | {"prompt": text} for text in texts])[0] for texts in (["go"], ["go", "x" * 200])
    )
    np.testing.assert_allclose(beside, alone, atol=1e-4)
    with pytest.raises(UserError, match="the policy takes 272"):
        policy.infer(policy.example() | {"prompt": "x" * 300})


def test_pi05_with_a_state_in_its_prompt_and_a_moving_average(squares, tmp_path):
    own = {"observation__state": True, "backbone__text_tokens": 56, "data__held_out_fraction": 0.25, "steps": 6}
    run = open_run(train(squares, tmp_path / "run", **PI05 | own | {"optimizer__learning_rate": 0.01}))
    states = np.vstack([open_dataset(squares)[n].field("observation/state") for n in run.splits()[0].train])
    policy, (params, state) = load_policy(run.path), run.model(run.spans[0])
    ends = policy.robot.standard_state(np.percentile(states, [1, 99], axis=0), 2)
    np.testing.assert_allclose(ends, [[-1, -1], [1, 1]], atol=1e-5)
    served, averaged, latest = (
        tree["head"]["time_in"]["kernel"] for tree in (policy.network.variables, state["average"], params)
    )
    start = find_vlm("random-pi05").weights()["expert"]["time_in"]["kernel"][()]
    assert np.array_equal(served, averaged) and 0 < abs(averaged - start).sum() < abs(latest - start).sum()
    assert_served_as_evaluated(run.path, atol=1e-4)

    python("-c", _SPLIT, run.path, tmp_path / "split.npy", env=os.environ | {"JAX_NUM_CPU_DEVICES": "4"})
    np.testing.assert_allclose(np.load(tmp_path / "split.npy"), policy.act([policy.example()]), atol=1e-4)
