"""Policies from data to commands."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest

import uvt_jax
from tests.helpers import POLICY, assert_trees_equal, refusal, request_at, serving, train, train_arguments
from visuomotor import UserError, cli, load_policy, open_dataset
from visuomotor.data.clips import ClipSource, Picks
from visuomotor.data.normalization import ActionRange
from visuomotor.policy.chunks import Chunks
from visuomotor.policy.client import RemotePolicy
from visuomotor.policy.evaluation import Offline
from visuomotor.train.metrics import read_metrics
from visuomotor.train.reopening import sources_of
from visuomotor.train.run_folder import open_run

SETTINGS = POLICY | {"steps": 300, "checkpoint_every": 200, "target__vae_steps": 400, "head__width": 32}


@pytest.fixture(scope="module")
def run(squares, lapa, tmp_path_factory):
    return train(squares, tmp_path_factory.mktemp("runs") / "uvt", tokenizer=lapa, **SETTINGS)


def assert_served_as_evaluated(run, source="", atol=2e-3):
    """A held-out episode, sent to a server step by step, against the reading that training and evaluation use."""
    policy = load_policy(run, source)
    sources = sources_of(policy.network.run, policy.network.config.data, 1)
    number = [one.dataset.name for one in sources].index(policy.robot.name)
    episode = sources[number].dataset[policy.network.run.splits()[number].held_out[0]]
    steps, scale = np.arange(len(episode)), policy.network.run.action_ranges()[number]
    offline = Offline(policy.network, sources).predict(Picks(0 * steps + number, 0 * steps + episode.number, steps))
    with serving(policy) as url:
        served = (client := RemotePolicy(url)).act([request_at(episode, step) for step in steps])
        client.close()
    assert (
        served.shape == (len(episode), policy.network.sizes.horizon, episode.actions.shape[1])
        and served.std(0).min() > 0
    )
    np.testing.assert_allclose(scale.normalize(served), offline[..., : served.shape[-1]], atol=atol)


def test_uvt_trains_its_vae_then_its_policy_and_reports_both(run, lapa):
    policy, vae = (json.loads((folder / "eval.json").read_text()) for folder in (run, run / "vae"))
    assert vae["rows"]["decoded"]["action_l1"] < 0.5 * policy["rows"]["mean_action"]["action_l1"]
    assert vae["rows"]["decoded"]["code_accuracy"] > 0.5  # Of eight codes, after six episodes.
    assert "t-SNE" in (run / "vae" / "report.html").read_text()
    first, *_, last = read_metrics(run)
    assert last["loss"] == pytest.approx(last["target"] + 0.5 * last["decoded"]) and last["loss"] < 0.7 * first["loss"]
    assert f"{policy['rows']['policy']['action_l1']:.3f}" in (run / "report.html").read_text()

    own, started = open_run(run), uvt_jax.load(run / "vae").params["action_decoder"]["hidden_1"]["kernel"]
    trained = own.model(own.spans[0])[0]["target"]["decoder"]["hidden_1"]["kernel"]
    assert 0.5 < np.corrcoef(trained.ravel(), started.ravel())[0, 1] < 0.999
    held_out = open_dataset(own.record["data"][0]["path"]).ids[own.splits()[0].held_out]
    assert len(held_out) >= 3 and not set(held_out) & {
        *open_run(lapa).trained_ids(),
        *open_run(run / "vae").trained_ids(),
    }


def test_the_server_gives_the_actions_of_the_offline_evaluation(run):
    assert_served_as_evaluated(run)


def test_targets_as_parquet_decode_to_their_own_steps_chunks(run, squares, tmp_path):
    assert cli.main(["label", str(run / "vae"), "--data", str(squares), "--output", str(tmp_path)]) == 0
    table, vae = pyarrow.parquet.read_table(tmp_path / "squares.parquet"), uvt_jax.load(run / "vae")
    decoded = np.asarray(uvt_jax.decode(vae.params["action_decoder"], np.array(table["targets"].to_pylist())))
    scale = ActionRange(**json.loads(table.schema.metadata[b"visuomotor"])["action_range"])
    recorded = scale.normalize(np.concatenate([episode.actions for episode in open_dataset(squares)]))
    assert len(table) == 288 and np.abs(decoded[:, 0] - recorded).mean() < 0.5 * np.abs(recorded).mean()


def test_it_resumes_exactly_and_serves_with_everything_else_gone(run, squares, lapa, tmp_path):
    moved = shutil.copytree(run, tmp_path / "moved")
    shutil.rmtree(moved / "checkpoints" / "policy" / "300")
    train(squares, moved, tokenizer=lapa, **SETTINGS)
    assert_trees_equal(*(open_run(folder).model(open_run(folder).spans[0]) for folder in (run, moved)))
    shutil.rmtree(moved / "vae")
    (moved / "run.json").write_text((moved / "run.json").read_text().replace(str(lapa.parent.parent), "/gone"))
    [example] = re.findall(
        r"```python\n(.*?)```", (Path(__file__).parents[1] / "docs" / "policies.md").read_text(), re.DOTALL
    )
    exec(example.replace('"policy"', repr(str(moved))).replace("path/to/dataset", str(squares)), scope := {})
    np.testing.assert_array_equal(
        scope["actions"], load_policy(run).infer(request_at(open_dataset(squares)[0], 0))["actions"]
    )


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda record: record.pop("robots"), "lacks the statistics"),
        (lambda record: record["action_ranges"][0]["low"].pop(), "those of squares are incomplete"),
        (lambda record: record["robots"][0].update(state_mean=[None, 0]), "those of squares are incomplete"),
        (lambda record: record["config"]["head"].update(layers=2), r"head/block_1/\S+ is missing"),
        (lambda record: record["sizes"].update(state=0), r"state/\S+ is unexpected"),
        (lambda record: record["inputs"].update(resize="other"), "resizes frames in a way unknown here"),
    ],
)
def test_missing_weights_or_statistics_are_refused(run, tmp_path, damage, message):
    record = json.loads((shutil.copytree(run, tmp_path / "run") / "run.json").read_text())
    damage(record)
    (tmp_path / "run" / "run.json").write_text(json.dumps(record))
    with pytest.raises(UserError, match=message):
        load_policy(tmp_path / "run")


def test_mistakes_are_named(run, squares, lapa, tmp_path, capsys):
    for settings, message in [
        ({}, "--config.tokenizer"),
        ({"target__kind": "uvtt"}, "one of: actions, aux_codes, aux_latent, terra, uvt"),
        ({"target__kind": "terra", "tokenizer": lapa}, "needs latents, which terra gives"),
        ({"tokenizer": run}, "is no tokenizer"),
        ({"target__vae": run / "vae", "horizon": 8}, "takes chunks of the shape [12, 2]"),
        ({"target__vae": lapa}, "not of UVT's VAE"),
        ({"observation__cameras": "main,top"}, "names 'top', which no source has. They have: image"),
        ({"data__sources__squares__state": "joints"}, "no field named 'joints'"),
        ({"data__action": "none", "target__kind": "actions"}, "No source has actions"),
        ({"init_from": lapa}, "system: 'lapa' there, 'policy' here"),
        ({"backbone__model": "random", "backbone__image_size": 100}, "a multiple of 64"),
        ({"backbone__model": "random", "backbone__text_tokens": 20}, "larger --config.backbone.text_tokens"),
    ]:
        assert message in refusal(capsys, train_arguments(squares, tmp_path / "new", **POLICY | settings))
    assert not (tmp_path / "new").exists()
    for command, message in [
        (["serve", lapa], "not of a policy"),
        (["serve", run, "--source", "other"], "The run has: squares"),
        (["serve", run, "--gripper", "open"], "runs from 0 to 1"),
        (["export", run, tmp_path / "out"], "has no export"),
        (["eval", run, run], "Evaluate it alone"),
        (["label", run, "--data", squares], "gives no labels"),
        (["rollout", run], "not from `visuomotor record`"),
    ]:
        assert message in refusal(capsys, command)


def test_a_gripper_from_0_to_1_can_be_given_liberos_signs(run, tmp_path):
    record = json.loads((shutil.copytree(run, tmp_path / "run") / "run.json").read_text())
    record["action_ranges"][0] = {"low": [-1, 0], "high": [1, 1]}
    (tmp_path / "run" / "run.json").write_text(json.dumps(record))
    policies = [load_policy(tmp_path / "run", gripper=meaning) for meaning in ("", "open", "closed")]
    stored, opening, closing = (policy.infer(policy.example())["actions"][:, 1] for policy in policies)
    np.testing.assert_allclose([opening, closing], [1 - 2 * stored, 2 * stored - 1], atol=1e-6)
    assert [policy.metadata["action_low"][1] for policy in policies] == [0, -1, -1]


def test_chunks_are_masked_past_the_episode_and_the_robots_width(squares):
    source, scale = ClipSource(open_dataset(squares), 1, 1), ActionRange([-4.0, -8.0], [4.0, 8.0])
    (chunks := Chunks([source], [scale], 5)).width = 3
    actions, mask = chunks(Picks(*np.array([[0, 0], [2, 3], [0, 22]])))
    np.testing.assert_array_equal(mask, (np.arange(5) < np.array([[5], [2]]))[..., None] & (np.arange(3) < 2))
    np.testing.assert_allclose(actions[1, :2, :2], source.dataset[3].actions[22:] / [4, 8], rtol=1e-6)
    assert not actions[~mask].any()
