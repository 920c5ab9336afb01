"""A tiny world model: its columns, its run, and each door to it."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import PIL.Image
import pytest

import robointer_jax
from robointer_jax.sources import open_data
from robointer_jax.world import stored, windows
from robointer_jax.world.batches import Batches
from robointer_jax.world.columns import LatentColumn
from robointer_jax.world.predicting import Predictor
from robointer_jax.world.trials import Trial
from tests import helpers
from visuomotor import cli, open_dataset
from visuomotor.backbones.codec import Codec
from visuomotor.backbones.vae_import import find_vae
from visuomotor.data.clips import ClipSource, Picks
from visuomotor.data.images import resize
from visuomotor.errors import UserError

SETTINGS = helpers.WORLD | {"history": 2, "dropout__points": 0, "dropout__ending": 0}
SETTINGS |= {f"control__perturbation__{name}": 0 for name in ("jitter", "drift", "dropped_points", "dropped_frames")}


@pytest.fixture(scope="module")
def run(annotated, squares, tmp_path_factory):
    """On a source with annotations and one without."""
    return helpers.train([annotated, squares], tmp_path_factory.mktemp("runs") / "world", **SETTINGS)


@pytest.fixture(scope="module")
def world(run, annotated):
    return robointer_jax.load_world(run, open_dataset(annotated).name)


@pytest.mark.parametrize(("vae", "stride", "every"), [("random", 4, 6), ("random", 2, 1), ("random-wan", 2, 5)])
def test_a_column_has_each_windows_own_latents(squares, vae, stride, every):
    dataset, codec = open_dataset(squares), Codec(find_vae(vae))
    column = LatentColumn(ClipSource(dataset, stride, 3), np.array([1, 2, 7]), every, codec, 8)
    picks = Picks(np.zeros(2, int), np.array([7, 2]), np.array([2 * every, every]))
    frames = (
        dataset[n].frames("image", range(step, step + 3 * stride, stride)) for _, n, step in zip(*picks, strict=True)
    )
    expected = codec.encode(np.array([[resize(frame, 8) for frame in clip] for clip in frames]))
    assert expected.shape[1] == (2 if "wan" in vae else 3)
    np.testing.assert_allclose(column(picks), expected, atol=2e-3)


def test_training_and_scoring_see_the_same_window(run, annotated, squares):
    model = stored.open_world(run)
    data, predictor = open_data([annotated, squares], model.model.config, frames=4), Predictor(model)
    batches, seen = Batches(model.run, model.model, data), set()
    for n in range(2):
        batch = batches(n, np.arange(4))
        helpers.assert_trees_equal(batches(n, np.array([3, 1]))["future"], batch["future"][[3, 1]])
        for row, (number, episode, start) in enumerate(zip(*batches._sampler(n), strict=True)):
            assert episode in model.run.splits()[number].train and batch["given"].control[row] == (number == 0)
            trial, first = Trial(predictor, data, number, np.array([episode]), 1, 1), np.array([0])
            trial.picks = trial.picks._replace(start=np.array([start - start % 3]))
            text = predictor._text([data.instruction(number, episode)])
            scored = windows.conditions(model.model, trial.history(first), text, trial.steerings(predictor, first))
            scored["future"] = predictor.codec.encode(trial.truth(first))
            for name in ("history", "future", "text", "actions", "control"):
                np.testing.assert_allclose(batch[name][row], scored[name][0], atol=2e-3, err_msg=name)
            seen.add(number)
    assert seen == {0, 1}


def test_scores_stand_beside_the_last_frame_and_the_vae(run):
    results = json.loads((run / "eval.json").read_text())
    assert list(results["rows"]) == ["last_frame", "world", "vae"] and len(results["sources"]) == 2
    assert {"psnr", "moving_psnr", "long_psnr"} <= set(results["rows"]["world"])
    assert "From the top: truth, world" in (run / "report.html").read_text()


def test_predictions_are_seeded_steered_and_fed_back(world, annotated):
    episode = open_dataset(annotated)[0]
    past, trace = episode.frames(episode.camera, [0, 3]), np.linspace((0.1, 0.2), (0.9, 0.8), 13)
    video = world.imagine(past, "tidy up", trace=trace)
    assert video.shape == (4, 8, 8, 3) and video.dtype == np.uint8
    np.testing.assert_array_equal(world.imagine(past, " tidy  up", trace=trace[:7]), video[:2])
    for changes in ({"seed": 1}, {"trace": trace[::-1]}, {"actions": episode.standard_actions[:12]}):
        assert (world.imagine(past, "tidy up", **{"trace": trace} | changes) != video).any()
    history = world.predictor.codec.encode(np.zeros((1, 2, 8, 8, 3), np.uint8))
    rolled = world.predictor.roll(history, [""], [windows.Steering(3)], [0])
    np.testing.assert_array_equal(next(rolled)[:, 2:], next(rolled)[:, :2])


def test_an_export_and_a_moved_run_predict_the_same(run, world, tmp_path):
    assert cli.main(["export", str(run), str(tmp_path / "export")]) == 0
    frame = np.full((20, 30, 3), 90, np.uint8)
    for folder in (tmp_path / "export", shutil.copytree(run, tmp_path / "moved é")):
        np.testing.assert_array_equal(robointer_jax.load_world(folder).imagine(frame, "go"), world.imagine(frame, "go"))
    assert set(stored.open_world(tmp_path / "export").trained_ids) == set(stored.open_world(run).trained_ids) != set()


def test_imagine_writes_the_truth_the_control_and_the_prediction(run, annotated, tmp_path, capsys):
    PIL.Image.new("RGB", (40, 30), (200, 0, 0)).save(tmp_path / "red.png")
    command = ["imagine", str(run), "--output", str(tmp_path / "out.mp4"), "--frames", "3"]
    assert cli.main([*command, "--image", str(tmp_path / "red.png"), "--trace", "0.1,0.5 0.7,0.5"]) == 0
    truth, control, _ = np.split(np.array(helpers.decoded(tmp_path / "out.mp4"))[:, 40:], 3, axis=2)
    assert truth[..., 0].mean((1, 2)) == pytest.approx([200, 100, 100, 100], abs=4)
    places = [np.nonzero(frame > 160)[1].mean() / frame.shape[1] for frame in control[..., 0]]
    assert places == pytest.approx([0.1, 0.3, 0.5, 0.7], abs=0.01)
    assert cli.main([*command, "--data", str(annotated), "--step", "4"]) == 0
    assert "Conditions: text, points, trace, actions." in capsys.readouterr().err


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"trace": np.full((9, 2), 0.5)}, "length of the trace is 9.*nearest valid values are 7 and 10"),
        ({"trace": np.full((7, 2), 0.5), "length": 4}, "length of the trace is 7.*13 for 4"),
        ({"trace": np.full((7, 2), 0.5), "points": np.zeros((4, 1, 2))}, "length of the points is 4.*7 for 2"),
        ({"trace": [[0.5, 0.5], [1.2, -0.1], [0, 0], [0, 0]]}, "Point 1 of the trace.*nearest valid point is 1,0"),
        ({"trace": np.zeros((7, 3))}, r"shape \[steps, 2\]"),
        ({"actions": np.full((6, 1), 0.0)}, "actions must have the shape"),
        ({"length": 0}, "nearest valid value is 1"),
        ({"length": 2.0}, "whole number"),
        ({"length": 10**9}, "limit is 10,000"),
        ({"frames": np.zeros((8, 8, 3))}, "uint8"),
        ({"frames": None}, "dropout.history"),
        ({"step": 3}, "Did you mean 'steps'"),
    ],
)
def test_bad_input_in_python(world, given, message):
    with pytest.raises(UserError, match=message):
        world.stream(**{"frames": np.zeros((8, 8, 3), np.uint8)} | given)


def test_a_condition_that_no_data_had_is_refused(squares, tmp_path):
    run = helpers.train(squares, tmp_path / "run", **SETTINGS | {"steps": 0, "eval__clips": 0})
    assert stored.open_world(run).model.config.conditions == "text,actions"
    with pytest.raises(UserError, match="trained without trace"):
        robointer_jax.load_world(run).stream(np.zeros((8, 8, 3), np.uint8), trace=np.zeros((7, 2)))


def test_bad_input_to_the_commands(run, annotated, squares, tmp_path, capsys):
    def imagine(*words, model=run, data=annotated):
        return helpers.refusal(capsys, ["imagine", model, "--data", data, "--output", tmp_path / "out.mp4", *words])

    assert "nearest valid point is 1,1" in imagine("--trace", "120,80 0.5,0.5")
    assert "nearest valid --frames is 2" in imagine("--step", 16, "--frames", 3)
    assert "nearest valid value is 9" in imagine("--episode", 10)
    assert "no recorded trace" in imagine("--trace", "recorded", data=squares)
    assert "not a world model" in imagine(model=find_vae("random"))
    for changes, message in (
        ({"image_size": 10}, "nearest valid values are 8 and 12"),
        ({"conditions": "text,mask"}, "no condition 'mask'"),
        ({"init_from": run, "model__heads": 1}, "model.heads: 2 there, 1 here"),
    ):
        assert message in helpers.refusal(
            capsys, helpers.train_arguments(squares, tmp_path / "a", **SETTINGS | changes)
        )
    assert not list(tmp_path.iterdir())
    with pytest.raises(UserError, match="nearest valid values are 3 and 5"):
        Codec(find_vae("random-wan")).encode(np.zeros((1, 4, 8, 8, 3), np.uint8))


def test_the_manuals_example(run, monkeypatch):
    [example] = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[1] / "docs/world.md").read_text(), re.DOTALL)
    monkeypatch.chdir(run.parent)
    exec(example, scope := {"image": np.zeros((30, 40, 3), np.uint8)})
    assert scope["video"].shape == (6, 8, 8, 3)
