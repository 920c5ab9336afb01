"""RoboInter's released formats, and the LeRobot writer."""

import json
import pickle
import shutil
import zipfile

import numpy as np
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from robointer_jax import Grade, Skill, open_annotations, write_lerobot
from robointer_jax.formats import records
from robointer_jax.formats.released import Fault
from robointer_jax.masks import read_masks
from tests import robointer_release as release
from tests.helpers import SHARED, decoded, needs_shared, refusal, snapshot, write_video
from tests.properties import quick
from tests.robointer_release import DROID, RH20T
from visuomotor import UserError, cli, open_dataset

RAW = {DROID: release.raw_episode(), RH20T: release.raw_episode((640, 360))}
RECORDS = {name: release.records_of(raw) for name, raw in RAW.items()}
WRITERS = {
    "pickle": lambda folder: release.write_raw(folder / "droid_annotation.pkl", RAW),
    "lmdb": lambda folder: release.write_lmdb(folder / "pure", RECORDS),
    "lerobot": lambda folder: release.write_release(folder / "anno", RECORDS, videos=False),
}


def in_pixels(points, scale=1):
    return None if points is None else (points * [320 * scale, 180 * scale]).round(6).tolist()


@pytest.mark.parametrize("form", WRITERS)
def test_each_format_gives_the_same_annotation_despite_its_traps(tmp_path, form):
    path = WRITERS[form](tmp_path)
    before, annotations = snapshot(tmp_path), open_annotations(path)
    assert annotations.names == [DROID, RH20T] and annotations.source.format == form
    one = annotations[DROID]
    assert (len(one), one.size, one.instruction, one.trajectory) == (40, (320, 180), "make a crêpe", "3072")
    assert [clip[:4] for clip in one.clips] == [
        (0, 11, "pick up the pan", Skill.PICK),
        (12, 20, "move the pan to the stove", Skill.TRANSFER),
        (25, 39, "hit the egg", Skill.STRIKE),
    ]
    between = one.at(22)
    assert (between.subtask, between.skill, between.placement) == ("", None, None)
    assert in_pixels(between.object_box) == [[72, 60], [112, 100]]
    assert in_pixels(one.at(0).object_box) == [[0, 60], [90, 100]] and one.at(5).object_box is None
    assert in_pixels(one.at(3).placement) == [[62, 60], [102, 100]]
    assert in_pixels(one.at(1).gripper_box) == [[94, 128], [114, 148]] and one.at(20).gripper_box is None

    assert in_pixels(one.trace(10)) == [[100 + 4 * t, 150 - 2 * t] for t in range(10, 20)]
    assert [frame for frame in range(40) if one.trace(frame) is None] == list(range(11, 21))
    assert in_pixels(one.path[15]) == [160, 120] and np.allclose(in_pixels(one.trace(38)[1:]), [[320, 60]] * 9, atol=1)

    assert [contact[:3] for contact in one.contacts] == [(3, 18, 8), (26, 36, 30)]
    assert [one.at(frame).contact_frame for frame in (2, 3, 8, 9, 20, 26)] == [None, 8, 8, None, None, 30]
    assert in_pixels(one.at(4).contact_points) == [[126, 134], [138, 134]]
    assert in_pixels(one.at(4).affordance_box) == [[122, 114], [142, 134]]
    assert in_pixels(one.at(27).contact_points) == [[200, 90]]
    assert one.at(4).grasp_pose is None if form == "pickle" else one.at(4).grasp_pose[5] == 0.08
    grades = [one.grades.get(field) for field in ("trace", "subtask", "masks")]
    assert grades == ([Grade.SECONDARY, Grade.PRIMARY, None] if form == "lerobot" else [None] * 3)

    larger = annotations[1]
    assert larger.size == (640, 360) and larger.trajectory == RH20T.rpartition("_")[0]
    np.testing.assert_allclose(larger.object_boxes, one.object_boxes)
    assert snapshot(tmp_path) == before


def test_a_raw_episode_may_lack_its_language_and_its_size(tmp_path, caplog):
    bare = {"all_language": None, "all_grounding_box": {6: {"obj_box": [[0, 56], [112, 224]]}}, "origin_shape": None}
    odd = release.raw_episode()
    odd["all_language"]["action_steps"] = ["juggle", "others"]
    one, other = open_annotations(release.write_raw(tmp_path / "a.pkl", {"bare": bare, "odd": odd}, protocol=2))
    assert len(one) == 7 and one.fields == {"object_box"} and one.at(6).object_box.tolist() == [[0, 0.25], [0.5, 1]]
    assert [clip.skill for clip in other.clips] == [None, Skill.OTHER, None] and "'juggle' is none" in caplog.text


def test_the_demos_masks_and_grasp_points(tmp_path):
    mask, points = np.eye(18, 32, dtype=np.uint8), [[10 * n, 20 + n] for n in range(6)]
    demo = {
        t: record | {"segmentation": mask if t else None, "grasp_pose": points} for t, record in RECORDS[DROID].items()
    }
    [one] = open_annotations(release.write_lmdb(tmp_path / "demo", {DROID: demo, "__metadata__": {}}) / "data.mdb")
    assert in_pixels(one.contacts[0].key_points) == points
    assert not one.masks[0].any() and (one.masks[7] == mask[None]).all()


def test_side_files(tmp_path):
    masks = np.random.default_rng(0).random((2, 40, 1, 9, 13)) > 0.5
    (tmp_path / "masks" / "0" / "sam_mask").mkdir(parents=True)
    np.savez_compressed(tmp_path / "masks" / "0" / "sam_mask" / f"{DROID}.npz", masks=masks)
    sheet = {
        "ori_path": "x",
        "range_nop": [1, 30, 30],
        "Q_substask": "Secondary",
        "Q_trace": "Primary",
        "Q_object_box": "",
    }
    files = {
        "quality": {DROID: sheet, RH20T: sheet},
        "idle": {DROID: [12, 37, 26]},
        "validation": ["3072_exterior_image_2_left"],
    }
    for name, value in files.items():
        (tmp_path / name).write_text(json.dumps(value, indent=1), encoding="utf-8-sig", newline="\r\n")
    paths = {name: tmp_path / name for name in (*files, "masks")}
    one, other = open_annotations(path := WRITERS["lmdb"](tmp_path), **paths)
    assert one.grades == {"subtask": Grade.SECONDARY, "trace": Grade.PRIMARY}
    assert (one.active, other.active, one.held_out, other.held_out, other.masks) == (
        (12, 37),
        (1, 30),
        True,
        False,
        None,
    )
    np.testing.assert_array_equal([one.masks[frame] for frame in range(40)], masks[:, :, 0].swapaxes(0, 1))
    paths["idle"].write_text(json.dumps({DROID: [12, 40, 29]}))
    with pytest.raises(UserError, match=f"{DROID} .* range_nop: .12, 40, 29. is not"):
        open_annotations(path, **paths)[0]


def test_bad_files_of_masks(tmp_path):
    np.savez(file := tmp_path / "a.npz", masks=np.zeros((1, 3, 1, 4, 4), bool))
    with pytest.raises(UserError, match="it has 3 frames, and its episode 4"):
        read_masks(file, 4)
    np.savez(file, masks=np.zeros((1, 3, 1, 4, 4), object))
    with pytest.raises(UserError, match="not bool"):
        read_masks(file)
    with zipfile.ZipFile(file, "w") as archive, archive.open("masks.npy", "w") as stream:
        np.lib.format.write_array_header_1_0(
            stream, {"descr": "|b1", "fortran_order": False, "shape": (9, 10**5, 1, 999, 999)}
        )
    with pytest.raises(UserError, match="the limit is"):
        read_masks(file)


@pytest.mark.parametrize(
    ("column", "cell", "message"),
    [
        ("annotation.object_box", "[[1, 2], [3", "object_box at frame 7: '[[1, 2], [3' is malformed"),
        ("annotation.object_box", "[[1, 2], [400, 4]]", "object_box at frame 7: [[1.0, 2.0], [400.0, 4.0]] is no box"),
        ("annotation.gripper_box", "[[50, 2], [30, 4]]", "gripper_box at frame 7"),
        ("annotation.placement_proposal", "[[1, NaN], [3, 4]]", "placement_proposal at frame 7"),
        ("annotation.trace", "[[1, 2]]", "trace at frame 7"),
        ("annotation.trace", json.dumps([[1, 999]] * 10), "trace at frame 7: it leaves"),
        ("annotation.contact_frame", "99", "contact_frame at frame 7"),
        ("annotation.state_affordance", "[1, 2]", "state_affordance at frame 7"),
        ("annotation.time_clip", "[" * 5000, "time_clip at frame 7"),
    ],
)
def test_a_bad_cell_is_reported_with_its_episode_and_frame(tmp_path, capsys, caplog, column, cell, message):
    def spoil(columns):
        if columns["episode_name"][0] == DROID:
            columns[column][7] = cell

    path = release.write_release(tmp_path / "anno", RECORDS, videos=False, edit=spoil)
    told = refusal(capsys, ["annotations", path])
    assert DROID in told and message in told
    assert [one.name for one in open_annotations(path, skip_damaged=True)] == [RH20T] and message in caplog.text


@quick
@given(st.sampled_from(records.FIELDS), st.integers(0, 39), st.text('[],.-0123456789e {}"', max_size=30))
def test_any_cell_is_read_or_reported(field, frame, cell):
    columns = {key.removeprefix("annotation."): cells for key, cells in release.columns_of("a", RECORDS[DROID]).items()}
    columns.setdefault(field, [""] * 40)[frame] = cell
    try:
        one = records.from_records("a", 40, columns, is_json=True)
    except Fault as error:
        assert "at frame" in str(error)
    else:
        assert np.nanmax(one.object_boxes) <= 1 and np.nanmin(one.path) >= 0 and len(records.to_records(one)) == 14


class Hostile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return shutil.rmtree, (str(self.path),)


def test_pickles_that_name_code_and_broken_files_are_refused(tmp_path, capsys):
    (kept := tmp_path / "kept").mkdir()
    hostile = {DROID: {0: Hostile(kept)}}
    for path in (release.write_raw(tmp_path / "a.pkl", hostile), release.write_lmdb(tmp_path / "a", hostile)):
        assert "names shutil.rmtree" in refusal(capsys, ["annotations", path]) and kept.exists()
    whole = (WRITERS["lmdb"](tmp_path) / "data.mdb").read_bytes()
    for data in (whole[: len(whole) // 2], b"text"):
        (tmp_path / "cut.mdb").write_bytes(data)
        assert "not a whole LMDB" in refusal(capsys, ["annotations", tmp_path / "cut.mdb"])
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(RAW)[:-99])
    assert "a.pkl is refused" in refusal(capsys, ["annotations", tmp_path / "a.pkl"])
    assert "is not one set of annotations" in refusal(capsys, ["annotations", kept])
    assert "Give --data" in refusal(capsys, ["annotations", tmp_path / "pure", "--videos", tmp_path / "v"])


def test_the_writer_gives_back_the_releases_cells(tmp_path):
    episodes = {f"{n}_exterior_image_1_left": release.records_of(release.random_episode(n)) for n in range(3)}
    source = release.write_release(tmp_path / "anno", episodes)
    (tmp_path / "masks").mkdir()
    np.savez(
        tmp_path / "masks" / "1_exterior_image_1_left.npz", masks=np.tri(60, 8, dtype=bool).reshape(1, 60, 1, 2, 4)
    )
    written = write_lerobot(open_annotations(source, masks=tmp_path / "masks"), tmp_path / "copy")
    for number, (name, cells) in enumerate(episodes.items()):
        table = pyarrow.parquet.read_table(written / f"data/chunk-000/episode_{number:06d}.parquet").to_pydict()
        assert {key: table[key] for key in release.columns_of(name, cells)} == release.columns_of(name, cells)
        assert table["index"] == list(range(60 * number, 60 * number + 60))
    before, after = open_dataset(source)[2], open_dataset(written)[2]
    assert (before.actions == after.actions).all() and (before.field("state") == after.field("state")).all()
    assert np.abs(before.frames("primary", [9, 50]).astype(int) - after.frames("primary", [9, 50])).mean() < 2
    assert [one.masks and one.masks[2].sum() for one in open_annotations(written)] == [None, 3, None]
    (file := tmp_path / "val.json").write_text(json.dumps(["1_exterior_image_2_left"]))
    split = write_lerobot(open_annotations(source, validation=file), tmp_path / "split")
    assert open_dataset(split).reserved.tolist() == [False, False, True]
    assert [one.trajectory for one in open_annotations(split) if one.held_out] == ["1"]
    file.write_text('["episode_1"]')
    with pytest.raises(UserError, match="names no episode"):
        open_annotations(source, validation=file)
    with pytest.raises(UserError, match="is a dataset already"):
        write_lerobot(open_annotations(source), source)


@needs_shared
@pytest.mark.parametrize("name", ["droid", "rh20t"])
def test_the_columns_and_paths_are_those_of_the_released_schemas(tmp_path, name, capsys):
    schema = SHARED / "robointer_schemas" / f"lerobot_{name}_anno"
    source = release.write_release(tmp_path / "anno", {DROID: RECORDS[DROID]})
    theirs, ours = (
        json.loads((folder / "meta" / "info.json").read_text())
        for folder in (schema, write_lerobot(open_annotations(source), tmp_path / "copy"))
    )
    assert set(theirs) == set(ours) and all(theirs[key] == ours[key] for key in ("data_path", "video_path", "fps"))
    for key, feature in theirs["features"].items():
        if "annotation." in key or key in ("episode_name", "camera_view", "action", "state"):
            assert [ours["features"][key][part] for part in ("dtype", "shape")] == [feature["dtype"], feature["shape"]]
    shutil.copyfile(schema / "meta" / "info.json", source / "meta" / "info.json")
    assert open_annotations(source)[0].clips[1].skill == Skill.TRANSFER
    assert "unpack the tars" in refusal(capsys, ["annotations", schema])


def test_overlays_follow_videos_that_are_smaller_than_their_coordinates(tmp_path, capsys):
    videos = release.write_release(tmp_path / "anno", {RH20T: RECORDS[RH20T]})
    arguments = ["annotations", WRITERS["lmdb"](tmp_path), "--data", videos, "--videos", tmp_path / "out"]
    assert (
        cli.main(list(map(str, arguments))) == 0
        and f"no 'primary' frames of the episode {DROID}" in capsys.readouterr().err
    )
    overlay, control = np.split(decoded(tmp_path / "out" / f"{RH20T}.mp4")[22].astype(int), 2, axis=1)
    rows, columns = np.nonzero((overlay[..., 0] > 180) & (overlay[..., 1] > 160) & (overlay[..., 2] < 90))
    np.testing.assert_allclose([columns.min(), rows.min(), columns.max(), rows.max()], [144, 120, 224, 200], atol=3)
    assert overlay[160, 184].min() > 240 and control[120:200, 144:224, 2].max() > 150 and control[:100].max() < 30

    write_video(tmp_path / "short" / "train" / f"{DROID}.mp4", np.zeros((9, 18, 32, 3), np.uint8))
    told = refusal(capsys, [*arguments[:3], tmp_path / "short", *arguments[4:]])
    assert "has 9 frames" in told and "40 in its annotation" in told


def test_the_summary(tmp_path, capsys):
    assert cli.main(["annotations", str(WRITERS["lerobot"](tmp_path)), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert [found[key] for key in ("episodes", "frames", "clips", "contacts", "damaged")] == [2, 80, 6, 4, 0]
    assert found["fields"]["trace"] == {"episodes": 2, "primary": 0, "model_labelled": 0}
    assert found["skills"] == {"pick": 2, "transfer": 2, "strike": 2} and len(Skill) == 15
