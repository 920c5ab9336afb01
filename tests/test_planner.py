"""A tiny planner: its batches, its loss, its run, and each door to it. Then the executors that use it."""

import json
import re
import shutil
from pathlib import Path

import jax
import numpy as np
import PIL.Image
import pytest
import scipy.special

import robointer_jax
from robointer_jax import plans
from robointer_jax.annotated import Seen
from robointer_jax.executor.evaluation import Offline
from robointer_jax.executor.planning import Planning
from robointer_jax.executor.prompts import Prompts, Scene
from robointer_jax.executor.reading import Reader
from robointer_jax.planner.batches import WINDOW, Batches
from robointer_jax.planner.examples import open_examples
from robointer_jax.planner.model import open_model
from robointer_jax.planner.task import Tuning
from robointer_jax.sources import open_data
from tests import helpers
from visuomotor import UserError, cli, load_config, load_policy, open_dataset
from visuomotor.backbones.chat import Chat
from visuomotor.backbones.pretrained import find_vlm
from visuomotor.backbones.vlm import Vlm
from visuomotor.policy.client import RemotePolicy
from visuomotor.presets import find_system
from visuomotor.train.run_folder import open_run

NONE = Seen(np.zeros(0, np.uint64))
TEXT = helpers.EXECUTOR | {"preset": "robointer/te_modular_small", "dtype": "float32"}


def settings(preset, **values):
    config = load_config(preset, {key.replace("__", "."): value for key, value in values.items()})
    return find_system(config.system).settings_of(config)


def results(run):
    return json.loads((run / "eval.json").read_text())["rows"]


@pytest.fixture(scope="module")
def questions(annotated, tmp_path_factory):
    folder = tmp_path_factory.mktemp("data") / "questions"
    robointer_jax.write_vqa(robointer_jax.open_annotations(annotated), folder, val_fraction=0.3, per_episode=1)
    return folder


@pytest.fixture(scope="module")
def batches(annotated, questions):
    sets = open_examples([annotated, questions], settings(**helpers.PLANNER), "llava", NONE)
    return Batches(sets, Chat(find_vlm("random"), 64), 4, seed=3, max_tokens=4096), sets


@pytest.fixture(scope="module")
def executor(annotated, planner, tmp_path_factory):
    """Its planner is a copy that is then removed."""
    folder = tmp_path_factory.mktemp("runs")
    helpers.train(annotated, folder / "executor", planner=shutil.copytree(planner, folder / "gone"), **TEXT)
    shutil.rmtree(folder / "gone")
    return folder / "executor"


def test_a_pass_has_each_example_once_and_none_that_is_held_out(batches, questions):
    loader, (frames, _) = batches
    drawn = np.concatenate([loader.numbers(n) for n in range(len(loader) * WINDOW)])
    assert np.bincount(drawn).tolist() == [4 * WINDOW] * len(loader)
    held_out = {item.id.split("/")[1] for item in robointer_jax.read_vqa(questions)}
    trained, scored = (
        {frames.table.row(n)["name"].split()[-1] for n in side} for side in (frames.train, frames.held_out)
    )
    assert held_out == scored and held_out and not held_out & trained
    whole, part = loader(5, np.arange(4)), loader(5, np.array([1, 2]))
    helpers.assert_trees_equal(part, jax.tree.map(lambda x: x[1:3], whole))


def test_the_loss_is_the_mean_cross_entropy_of_the_answers_tokens(batches):
    batch, vlm = batches[0](0, np.arange(4)), find_vlm("random")
    params, model = jax.tree.map(lambda leaf: leaf[()], vlm.weights()), Vlm(vlm.shape)
    logs = scipy.special.log_softmax(np.float64(jax.jit(model.apply)({"params": params}, batch["prompt"])), -1)
    opening, losses = Chat(vlm).words("assistant:"), []
    for ids, own in zip(batch["prompt"].ids.tolist(), logs, strict=True):
        first = next(n for n in range(len(ids), 0, -1) if ids[n - len(opening) : n] == opening)
        losses += [-own[n - 1, ids[n]] for n in range(first, len(ids))]
    loss = jax.jit(Tuning(model, {}, None).loss)(params, {}, batch, None)[0]
    assert loss == pytest.approx(np.mean(losses), rel=1e-5)


def test_it_learns_to_plan_and_its_export_has_its_weights(planner, annotated, tmp_path, capsys):
    assert results(planner)["planner"]["parsed"] > 0.7
    export = tmp_path / "export"
    assert cli.main(["export", str(planner), str(export)]) == 0
    assert str(annotated.parent) not in "".join(file.read_text() for file in export.glob("*.json"))
    PIL.Image.fromarray(image := open_dataset(annotated)[0].frames("primary", [3])[0]).save(tmp_path / "a b.png")
    capsys.readouterr()
    command = ["ask", str(export), str(tmp_path / "a b.png"), " Tidy  up. ", "--plan", f"--output={tmp_path}/b.png"]
    assert cli.main(command) == 0
    model = robointer_jax.load_planner(export)
    assert capsys.readouterr().out.strip() == model.ask(plans.question("tidy up"), image)
    weights = (
        jax.tree.map(lambda x: x[()].astype("bfloat16"), open_model(one).vlm.weights()) for one in (export, planner)
    )
    helpers.assert_trees_equal(*weights)
    assert list(model.plan(image, "tidy up")) == ["skill", "object_box"]
    assert PIL.Image.open(tmp_path / "b.png").size == (480, 270)


def test_the_manuals_example(planner, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("planner").symlink_to(planner)
    [example] = re.findall(
        r"```python\n(.*?)```", (Path(__file__).parents[1] / "docs" / "planner.md").read_text(), re.DOTALL
    )
    exec(example, scope := {"image": np.zeros((90, 160, 3), np.uint8)})
    assert scope["answer"]


def test_a_model_answers_a_benchmark_once(planner, tmp_path, capsys):
    for kind in ("images", "masks"):
        (tmp_path / kind).mkdir()
        PIL.Image.new("RGB", (64, 48), "white").save(tmp_path / kind / "00.jpg")
    (tmp_path / "point_questions.jsonl").write_text(json.dumps({"question_id": 0, "image": "00.jpg", "text": "Where?"}))
    command = ["score", str(tmp_path), str(file := tmp_path / "answers.jsonl"), "--json", "--model"]
    assert cli.main([*command, str(planner)]) == 0
    file.write_text(json.dumps(json.loads(file.read_text()) | {"answer": "(0.5, 0.5)"}))
    capsys.readouterr()
    assert cli.main([*command, str(planner)]) == 0 and json.loads(capsys.readouterr().out)["all"]["accuracy"] == 1
    assert "another model" in helpers.refusal(capsys, [*command, "random"])


def test_refusals_come_before_any_training(annotated, questions, planner, squares, tmp_path, capsys):
    for data, own, fault in [
        (annotated, helpers.PLANNER | {"vlm__max_tokens": 64}, "In annotated, frame"),
        ([annotated, questions], helpers.PLANNER | {"data__held_out_fraction": 0.1}, "held_out_fraction=0.3"),
        (annotated, helpers.PLANNER | {"plan__fields": "trace,colour"}, "no field 'colour'"),
        (annotated, helpers.PLANNER | {"data__stride": 1}, "does not read data.stride"),
        (squares, TEXT, "has no annotations"),
        (annotated, TEXT | {"form": "ic_e2e"}, "Set --config.planner"),
        (annotated, TEXT | {"planner": planner, "plan__fields": "trace"}, "does not write trace"),
        (annotated, TEXT | {"vlm__max_tokens": 32}, "The prompt for"),
        (annotated, TEXT | {"vlm__answer_tokens": 40}, "has over 40 tokens"),
        (annotated, helpers.PLANNER | {"vlm__answer_tokens": 40}, "Set vlm.answer_tokens above"),
    ]:
        assert fault in helpers.refusal(capsys, helpers.train_arguments(data, tmp_path / "run", **own))
        assert not (tmp_path / "run" / "run.json").exists()


def test_an_executor_holds_out_what_its_planner_did(executor, planner, annotated):
    [split], ids = open_run(executor).splits(), open_dataset(annotated).ids
    assert sorted(ids[split.train]) == open_run(planner).trained_ids().tolist() and len(split.held_out)
    assert list(results(executor)) == ["mean_action", "policy", "oracle"]


def test_the_server_acts_as_the_offline_evaluation_does(executor, annotated):
    policy = load_policy(executor)
    offline = Offline(policy.network, open_data(annotated, policy.network.config), 0)
    firsts = np.flatnonzero(offline.picks.start == 0)
    requests = [
        helpers.request_at(open_dataset(annotated)[n], 0) | {"episode": n, "prompt": "Tidy up."}
        for n in offline.picks.episode[firsts].tolist()
    ]
    wanted = policy._commands(offline.predictions()["policy"][firsts])
    with helpers.serving(policy) as url:
        np.testing.assert_allclose((client := RemotePolicy(url)).act(requests), wanted, atol=5e-3)
        client.close()
    assert np.abs(policy.act([requests[0] | {"prompt": "go"}])[0] - wanted[0]).max() > 0.1


def test_plans_are_refreshed_less_often_and_a_malformed_one_leaves_the_last(executor, annotated, monkeypatch):
    policy, request, shown = load_policy(executor), helpers.request_at(open_dataset(annotated)[0], 0), []
    texts = iter(
        json.dumps({"skill": skill, "object_box": None}) for skill in ("pick", "?", "push", "?", "pour", "fold")
    )
    monkeypatch.setattr(Planning, "write", lambda self, frames, _: [next(texts) for _ in frames])
    read = Reader.__call__
    monkeypatch.setattr(
        Reader, "__call__", lambda self, scenes: shown.append(scenes[0].plan["skill"]) or read(self, scenes)
    )
    for episode in "aaaaaba":
        reply = policy.infer(request | {"episode": episode})
    assert shown == ["pick"] * 4 + ["push", None, "push"] and (reply["plans"], reply["malformed_plans"]) == (4, 2)
    with helpers.serving(policy) as url:
        for client in (RemotePolicy(url), RemotePolicy(url)):
            client.act([request] * 2)
            client.close()
    assert shown[7:] == ["pour", "pour", "fold", "fold"]


def test_the_states_of_a_plans_first_fields_know_nothing_of_the_rest():
    reader, image = Reader(settings(**TEXT, fields_read=1), find_vlm("random")), np.zeros((64, 64, 3), np.uint8)
    said = [("pick", np.eye(2) / 2), ("pick", None), ("push", None)]
    batch = reader([Scene(1, "go", {"skill": skill, "object_box": box}, [image]) for skill, box in said])
    first, same, other = (np.float32(states[seen]) for states, seen in zip(*batch.values(), strict=True))
    assert helpers.relative_error(same, first) < 0.02 < 0.1 < helpers.relative_error(other, first)


def test_a_drawn_plan_has_only_the_fields_that_the_planner_writes(annotated):
    prompts = Prompts(settings(**TEXT, form="im_modular"), Chat(find_vlm("random"), 64))
    plan, frames = robointer_jax.open_annotations(annotated)[0].at(0)._asdict(), [np.zeros((64, 64, 3), np.uint8)]
    written = plans.parsed(plans.written(plan, prompts.config.plan), prompts.config.plan)
    true, planned = (prompts.drawings(Scene(1, "", one, frames))[0] for one in (plan, written))
    assert true.any() and (true == planned).all() and plan["gripper_box"] is not None


def test_what_a_planner_was_asked_about_is_not_held_out(annotated):
    data = open_data(annotated, config := settings(**TEXT))
    places = data.notes[0].table.rows["place"].to_numpy()
    [split] = data.splits(config, data.seen(NONE._replace(asked_from=np.sort(places)[1])))
    assert split.held_out.tolist() == [places.argmin()] and (places < 0.3).sum() > 1


def test_another_planner_is_taken_unless_it_has_seen_held_out_episodes(executor, planner, annotated, tmp_path, capsys):
    run, other = (
        shutil.copytree(executor, tmp_path / "run"),
        shutil.copytree(executor / "backbone/planner", tmp_path / "p"),
    )
    command, record = (
        helpers.train_arguments(annotated, run, planner=other, **TEXT),
        json.loads((other / "planner.json").read_text()),
    )
    (other / "planner.json").write_text(json.dumps(record | {"asked_from": 0}))
    for _ in range(2):
        assert "held-out episodes" in helpers.refusal(capsys, command)
    (other / "planner.json").write_text(json.dumps(record))
    assert (
        cli.main(command) == 0
        and json.loads((run / "backbone/planner/planner.json").read_text())["origin"] != record["origin"]
    )
    moved = shutil.copytree(annotated, tmp_path / "moved")
    assert cli.main(["eval", str(run), "--data", str(moved), f"--config.annotations.frames={moved}"]) == 0
    assert results(run) == results(executor)
    unlike = helpers.train_arguments(annotated, tmp_path / "child", **TEXT | {"init_from": run, "head__layer": 2})
    assert "head.layer: 1 there, 2 here" in helpers.refusal(capsys, unlike)


def test_an_image_must_be_one(planner):
    with pytest.raises(UserError, match="must be uint8"):
        robointer_jax.load_planner(planner).ask("Where?", np.zeros((4, 4)))
