"""Meta-World recordings. MuJoCo runs in a process of its own, since it keeps global OpenGL state."""

import os
import subprocess
import sys

import numpy as np
import pytest

from robointer_jax import open_annotations, open_project
from tests.helpers import refusal
from visuomotor import open_dataset


def record(path, *options):
    command = [sys.executable, "-m", "visuomotor", "record", str(path), "--size", "64", *options]
    result = subprocess.run(command, capture_output=True, text=True)
    unavailable = "cannot start OpenGL" in result.stderr or "needs Meta-World" in result.stderr
    if unavailable and not os.environ.get("REQUIRE_SIMULATOR"):
        pytest.skip(result.stderr.splitlines()[-1])
    return result


def test_demonstrations_solve_their_task_and_repeat_exactly(tmp_path):
    assert (
        record(tmp_path / "both", "--tasks", "drawer-open,reach", "--episodes", "2", "--noise", "0.1").returncode == 0
    )
    assert record(tmp_path / "one", "--tasks", "reach-v3", "--episodes", "2", "--noise", "0.1").returncode == 0
    both = open_dataset(tmp_path / "both")
    assert [episode.instruction for episode in both] == ["drawer open", "reach"] * 2
    assert both.cameras == {"image": (64, 64)} and len(set(both.ids)) == 4
    np.testing.assert_array_equal(open_dataset(tmp_path / "one").ids, both.ids[1::2])
    for episode in both:
        assert episode.field("success").any() and np.abs(episode.actions).max() <= 1
        moves = np.diff(episode.field("observation/state")[:, :3], axis=0)
        assert np.corrcoef(moves.ravel(), episode.actions[:-1, :3].ravel())[0, 1] > 0.5
        first, second = episode.frames("image", [0, 1]).astype(int)
        assert np.abs(first - second).mean() < 2  # The first frame is not a stale one.
        red = (first[..., 0] > 100) & (first[..., 1] < 40)
        assert red[:32].sum() > 2 * red[32:].sum()  # The arm is above the table, not below it.


def test_exact_annotations_agree_with_the_frames_and_with_the_pipeline(tmp_path):
    options = ["--tasks", "pick-place", "--episodes", "1", "--noise", "0", "--size", "128"]
    data = tmp_path / "data"
    assert record(data, *options).returncode == 0
    [truth], [episode] = open_annotations(data), open_dataset(data)
    assert [clip.skill for clip in truth.clips] == ["pick", "transfer", "place"] and truth.clips[-1].finished
    assert truth.clips[2].start == episode.field("success").argmax() and not truth.model_labelled
    for frame in (0, len(truth) - 1):
        red, green, _ = episode.frames("image", [frame])[0][truth.masks[frame][0]].mean(0)
        assert red > 1.8 * green  # The puck.
    held = slice(truth.contacts[0].frame, None)
    assert np.linalg.norm(truth.path - truth.object_boxes.mean(1), axis=1)[held].max() < 0.04
    assert (truth.gripper_boxes[:, 0] < truth.path).all() and (truth.path < truth.gripper_boxes[:, 1]).all()

    with open_project(data, tmp_path / "work", calibration=str(next(data.glob("*/*/camera.json")))) as project:
        project.measure()
        found = project.annotation(0)
    assert np.linalg.norm(found.path - truth.path, axis=1).mean() * 128 < 1
    assert abs(found.contacts[0].frame - truth.contacts[0].frame) <= 2
    assert np.abs(found.contacts[0].key_points - truth.contacts[0].key_points).max() * 128 < 1.5


def test_an_unknown_task_lists_the_known_ones(tmp_path):
    result = record(tmp_path / "data", "--tasks", "juggle")
    assert result.returncode == 1 and "no task 'juggle'. Choose from: assembly" in result.stderr
    assert not (tmp_path / "data").exists()


def test_a_missing_extra_and_bad_numbers_are_named(tmp_path, capsys, monkeypatch):
    assert "'episodes' cannot be '0'" in refusal(capsys, ["record", tmp_path, "--episodes", "0"])
    monkeypatch.setitem(sys.modules, "mujoco", None)
    assert 'pip install "visuomotor[sim]"' in refusal(capsys, ["record", tmp_path])
