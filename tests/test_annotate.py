"""The automatic steps of `visuomotor annotate`. The parity suite runs SAM 2 itself."""

import json
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from robointer_jax import Grade, Skill, open_annotations, open_project, write_lerobot
from robointer_jax.annotate import proposals
from robointer_jax.sheet import Marks
from tests import tabletop
from tests.helpers import SHARED, needs_shared, refusal, snapshot, write_videos
from tests.helpers import write_lerobot as write_lerobot_squares
from tests.properties import quick
from tests.tabletop import CONTACT, INTRINSICS, OPTIONS, POSE, REACH, RELEASE, SIZE, click_block, click_hand, hand_path
from visuomotor import UserError, cli


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return tabletop.write_tabletop(tmp_path_factory.mktemp("data") / "tabletop")


def camera_file(folder, pose=POSE, intrinsics=INTRINSICS, **more):
    (file := folder / "camera.json").write_text(
        json.dumps({"intrinsics": intrinsics.tolist(), "pose": pose.tolist()} | more)
    )
    return str(file)


def pixels_off(project, number):
    project.measure()
    return np.linalg.norm(project.annotation(number).path * SIZE - hand_path(number), axis=1).mean()


def test_the_whole_pipeline_from_one_click(data, tmp_path):
    before = snapshot(data)
    with open_project(data, tmp_path / "work", calibration=camera_file(tmp_path), reach=REACH, **OPTIONS) as project:
        project.measurer.tracker = tabletop.track_red
        click_block(project, 1)
        assert pixels_off(project, 1) < 0.01
        project.mark(1, verdict="accepted")
        project.mark("episode_000002", verdict="rejected")
    first, one = annotations = open_annotations(tmp_path / "work")
    assert [clip.skill for clip in one.clips] == [Skill.PICK, Skill.TRANSFER, Skill.PLACE] and one.active == (3, 41)
    assert [contact[:3] for contact in one.contacts] == [(0, 47, CONTACT)] and one.clips[2].start < RELEASE
    corners = tabletop.block_corners(1)
    np.testing.assert_allclose(one.object_boxes * SIZE, np.stack([corners, np.add(corners, [12, 10])], 1), atol=1.01)
    assert (one.clips[1].placement == one.object_boxes[one.clips[1].end]).all() and one.masks[9].sum() > 100

    state, middle = (values[CONTACT] for values in tabletop.motion(1))
    across = Rotation.from_euler("xyz", state[3:6]).apply([0, 0.085 / 2 * (1 - state[6] / 0.7), 0])
    contact = one.contacts[0]
    np.testing.assert_allclose(
        contact.points * SIZE, tabletop.pixels(np.array([middle - across, middle + across])), atol=0.01
    )
    turn = Rotation.from_euler("xyz", contact.pose[3:]) * Rotation.from_euler("xyz", state[3:6]).inv()
    assert np.allclose(contact.pose[:3], state[:3], atol=1e-4) and turn.magnitude() < 1e-4
    assert (contact.box == one.gripper_boxes[CONTACT]).all()
    assert (contact.box[0] < contact.key_points).all() and (contact.key_points < contact.box[1]).all()
    assert (first.grades["trace"], one.grades["trace"]) == (Grade.SECONDARY, Grade.PRIMARY)
    assert one.model_labelled == {"masks", "object_box", "placement"} and first.masks is None

    copy = open_annotations(write_lerobot(annotations, tmp_path / "lerobot"))[1]
    assert (copy.model_labelled, copy.active, copy.trajectory) == (one.model_labelled, one.active, one.trajectory)
    assert (copy.masks.bits == one.masks.bits).all() and np.abs((copy.path - one.path) * SIZE).max() <= 0.5
    np.testing.assert_allclose(copy.contacts[0].key_points, contact.key_points, atol=1e-4)
    assert snapshot(data) == before


@pytest.mark.parametrize("start", ["none", "perturbed"])
def test_clicks_calibrate_the_camera_and_the_fingertips(data, tmp_path, start):
    pose = POSE.copy()
    pose[:3, :3], pose[:3, 3] = pose[:3, :3] @ Rotation.from_rotvec([0.04, -0.03, 0.02]).as_matrix(), pose[:3, 3] + 0.03
    given = {"calibration": camera_file(tmp_path, pose)} if start == "perturbed" else {}
    with open_project(data, tmp_path / "work", **OPTIONS, **given) as project:
        assert not pixels_off(project, 2) < 5
        click_hand(project, 0, [0, 8, 14, 24, 28, 40], noise=0.3)
        click_hand(project, 1, [0, 8, 14, 24, 28, 40], noise=0.3)
        project.click(1, 33, 0.9, 0.1, object=0)  # A slip.
        assert pixels_off(project, 2) < 1
        project.mark(2, verdict="accepted")
        accepted = project.annotation(2).path
        project.mark(0, clicks=[])
        project.measure()
        assert (project.annotation(2).path == accepted).all()


def test_episodes_that_were_accepted_before_the_camera_was_known_gain_it(data, tmp_path):
    with open_project(data, tmp_path / "work", **OPTIONS) as project:
        for number in range(3):
            click_hand(project, number, [0, 14, 40])
            project.mark(number, verdict="accepted")
            project.measure()
        assert "gripper_box" in project.annotation(0).fields


def test_objects_that_are_not_tracked_are_told_of_and_lost_masks_are_made_again(data, tmp_path, capsys, caplog):
    with open_project(data, work := tmp_path / "work") as project:
        project.measurer.tracker = tabletop.track_red
        click_block(project, 0)
        assert open_annotations(work)[0].masks is None and "not yet tracked" in caplog.text
        project.measure()
    [masks] = work.glob("masks/*")
    masks.write_bytes(masks.read_bytes()[:200])
    assert "delete it" in refusal(capsys, ["annotations", work])
    assert len(open_annotations(write_lerobot(open_annotations(work, skip_damaged=True), tmp_path / "copy"))) == 2
    masks.unlink()
    with open_project(data, work) as project:
        assert [job.object for job in project.measurer.jobs()] == [1]


def test_clicks_that_no_camera_fits_are_followed_by_flow(data, tmp_path):
    with open_project(data, tmp_path / "work", **OPTIONS) as project:
        for number in range(3):
            for frame, (x, y) in zip((0, 14, 28, 40), np.random.default_rng(number).random((4, 2)), strict=True):
                project.click(number, frame, x, y, object=0)
        project.measure()
        assert "No camera fits" in project.measurer.note_on(next(iter(project.summaries)))
        assert "gripper_box" not in project.annotation(0).fields


def test_without_a_pose_one_click_is_followed_both_ways(data, tmp_path):
    with open_project(data, tmp_path / "work") as project:
        click_hand(project, 0, [22])
        assert pixels_off(project, 0) < 2 < np.ptp(hand_path(0), axis=0).max() / 10
        assert project.annotation(0).fields == {"instruction", "trace"} and len(project.annotation(0).clips) == 1


@pytest.mark.parametrize("lag", [-3, 0, 4])
def test_the_time_fix(tmp_path, lag):
    data = tabletop.write_tabletop(tmp_path / "data", [0], lag=lag)
    options = OPTIONS | {"calibration": camera_file(tmp_path), "reach": REACH}
    with open_project(data, tmp_path / "work", **options) as project:
        assert (pixels_off(project, 0) > 2) == bool(lag) and project.annotation(0).contacts[0].frame == CONTACT - lag
    with open_project(data, tmp_path / "work", fix="time") as project:
        project.measure()
        np.testing.assert_allclose((project.annotation(0).path * SIZE)[4:], hand_path(0)[4:], atol=0.01)
        assert project.annotation(0).contacts[0].frame == CONTACT


@pytest.mark.parametrize(("error", "is_moved"), [(0, False), (-28, True)])
def test_the_position_fix_moves_only_a_gripper_that_misses(data, tmp_path, error, is_moved):
    file = camera_file(tmp_path, intrinsics=INTRINSICS + np.array([[0, 0, error or 8], [0, 0, 0], [0, 0, 0]]))
    with open_project(data, tmp_path / "work", calibration=file, reach=REACH, fix="position", **OPTIONS) as project:
        project.measurer.tracker = tabletop.track_red
        click_block(project, 0)
        project.measure()
        one = project.annotation(0)
    assert np.allclose(one.path[CONTACT], one.object_boxes[CONTACT].mean(0), atol=1e-4) == is_moved
    np.testing.assert_allclose(np.diff(one.path * SIZE, axis=0), np.diff(hand_path(0), axis=0), atol=0.01)


@quick
@given(st.lists(st.sampled_from([0, 0.1, 0.45, 0.5, 0.9, 1]), min_size=1, max_size=60))
def test_proposed_clips_cover_any_signal_once(signal):
    clips = Marks(clips=proposals.propose_clips(np.array(signal, float), len(signal))).clips
    assert [frame for clip in clips for frame in range(clip.start, clip.end + 1)] == list(range(len(signal)))
    assert all(signal[clip.contact] < max(signal[: clip.contact]) for clip in clips if clip.contact is not None)


def test_each_command_to_close_is_a_grasp_of_its_own_object():
    clips = proposals.propose_clips(np.repeat([1.0, 0, 1, 0], 20), 80)
    assert [(clip.skill, clip.object, clip.contact) for clip in clips] == [
        ("pick", 1, 20), ("transfer", 1, None), ("place", 1, None), ("pick", 2, 60), ("transfer", 2, None)
    ]  # fmt: skip


@needs_shared
def test_the_real_banana_is_grasped_once_in_each_episode(tmp_path):
    data = SHARED / "rlds" / "cr5_banana"
    arguments = ["annotate", data, "--workdir", tmp_path, "--gripper", "action[6]", "--episodes", "4", "--no-review"]
    assert cli.main(list(map(str, arguments))) == 0
    for one in (annotations := open_annotations(tmp_path)):
        [contact], episode = one.contacts, annotations.footage.episode_of(one)
        assert contact.frame == episode.actions[:, 6].argmax() and len(one.clips) == 3 and len(annotations) == 4


def test_work_resumes_and_follows_its_episodes_when_the_dataset_grows(tmp_path):
    videos = write_videos(tmp_path / "videos", [101, 102])
    with open_project(videos, tmp_path / "work") as project:
        project.measurer.tracker = tabletop.track_red
        project.click("take 102", 0, 0.5, 0.5)
        project.measure()
        project.click("take 102", 3, 0.4, 0.5)
        assert project.annotation(1).masks is None
        project.measure()
        with pytest.raises(UserError, match="Another process"), open_project(videos, tmp_path / "work"):
            pass
    assert len(list(tmp_path.glob("work/masks/*"))) == 1
    write_videos(videos, [100])
    with open_project(videos, tmp_path / "work") as project:
        assert not list(project.measurer.jobs())
    annotations = open_annotations(tmp_path / "work")
    assert [bool(one.masks) for one in annotations] == [False, False, True]
    assert annotations.footage.episode_of(annotations["take 102"]).number == 2


def test_annotations_stay_with_their_episodes_when_another_camera_is_downloaded(tmp_path):
    data = write_lerobot_squares(tmp_path / "data", seeds=[1, 2], cameras=("top", "side"))
    (data / "videos" / "observation.images.side").rename(tmp_path / "side")
    with open_project(data, tmp_path / "work") as project:
        project.mark(1, instruction="mine")
    (tmp_path / "side").rename(data / "videos" / "observation.images.side")
    with (
        open_project(data, tmp_path / "work") as project,
        open_project(data, tmp_path / "other", camera="side") as side,
    ):
        assert (
            project.annotation(1).instruction == "mine"
            and project.annotation(1).trajectory == side.annotation(1).trajectory
        )


def test_drafts_are_marked_and_never_replace_text(data, tmp_path):
    with open_project(data, tmp_path, episodes=1, **OPTIONS) as project:
        first, *others = project.sheet(next(iter(project.summaries))).marks.clips
        project.mark(0, clips=[first.changed(subtask="my words"), *others])
    assert cli.main(["annotate", str(data), "--workdir", str(tmp_path), "--draft", "random", "--no-review"]) == 0
    [one] = open_annotations(tmp_path)
    assert one.clips[0].subtask == "my words" and one.clips[1].subtask.startswith("transfer the")
    assert one.model_labelled == {"subtask"}
    for options in (["--draft", "random"], ["--gripper", OPTIONS["gripper"]]):  # A draft is no edit that must be kept.
        assert cli.main(["annotate", str(data), "--workdir", str(tmp_path / "new"), "--no-review", *options]) == 0
    assert len(open_annotations(tmp_path / "new")[0].clips) == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--gripper", "grip"], "no field named 'grip'. The fields, with their widths: action (7)"),
        (["--position", "observation/state"], "it has 7 values, not 3"),
        (["--gripper", "action[6]", "--gripper-range", "1"], "Give two different numbers"),
        (["--camera", "wrist"], "--camera may be: image"),
        (["--fix", "time"], "need the hand's --position"),
        (["--tracker-size", "100"], "'tracker_size' cannot be"),
    ],
)
def test_bad_options_are_refused_and_not_remembered(data, tmp_path, capsys, options, message):
    arguments = ["annotate", str(data), "--workdir", str(tmp_path), "--no-review"]
    assert message in refusal(capsys, [*arguments, *options])
    assert cli.main(arguments) == 0


def test_bad_cameras_folders_and_a_missing_extra(data, tmp_path, capsys, monkeypatch):
    arguments = ["annotate", data, "--no-review", "--position", OPTIONS["position"], "--workdir", tmp_path / "work"]
    assert "rotation beside a position" in refusal(capsys, [*arguments, "--calibration", camera_file(tmp_path, POSE.T)])
    large = INTRINSICS * [[4], [4], [1]]
    assert '"size"' in refusal(capsys, [*arguments, "--calibration", camera_file(tmp_path, intrinsics=large)])
    assert "inside the dataset" in refusal(capsys, [*arguments[:-1], data / "work"])
    assert "holds other files" in refusal(capsys, [*arguments[:-1], tmp_path])
    file = camera_file(tmp_path, intrinsics=large, size=[640, 480])
    with open_project(data, tmp_path / "work", calibration=file, reach=REACH, **OPTIONS) as project:
        assert pixels_off(project, 0) < 0.01
        click_block(project, 0)
        with pytest.raises(UserError, match="frame 48 is marked"):
            project.click(0, 48, 0.5, 0.5)
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert 'pip install "visuomotor[annotate]"' in refusal(capsys, arguments)
    other = tabletop.write_tabletop(tmp_path / "other", [7])
    assert "annotates another dataset" in refusal(capsys, ["annotate", other, *arguments[2:]])
