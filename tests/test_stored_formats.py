"""What users have stored must open in every later release. The files in stored/ are never regenerated."""

import json
import shutil
import types
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest
from ml_collections import ConfigDict

import robointer_jax.executor
import robointer_jax.world
import terra_jax
import uvt_jax
import visuomotor.policy
from tests import tabletop
from tests.helpers import request_at
from visuomotor.sim import evaluation, rollouts
from visuomotor.train.metrics import read_metrics


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_run_encodes_evaluates_and_resumes(tmp_path, version):
    shutil.unpack_archive(Path(__file__).parent / "stored" / f"run_v{version}.zip", tmp_path)
    run, data, expected = tmp_path / "run", tmp_path / "data", np.load(tmp_path / "expected.npz")
    np.testing.assert_allclose(terra_jax.load(run).encode(expected["clips"]), expected["latents"], atol=1e-2)

    scores = json.loads((run / "eval.json").read_text())["rows"]["latent"]
    assert terra_jax.evaluate(run, data)["rows"]["latent"]["net_nmse"] == pytest.approx(scores["net_nmse"], rel=0.05)

    config = json.loads((run / "run.json").read_text())["config"]
    terra_jax.train(ConfigDict(config | {"refine_steps": 3}), data, run)
    assert [row["step"] for row in read_metrics(run)] == list(range(1, 8))


def test_a_format_1_run_on_sources_that_now_have_records_resumes_as_it_began(tmp_path):
    """The archive also has the losses of three more steps, as the release that wrote it made them."""
    shutil.unpack_archive(Path(__file__).parent / "stored" / "run_v1_mixed.zip", tmp_path)
    config = json.loads((tmp_path / "run" / "run.json").read_text())["config"]
    terra_jax.train(
        ConfigDict(config | {"steps": 5}), [tmp_path / "utaustin_mutex", tmp_path / "other"], tmp_path / "run"
    )
    expected = json.loads((tmp_path / "losses.json").read_text())
    assert [row["loss"] for row in read_metrics(tmp_path / "run")] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("name", ["lapa", "univla", "plus"])
def test_stored_baselines_exports_and_labels(tmp_path, name):
    shutil.unpack_archive(Path(__file__).parent / "stored" / "tokenizers_v1.zip", tmp_path)
    expected = np.load(tmp_path / "expected.npz")
    for folder in (name, f"{name}_export"):
        np.testing.assert_allclose(
            terra_jax.load(tmp_path / folder).encode(expected["clips"]), expected[name], atol=1e-2
        )

    [path] = terra_jax.label(tmp_path / f"{name}_export", tmp_path / "data", tmp_path)
    old, new = (pyarrow.parquet.read_table(file).to_pydict() for file in (tmp_path / name / "labels" / path.name, path))
    key = "latents" if name == "plus" else "codes"
    np.testing.assert_allclose(old.pop(key), new.pop(key), atol=1e-2)
    assert old == new

    tokenizer = terra_jax.load(tmp_path / name)
    shutil.rmtree(tmp_path / name)
    np.testing.assert_allclose(tokenizer.encode(expected["clips"]), expected[name], atol=1e-2)


def test_stored_policies_vaes_and_rollouts(tmp_path, monkeypatch):
    for name in ("tokenizers", "policies"):
        shutil.unpack_archive(Path(__file__).parent / "stored" / f"{name}_v1.zip", tmp_path)
    monkeypatch.chdir(tmp_path)
    expected, request = np.load("actions.npz"), request_at(visuomotor.open_dataset("data")[0], 3)
    for name in ("small", "vlm"):
        np.testing.assert_allclose(visuomotor.load_policy(name).infer(request)["actions"], expected[name], atol=0.05)
    targets = uvt_jax.load("vae").encode(np.ones((1, 4, 2)), np.ones((1, 4, 2), bool), np.arange(4)[None])
    np.testing.assert_allclose(targets, expected["vae"], atol=1e-5)

    config = json.loads(Path("small/run.json").read_text())["config"]
    assert visuomotor.policy.train(ConfigDict(config | {"steps": 3}), "data", "small")["step"] == 3

    monkeypatch.setattr(evaluation, "_suite", lambda *_: rollouts.Suite({"a": "a"}, 4, 2, 0, 1, 1, None))
    results = visuomotor.rollout(types.SimpleNamespace(metadata={"policy": "stored"}), "rollouts", videos=0)
    assert [episode["success"] for episode in results["episodes"]] == [True, True, True, False]


def test_stored_annotations_and_questions(tmp_path):
    shutil.unpack_archive(Path(__file__).parent / "stored" / "annotations_v1.zip", tmp_path)
    expected = np.load(tmp_path / "expected.npz")
    for name, data in (("notes", tmp_path / "tabletop"), ("export", None)):
        annotation = robointer_jax.open_annotations(tmp_path / name, data=data)[0]
        assert [clip.skill for clip in annotation.clips] == ["pick", "transfer", "place"]
        assert annotation.contacts[0].frame == tabletop.CONTACT and "object_box" in annotation.model_labelled
        for field in ("object_boxes", "gripper_boxes", "path"):
            np.testing.assert_allclose(getattr(annotation, field), expected[field], atol=0.01)
        np.testing.assert_array_equal(annotation.masks[5], expected["mask"])
    np.testing.assert_allclose(robointer_jax.open_annotations(tmp_path / "recording")[0].path, expected["recorded"])

    items = list(robointer_jax.read_vqa(tmp_path / "questions", "train", "llava"))
    rows = robointer_jax.score_vqa(items, {item.id: item.answer for item in items})
    assert len(items) == expected["questions"] and rows["all box"]["iou"] == 1


def test_a_stored_planner_its_export_and_its_executor(tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).parent / "stored" / "planners_v1.zip", tmp_path)
    monkeypatch.chdir(tmp_path)
    expected = np.load("expected.npz")
    request = request_at(visuomotor.open_dataset("data")[0], 3) | {"prompt": "tidy up"}
    for name in ("planner", "executor/backbone/planner"):
        plan = robointer_jax.load_planner(name, "float32").plan(request["observation/primary"], request["prompt"])
        np.testing.assert_allclose(plan["object_box"], expected["box"])
    np.testing.assert_allclose(
        visuomotor.load_policy("executor").infer(request)["actions"], expected["actions"], atol=0.05
    )
    config = json.loads(Path("executor/run.json").read_text())["config"]
    assert robointer_jax.executor.train(ConfigDict(config | {"steps": 41}), "data", "executor")["step"] == 41


def test_a_stored_world_model_its_export_and_the_executor_that_it_guides(tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).parent / "stored" / "worlds_v1.zip", tmp_path)
    monkeypatch.chdir(tmp_path)
    expected, trace = np.load("expected.npz"), np.linspace((0.2, 0.2), (0.8, 0.6), 7)
    request = request_at(visuomotor.open_dataset("data")[0], 3) | {"prompt": "tidy up"}
    for name in ("world", "executor/backbone/world"):
        video = robointer_jax.load_world(name).imagine(request["observation/primary"], "tidy up", trace=trace)
        np.testing.assert_allclose(video, expected["video"].astype(int), atol=2)
    actions = visuomotor.load_policy("executor").infer(request)["actions"]
    np.testing.assert_allclose(actions, expected["actions"], atol=0.01)
    config = json.loads(Path("world/run.json").read_text())["config"]
    config["eval"]["clips"] = 0
    assert robointer_jax.world.train(ConfigDict(config | {"steps": 9}), "data", "world")["step"] == 9


def test_a_stored_run_of_a_users_task(tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).parent / "stored" / "task_v1.zip", tmp_path)
    monkeypatch.chdir(tmp_path)
    np.testing.assert_array_equal(visuomotor.load_weights("run")[0]["layers_0"]["kernel"], np.load("kernel.npy"))
    config = json.loads(Path("run/run.json").read_text())["config"]
    visuomotor.train_task(ConfigDict(config | {"steps": 3}), "data", "run")
    assert [row["step"] for row in read_metrics(Path("run"))] == [1, 2, 3]
