"""Source records: the standard action and its inverse, colours, text and filters."""

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from tests.helpers import SHARED, moving_square, needs_shared
from tests.properties import quick
from visuomotor import UserError, clip_batches, open_dataset, write_rlds
from visuomotor.config import SourceConfig
from visuomotor.data import catalog, convention, images
from visuomotor.data.clips import ClipSource
from visuomotor.data.selectors import parse_selectors

FLAT = {"translation": "action[0:3]", "rotation": "action[3:6]", "gripper": "action[-1]"}


def episode_with(seed=0, cameras=("image",), **fields):
    pictures = moving_square(seed)["observation"]["image"]
    action = np.random.default_rng(seed).normal(size=(24, 7)).astype(np.float32)
    return {
        "observation": {name: np.roll(pictures, 9 * n, 1) for n, name in enumerate(cameras)},
        "action": action,
    } | fields


def opening_step_by_step(values, form):
    if form == "relative":
        commands = [value < 0 for value in values if abs(value) > 0.1]
        state, states = not commands[0] if commands else True, []
        for value in values:
            states.append(state := value < 0 if abs(value) > 0.1 else state)
        return states
    state, states = values[-1] if values else 0, []
    for value in reversed(values):
        states.append(state := value > 0.95 if not 0.05 <= value <= 0.95 else state)
    return states[::-1]


@quick
@given(
    st.lists(st.lists(st.sampled_from([-1, -0.0625, 0, 0.0625, 0.5, 0.96875, 1]), max_size=7), min_size=1, max_size=5),
    st.sampled_from(["relative", "thresholded"]),
)
def test_grippers_that_need_the_whole_episode(episodes, form):
    values, lengths = np.concatenate(episodes, dtype=np.float32)[:, None], np.array(list(map(len, episodes)))
    standard = convention.to_standard(SourceConfig(gripper_form=form), {"gripper": values}, lengths)
    assert standard[:, 6].tolist() == [state for episode in episodes for state in opening_step_by_step(episode, form)]


@pytest.mark.parametrize(
    ("form", "when_open", "when_closed"),
    [
        ("open", 1, 0),
        ("closed", 0, 1),
        ("signed_open", 1, -1),
        ("signed_closed", -1, 1),
        ("relative", -1, 1),
        ("thresholded", 1, 0),
    ],
)
def test_one_is_open_and_the_inverse_gives_the_robots_own_values(tmp_path, form, when_open, when_closed):
    episode, is_open = episode_with(), np.arange(24) % 5 < 2
    episode["action"][:, 6] = np.where(is_open, when_open, when_closed)
    dataset = open_dataset(write_rlds(tmp_path / "data", [episode]), **FLAT, gripper_form=form)
    np.testing.assert_array_equal(dataset[0].standard_actions, np.c_[episode["action"][:, :6], is_open])
    np.testing.assert_array_equal(dataset.robot_actions(dataset[0].standard_actions), episode["action"])
    np.testing.assert_array_equal(dataset[0].actions, episode["action"])


def test_quaternions_become_scipys_angles_and_come_back():
    record, rotations = SourceConfig(rotation_form="quaternion"), Rotation.random(200, 0)
    stored = np.r_[rotations.as_quat(canonical=True) * 3, np.zeros((1, 4))]
    standard = convention.to_standard(record, {"rotation": stored}, np.array([201]))
    np.testing.assert_allclose(standard[:, 3:6], np.r_[rotations.as_euler("xyz"), np.zeros((1, 3))], atol=1e-6)
    np.testing.assert_allclose(
        convention.from_standard(record, standard, {"rotation": 4})["rotation"][:-1], stored[:-1] / 3, atol=1e-6
    )


def test_dimensions_that_a_robot_lacks_are_masked(tmp_path):
    dataset = open_dataset(write_rlds(tmp_path / "data", [moving_square(0)]), translation="action")
    batch = next(iter(clip_batches(dataset, 3, size=8, standard=True)))
    assert batch["action_mask"].shape == (3, 12, 7) and (batch["action_mask"] == [1, 1, 0, 0, 0, 0, 0]).all()
    expected = moving_square(0)["action"][batch["start"][:, None] + np.arange(12)]
    np.testing.assert_array_equal(batch["actions"], np.pad(expected, [(0, 0), (0, 0), (0, 5)]))
    np.testing.assert_array_equal(dataset.robot_actions(batch["actions"]), expected)


def test_a_change_of_state_wraps_its_angles_and_never_crosses_episodes(tmp_path):
    angle = (np.arange(24) * 0.3 + np.pi) % (2 * np.pi) - np.pi
    state = np.stack([np.arange(24.0) * 10] * 3 + [angle] * 3, axis=1)
    path = write_rlds(tmp_path / "data", [episode_with(seed, state=state + seed) for seed in range(2)])
    dataset = open_dataset(path, translation="state[:3]", rotation="state[3:]", motion="state")
    expected = np.r_[np.tile([10] * 3 + [0.3] * 3 + [0], (23, 1)), np.zeros((1, 7))]
    np.testing.assert_allclose(dataset.standard_actions(0, 2), np.r_[expected, expected], atol=1e-5)
    np.testing.assert_array_equal(dataset[0].action_mask, expected != 0)


@needs_shared
def test_berkeleys_bridge_is_recognised_under_any_name(tmp_path):
    (tmp_path / "renamed").mkdir()
    for file in (SHARED / "rlds" / "bridge_dataset" / "1.0.0").iterdir():
        (tmp_path / "renamed" / file.name).symlink_to(file)
    dataset = open_dataset(tmp_path / "renamed")
    assert (dataset.record.like, dataset.camera, open_dataset(SHARED / "rlds" / "bridge").record.like) == (
        "bridge_orig",
        "image_0",
        "bridge_oxe",
    )
    state = dataset[3].field("observation/state")
    np.testing.assert_allclose(dataset[3].standard_actions[:-1, :6], np.diff(state[:, :6], axis=0), atol=1e-7)
    assert set(ClipSource(dataset, stride=2).windows.first) == {1}


@pytest.fixture
def hydra(tmp_path, monkeypatch):
    def write(as_png):
        if as_png:
            monkeypatch.setattr(
                images, "encode_jpeg", lambda image, _: cv2.imencode(".png", image[..., ::-1])[1].tobytes()
            )
        return write_rlds(
            tmp_path / "stanford_hydra_dataset_converted_externally_to_rlds",
            [episode_with(0, ("image", "wrist_image"))],
        )

    return write


def test_a_raw_bgr_source_comes_out_as_rgb(hydra):
    dataset, stored = open_dataset(hydra(as_png=True)), moving_square(0)["observation"]["image"]
    np.testing.assert_array_equal(dataset[0].frames("image", [2])[0], stored[2, ..., ::-1])
    batch = next(iter(clip_batches(dataset, 1, size=32)))
    np.testing.assert_array_equal(batch["frames"][0, 0], stored[batch["start"][0], ..., ::-1])


def test_a_copy_that_may_have_been_corrected_is_asked_about(hydra):
    path = hydra(as_png=False)
    with pytest.raises(UserError, match=r"swapped in image, wrist_image.*data\.pixels=raw.*pixels=preprocessed"):
        open_dataset(path)[0].frames("image", [0])
    stored, raw, fixed = (
        open_dataset(path, **own)[0].frames("image", [0])
        for own in ({"like": "none", "camera": "image"}, {"pixels": "raw"}, {"pixels": "preprocessed"})
    )
    np.testing.assert_array_equal([raw[..., ::-1], fixed], [stored, stored])


def test_a_dataset_that_only_shares_a_name_is_read_as_stored(tmp_path, caplog):
    path = write_rlds(tmp_path / "kuka", [moving_square(0)])
    np.testing.assert_array_equal(open_dataset(path)[0].standard_actions, moving_square(0)["action"])
    assert "named like the source kuka, but it has no episode flag named 'success'" in caplog.text


def test_an_action_that_the_user_chose_is_taken_as_stored(tmp_path):
    path = write_rlds(tmp_path / "libero_10_no_noops", [episode := episode_with()])
    assert open_dataset(path).record.gripper_form == "signed_closed"
    np.testing.assert_array_equal(open_dataset(path, action="action[5:]")[0].standard_actions, episode["action"][:, 5:])


def test_idle_ends_are_trimmed_and_two_cameras_share_the_episodes(tmp_path):
    episodes = [episode_with(seed, ("left", "right")) for seed in range(12)]
    episodes[0]["action"][[0, 1, 2, 9, 21, 22, 23], :6] = episodes[1]["action"][:, :6] = 0
    own = {"camera": "left", "other_camera": "right", "idle_below": 1e-5, "gripper_form": "open"}
    dataset = open_dataset(write_rlds(tmp_path / "data", episodes), **FLAT, **own)
    assert np.transpose(ClipSource(dataset).windows)[:3].tolist() == [[3, 22], [0, 0], [0, 24]]
    assert {episode.camera for episode in dataset} == {"left", "right"}
    batch = next(iter(clip_batches(dataset, 127, size=32)))
    assert sorted(batch["start"][batch["episode"] == 0]) == list(range(3, 10))
    for clip, number, start in zip(batch["frames"], batch["episode"], batch["start"], strict=True):
        np.testing.assert_array_equal(clip[:1], dataset[number].frames(dataset[number].camera, [start]))


@pytest.mark.parametrize(
    ("own", "cause"),
    [
        ({"like": "kukka"}, "nearest are: kuka"),
        ({"like": "kuka"}, "no episode flag named 'success'"),
        ({"translation": "action"}, "translation has 7 values"),
        ({"gripper": "action[6]"}, "needs a gripper_form"),
        ({"gripper": "action[7]"}, "not within the field's 7 values"),
        ({"rotation": "action(3:6)"}, r"no field named 'action\(3:6\)'. Its fields are: action\[7\]"),
        ({"text": "caption"}, "no text named 'caption'"),
        ({"bgr_cameras": "image, wrist"}, "no camera named 'wrist'"),
        ({"gripper_form": "shut"}, "'gripper_form' cannot be 'shut'"),
        ({"camra": "image"}, "Did you mean 'camera'"),
    ],
)
def test_a_record_that_does_not_fit_is_explained(tmp_path, own, cause):
    with pytest.raises(UserError, match=cause):
        open_dataset(write_rlds(tmp_path / "data", [episode_with()]), **own)


@quick
@given(st.text("0129-: ", max_size=5))
def test_a_selector_means_what_it_does_in_python(inside):
    try:
        [(_, start, stop)] = parse_selectors(f" a/b [{inside}] ,", {"a/b": 10})
    except ValueError as error:
        assert f"[{inside}]" in str(error)
    else:
        bounds = [int(part) if part.strip() else None for part in inside.split(":")]
        expected = range(10)[slice(*bounds)] if len(bounds) == 2 else [range(10)[bounds[0]]]
        assert list(range(start, stop)) == list(expected)


def test_the_named_mixtures():
    assert {name: len(weights) for name, weights in catalog.MIXTURES.items()} == {"terra": 29, "openvla": 27}
    assert all(weights.keys() <= catalog.RECORDS.keys() for weights in catalog.MIXTURES.values())
