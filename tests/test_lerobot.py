"""LeRobot datasets, tidy and as they really come. The parity suite compares with lerobot itself."""

import json
import os
import shutil

import numpy as np
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import (
    SHARED,
    decoded,
    moving_square,
    needs_shared,
    snapshot,
    write_lerobot,
    write_table,
    write_video,
)
from tests.properties import quick
from visuomotor import UserError, open_dataset
from visuomotor.data.clips import ClipSource
from visuomotor.data.formats import video_scan
from visuomotor.data.splits import split_episodes

TOP = "observation.images.top"
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12345\n"


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lerobot")
    return {version: write_lerobot(folder / version, version, cameras=("top", "side")) for version in ("v2.1", "v3.0")}


@pytest.fixture
def v2(originals, tmp_path):
    return shutil.copytree(originals["v2.1"], tmp_path / "v2")


@pytest.fixture
def v3(originals, tmp_path):
    return shutil.copytree(originals["v3.0"], tmp_path / "v3")


def files(folder, pattern):
    return sorted(folder.rglob(pattern))


def edit_info(folder, **changes):
    path = folder / "meta" / "info.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_table(path, change):
    write_table(path, change(pyarrow.parquet.read_table(path).to_pydict()))


def assert_squares(dataset, seeds=range(200, 208)):
    """A frame from one step away would be off by far more."""
    for episode, seed in zip(dataset, seeds, strict=True):
        written = moving_square(seed)
        np.testing.assert_array_equal(episode.actions, written["action"], strict=True)
        assert episode.instruction == f"move square {seed}"
        read, expected = episode.frames("top", range(24)).astype(int), written["observation"]["image"]
        errors = [np.abs(read - np.roll(expected, shift, 0)).mean() for shift in (0, 1, -1)]
        assert errors[0] < min(6, *errors[1:])


@pytest.mark.parametrize("version", ["v2.0", "v2.1", "v3.0"])
@pytest.mark.parametrize("dtype", ["video", "image"])
def test_episodes_come_back_as_written(tmp_path, version, dtype):
    before = snapshot(folder := write_lerobot(tmp_path / "data", version, dtype=dtype))
    dataset = open_dataset(folder, camera=TOP)
    assert (dataset.format, dataset.cameras, dataset.camera) == ("lerobot", {"top": (32, 32)}, "top")
    assert (dataset.record.rate_hz, dataset.notes) == (10, [])
    assert_squares(dataset)
    assert snapshot(folder) == before


def test_episodes_that_begin_between_keyframes_are_exact(v3):
    expected = decoded(files(v3 / "videos" / TOP, "*.mp4")[0])
    np.testing.assert_array_equal(open_dataset(v3)[2].frames("top", [0, 23]), expected[[48, 71]])


def test_a_partial_download_gives_what_is_there(v2, caplog):
    files(v2, "*.parquet")[0].unlink()
    files(v2, "*.parquet")[0].write_text(POINTER)
    for video in files(v2, "episode_000002.mp4"):
        video.unlink()
        video.symlink_to("nowhere")
    files(v2 / "videos" / TOP, "episode_000003.mp4")[0].unlink()
    dataset = open_dataset(v2, camera="top")
    assert len(dataset) == 5 and "3 of its 8 episodes are missing" in caplog.text
    assert f"{TOP} has no video for 1 of the 5 episodes" in caplog.text
    assert ClipSource(dataset).clip_counts.tolist() == [0, 12, 12, 12, 12]
    assert ClipSource(open_dataset(v2, camera="side")).clip_counts.all()
    with pytest.raises(UserError, match=r"Episode 0 .* has no video of 'top'"):
        dataset[0].frames("top", [0])


def test_fetching_more_moves_no_episode_across_the_split(tmp_path):
    whole = write_lerobot(tmp_path / "whole", seeds=range(24), cameras=("top", "side"))
    part = shutil.copytree(whole, tmp_path / "part", ignore=shutil.ignore_patterns("*side", "episode_00002*"))
    before, after = (split_episodes([ClipSource(open_dataset(p, camera="top"))], 0.4, 0)[0] for p in (part, whole))
    np.testing.assert_array_equal(before.held_out, after.held_out[after.held_out < 20])


def test_declared_splits_are_kept_from_training(v3):
    edit_info(v3, splits={"train": "0:8", "val": "4:6", "test": "7:", "odd": "50%"})
    assert [episode.split for episode in open_dataset(v3)] == ["train"] * 4 + ["val", "val", "train", "test"]


def test_meta_as_people_save_and_neglect_it(v2):
    lines = (v2 / "meta" / "episodes.jsonl").read_text().replace('"length": 24', '"length": 99').splitlines()
    (v2 / "meta" / "episodes.jsonl").write_text("\n".join([*lines[5::-1], lines[0]]))  # Stale, shuffled, repeated.
    for path in (v2 / "meta").iterdir():
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n\r\n"))
    for table in files(v2, "*.parquet"):  # A wall clock, renumbered files, and rows out of order.
        edit_table(
            table,
            lambda rows: {
                k: v[::-1] for k, v in (rows | {"timestamp": np.arange(24) / 7 + 3, "episode_index": [0] * 24}).items()
            },
        )
    assert_squares(open_dataset(v2))


def test_sparse_v3_meta(v3):
    kept = ("episode_index", "length", "file_index")
    edit_table(
        files(v3 / "meta" / "episodes", "*.parquet")[0],
        lambda rows: {k: v for k, v in rows.items() if k.endswith(kept)},
    )
    edit_table(v3 / "meta" / "tasks.parquet", lambda rows: {"__index_level_0__": rows["task"]})
    assert_squares(open_dataset(v3))


def test_a_video_at_another_rate_goes_by_the_timestamps(v2):
    video = files(v2 / "videos" / TOP, "*.mp4")[0]
    write_video(video, np.repeat(moving_square(200)["observation"]["image"], 3, axis=0), rate=30)
    np.testing.assert_array_equal(open_dataset(v2)[0].frames("top", range(24)), decoded(video)[::3])


@pytest.mark.parametrize(
    ("frames", "rate", "times", "expected"),
    [
        (25, 10, np.zeros(24), range(24)),
        (25, 5, np.arange(24) / 10, range(24)),
        (30, 10, np.arange(4, 28) / 10, range(4, 28)),
        (12, 5, np.arange(24) / 10 - 0.01, np.arange(24) // 2),
        (40, 10, np.arange(24) / 7, None),
    ],
)
def test_rows_and_frames_that_differ_in_number(tmp_path, frames, rate, times, expected):
    folder = write_lerobot(tmp_path / "data", seeds=[200])
    video = write_video(files(folder, "*.mp4")[0], moving_square(1, frames)["observation"]["image"], rate=rate)
    edit_table(files(folder, "*.parquet")[0], lambda rows: rows | {"timestamp": times})
    if expected is None:
        with pytest.raises(UserError, match="do not say which goes with which"):
            open_dataset(folder)
    else:
        np.testing.assert_array_equal(open_dataset(folder)[0].frames("top", range(24)), decoded(video)[expected])


def test_an_episode_never_takes_frames_from_the_next_and_only_its_own_camera_matters(v3, caplog):
    key = f"videos/{TOP}/to_timestamp"
    edit_table(files(v3 / "meta" / "episodes", "*.parquet")[0], lambda rows: rows | {key: [1.4, *rows[key][1:]]})
    assert ClipSource(open_dataset(v3, camera="side")).clip_counts.all() and "top is damaged in 1" in caplog.text
    with pytest.raises(UserError, match=r"Episode 0 .* has 14 frames for the episode's 24 rows"):
        _ = ClipSource(open_dataset(v3, camera="top")).clip_counts
    assert ClipSource(open_dataset(v3, camera="top", skip_damaged=True)).clip_counts.tolist() == [0] + [12] * 7


def test_an_action_is_never_lost_in_silence(v2, caplog):
    edit_table(files(v2, "*.parquet")[0], lambda rows: rows | {"action": [None, *rows["action"][1:]]})
    edit_info(v2, features={"action": {"dtype": "object"}, "action.base": {"dtype": "float32"}})
    actions = open_dataset(v2)[0].actions
    assert np.isnan(actions[0]).all() and "action.base is declared, but" in caplog.text
    np.testing.assert_array_equal(actions[1:], moving_square(200)["action"][1:])


def test_each_video_is_scanned_once(v3, monkeypatch):
    scanned, scan = [], video_scan.scan_video
    monkeypatch.setattr(video_scan, "scan_video", lambda *arguments: scanned.append(arguments[1]) or scan(*arguments))
    edit_info(v3, splits={"train": "0:8", "val": "1:2", "test": "0:8"})
    dataset = open_dataset(v3)
    assert len(scanned) == len(set(scanned)) == 6
    assert dataset.reserved.nonzero()[0].tolist() == [1] and "'test' repeats the training one" in dataset.notes[0]


def test_actions_in_parts_and_columns_that_are_not_read(v2):
    def change(rows):
        arm, grip = np.array(rows.pop("action")).T
        return rows | {
            "action.grip": grip,
            "action.arm": [[[x, 2 * x]] for x in arm],
            "boxes": [[0.0] * n for n in range(24)],
        }

    for table in files(v2, "*.parquet"):
        edit_table(table, change)
    declared = {"action.arm": "float32", "action.grip": "int64", "boxes": "float32", "absent": "float32", TOP: "video"}
    edit_info(v2, features={key: {"dtype": dtype, "shape": [9]} for key, dtype in declared.items()})
    dataset, (x, y) = open_dataset(v2), moving_square(200)["action"].T
    np.testing.assert_array_equal(dataset[0].actions, np.c_[x, 2 * x, y])
    assert list(dataset.fields) == ["action.arm", "action.grip"]


def test_images_beside_their_table(tmp_path):
    folder = write_lerobot(tmp_path / "data", seeds=[200], dtype="image")
    (folder / "images").mkdir()

    def move_out(rows):
        for step, image in enumerate(rows[TOP]):
            (folder / "images" / f"{step}.png").write_bytes(image["bytes"])
        return rows | {TOP: [{"bytes": b"", "path": f"/home/robot/data/images/{step}.png"} for step in range(24)]}

    edit_table(files(folder, "*.parquet")[0], move_out)
    assert_squares(open_dataset(folder), [200])


@pytest.mark.parametrize(
    ("pattern", "damage", "cause"),
    [
        ("*3.parquet", lambda path: os.truncate(path, 900), "is damaged"),
        ("*0.parquet", lambda path: path.write_bytes(b""), "is damaged"),
        ("*3.parquet", lambda path: edit_table(path, lambda rows: rows | {"action": [[1.0]] * 24}), r"shape \[1\]"),
        ("*3.parquet", lambda path: edit_table(path, lambda rows: {"frame_index": rows["frame_index"]}), "lacks the"),
        ("*3.mp4", lambda path: os.truncate(path, 900), "not a readable video"),
        ("*3.mp4", lambda path: write_video(path, decoded(path)[:20]), "has 20 frames for the episode's 24 rows"),
    ],
)
def test_a_damaged_episode_is_named_or_skipped(v2, caplog, pattern, damage, cause):
    shutil.rmtree(v2 / "videos" / "observation.images.side")
    damage(path := files(v2, pattern)[0])
    with pytest.raises(UserError, match=f"Episode {pattern[1]} .*{path.name}.*{cause}"):
        open_dataset(v2)
    assert_squares(open_dataset(v2, skip_damaged=True), [200 + n for n in range(8) if n != int(pattern[1])])
    assert "Damaged episodes skipped: 1." in caplog.text


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"codebase_version": "v1.6"}, "v2.0, v2.1 and v3.0 can be read"),
        ({"fps": 0}, "'fps'"),
        ({"features": {"action": 3}}, "'features.action'"),
        ({"data_path": "{nonsense}"}, "malformed"),
        ({"data_path": "../v2/data/chunk-000/episode_{episode_index:06d}.parquet"}, "None of the episodes"),
        ({"data_path": "{episode_index.__class__}{episode_index:999999999d}"}, "None of the episodes"),
    ],
)
def test_broken_meta_is_named(v2, changes, cause):
    edit_info(v2, **changes)
    with pytest.raises(UserError, match=cause):
        open_dataset(v2)


def test_without_its_meta_it_is_not_taken_for_plain_video(v2):
    shutil.rmtree(v2 / "meta")
    with pytest.raises(UserError, match="looks like a LeRobot dataset"):
        open_dataset(v2)


VALUES = st.recursive(
    st.none() | st.integers() | st.floats() | st.text(max_size=3), lambda inner: st.lists(inner, max_size=2)
)


@quick
@given(
    st.lists(
        st.dictionaries(st.sampled_from(["episode_index", "length", "tasks", "task", "task_index"]), VALUES), max_size=3
    ),
    st.booleans(),
)
def test_any_rows_in_meta_open_or_are_refused(originals, tmp_path_factory, rows, as_tasks):
    folder = shutil.copytree(
        originals["v2.1"], tmp_path_factory.mktemp("meta") / "data", ignore=shutil.ignore_patterns("videos")
    )
    (folder / "meta" / ("tasks.jsonl" if as_tasks else "episodes.jsonl")).write_text("\n".join(map(json.dumps, rows)))
    try:
        assert all(isinstance(episode.instruction, str) and len(episode) == 24 for episode in open_dataset(folder))
    except UserError as error:
        assert "list of episodes" in str(error)


def test_a_hub_snapshot_is_named_after_its_dataset(v3, tmp_path):
    (snapshots := tmp_path / "hub" / "datasets--lab--squares" / "snapshots").mkdir(parents=True)
    v3.rename(snapshots / "0a4c6c5")
    assert open_dataset(tmp_path / "hub").name == "squares"


@needs_shared
@pytest.mark.parametrize(
    ("name", "counts", "camera"),
    [
        ("cr5_v21", (8, 1840, 7), "top"),
        ("gr1_sim_v20", (5, 2096, 44), "ego_view"),
        ("bridge_v30", (1, 29, 7), "image_0"),
        ("fractal_v30", (1, 37, 7), "image"),
        ("droid_v30", (1, 722, 8), "exterior_image_2_left"),
    ],
)
def test_real_recordings(name, counts, camera):
    dataset = open_dataset(SHARED / "lerobot" / name)
    assert (len(dataset), dataset.lengths.sum(), dataset.action_dim, list(dataset.cameras)) == (*counts, [camera])
    steps = [0, len(dataset[0]) // 2, len(dataset[0]) - 1]
    np.testing.assert_array_equal(dataset[0].frames(camera, steps), decoded(files(dataset.path, "*.mp4")[0])[steps])
