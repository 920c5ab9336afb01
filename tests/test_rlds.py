"""Reading and writing RLDS, whole and damaged."""

import io
import json
import os
import shutil
import struct
import zlib

import cv2
import numpy as np
import pytest
from array_record.python.array_record_module import ArrayRecordWriter
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from tensorflow_datasets.core.features import FeatureConnector
from tensorflow_datasets.proto import tf_example_pb2

from tests.helpers import SHARED, moving_square, needs_shared, snapshot, write_squares
from tests.properties import quick
from visuomotor import UserError, open_dataset, write_rlds
from visuomotor.data import indexing
from visuomotor.data.formats import array_record, rlds_scan, tfrecord
from visuomotor.data.formats.rlds_schema import Schema, Tensor, read_schema


@pytest.fixture
def copy(squares, tmp_path):
    return shutil.copytree(squares, tmp_path / "squares" / "1.0.0")


def whole(items):
    """Everything that a reader or a scan yields, or its first fault."""
    items = list(items)
    for item in items:
        if isinstance(item, UserError):
            raise item
    return items


def shards(folder):
    return sorted(folder.glob("*.tfrecord*"))


def test_episodes_come_back_as_written(squares):
    dataset = open_dataset(squares.parent)
    assert (len(dataset), dataset.cameras, dataset.action_dim) == (12, {"image": (32, 32)}, 2)
    for seed, episode in enumerate(dataset):
        written = moving_square(seed)
        assert (len(episode), episode.instruction, episode.split) == (24, f"move square {seed}", "train")
        np.testing.assert_array_equal(episode.actions, written["action"], strict=True)
        np.testing.assert_array_equal(episode.field("observation/state"), written["observation"]["state"])
        assert (
            np.abs(episode.frames("image", [9, 0, -1]).astype(int) - written["observation"]["image"][[9, 0, -1]]).mean()
            < 6
        )
    assert dataset[-1].frames("image", []).shape == (0, 32, 32, 3)
    with pytest.raises(IndexError, match="no step 24"):
        dataset[0].frames("image", [24])
    with pytest.raises(IndexError, match="no episode 12"):
        dataset[12]


def test_every_dtype_survives_and_tfds_decodes_it(tmp_path):
    steps = {
        "action": np.array([[0.1, 1e-300], [2.0, -3.0]]),
        "flags": {"on": np.array([True, False]), "big": np.array([2**63 + 5, 1], np.uint64)},
        "pose": np.arange(-8, 0, dtype=np.int32).reshape(2, 2, 2),
        "half": np.array([0.5, -2], np.float16),
        "language_instruction": ["", "déplacer le cube"],
    }
    folder = write_rlds(tmp_path / "Données 1", [steps])
    episode = open_dataset(folder)[0]
    [(_, record)] = tfrecord.read_records(shards(folder)[0])
    theirs = FeatureConnector.from_config(str(folder)).deserialize_example_np(record)["steps"]
    for name in ("action", "pose", "half"):
        np.testing.assert_array_equal(episode.field(name), steps[name], strict=True)
        np.testing.assert_array_equal([step[name] for step in theirs], steps[name])
    assert episode.field("flags/big").tolist() == [2**63 + 5, 1]
    assert episode.field("is_last").tolist() == [False, True]
    assert episode.instruction == "déplacer le cube"


@needs_shared
def test_real_frames_equal_pillows():
    dataset = open_dataset(SHARED / "rlds" / "cr5_banana")
    assert (len(dataset), dataset.lengths.sum(), dataset.cameras) == (30, 6758, {"image": (256, 256)})
    _, record = list(tfrecord.read_records(dataset.shards.path(1)))[2]
    features = tf_example_pb2.Example.FromString(record).features.feature
    expected = [Image.open(io.BytesIO(features["steps/observation/image"].bytes_list.value[n])) for n in (0, 77)]
    np.testing.assert_array_equal(dataset[10].frames("image", [0, 77]), np.stack(expected))
    np.testing.assert_array_equal(dataset[10].actions.ravel(), features["steps/action"].float_list.value)


@needs_shared
def test_every_published_rlds_schema_is_read():
    paths = set((SHARED / "oxe_schemas").rglob("features.json"))
    still_images = SHARED / "oxe_schemas" / "mt_opt" / "sd" / "1.0.0" / "features.json"
    assert len(paths) == 99 and all(read_schema(path).tensors for path in paths - {still_images})
    with pytest.raises(UserError, match="no `steps`"):
        read_schema(still_images)


@needs_shared
def test_ambiguous_sources_list_their_candidates():
    bridge = open_dataset(SHARED / "rlds" / "bridge_dataset", like="none")
    assert bridge.reserved.tolist() == [False] * 25 + [True] * 25
    with pytest.raises(UserError, match=r"image_0, image_1, image_2, image_3.*--config\.data\.camera="):
        _ = bridge.camera
    with pytest.raises(UserError, match=r"action/open_gripper, action/target_pose.*--config\.data\.action="):
        _ = open_dataset(SHARED / "rlds" / "mt_opt_rlds")[0].actions
    episode = open_dataset(SHARED / "rlds" / "mt_opt_rlds", action="action/target_pose, action/close_gripper")[0]
    np.testing.assert_array_equal(episode.actions[:, :7], episode.field("action/target_pose"))
    np.testing.assert_array_equal(episode.actions[:, 7], episode.field("action/close_gripper"))


@quick
@given(
    st.lists(
        st.lists(
            st.sampled_from([b"", b"\n", b"a" * 127, b"a" * 128, b"b" * 16384]) | st.binary(), min_size=2, max_size=2
        ),
        min_size=1,
        max_size=6,
    )
)
def test_the_index_points_at_each_frames_bytes(tmp_path, steps):
    example = tf_example_pb2.Example()
    for camera, frames in zip("ab", zip(*steps, strict=True), strict=True):
        example.features.feature[f"steps/{camera}"].bytes_list.value.extend(frames)
    data = tfrecord.framed(example.SerializeToString()) * 2
    (tmp_path / "shard").write_bytes(data)
    episodes = whole(rlds_scan.scan_shard(tmp_path / "shard", Schema(("a", "b"), {}, ())))
    for column, camera in enumerate("ab"):
        found = [
            data[offset : offset + size] for one in episodes for offset, size, _ in one[f"frames/{camera}"].tolist()
        ]
        assert found == [step[column] for step in steps] * 2


@quick
@given(st.lists(st.binary(max_size=40), min_size=1, max_size=4), st.data())
def test_any_flipped_bit_or_cut_inside_a_record_is_refused(tmp_path, payloads, data):
    path, intact = tmp_path / "shard", b"".join(map(tfrecord.framed, payloads))
    path.write_bytes(intact)
    assert [payload for _, payload in tfrecord.read_records(path)] == payloads
    flipped = bytearray(intact)
    flipped[data.draw(st.integers(0, len(intact) - 1))] ^= 1 << data.draw(st.integers(0, 7))
    for damaged, cause in [
        (flipped, "corrupt"),
        (intact[: -data.draw(st.integers(1, len(payloads[-1]) + 15))], "truncated"),
    ]:
        path.write_bytes(damaged)
        with pytest.raises(UserError, match=cause):
            whole(tfrecord.read_records(path))


@quick
@given(st.binary(max_size=60))
def test_a_record_of_anything_else_is_refused(tmp_path, payload):
    (tmp_path / "shard").write_bytes(tfrecord.framed(payload))
    with pytest.raises(UserError, match=r"does not match features\.json"):
        whole(rlds_scan.scan_shard(tmp_path / "shard", Schema(("image",), {}, ())))


def test_a_compressed_tensor_is_never_inflated_past_its_shape(tmp_path):
    example = tf_example_pb2.Example()
    example.features.feature["steps/action"].bytes_list.value.append(zlib.compress(bytes(10**7)))
    (tmp_path / "shard").write_bytes(tfrecord.framed(example.SerializeToString()))
    with pytest.raises(UserError, match=r"steps/action is not float32\[7\]"):
        whole(rlds_scan.scan_shard(tmp_path / "shard", Schema((), {"action": Tensor((7,), "float32", "zlib")}, ())))


@pytest.mark.parametrize("records_kept", [0, 3])
def test_a_shard_cut_between_records_is_refused(copy, records_kept):
    shard = shards(copy)[1]
    os.truncate(shard, [offset - 12 for offset, _ in tfrecord.read_records(shard)][records_kept])
    with pytest.raises(UserError, match=f"{shard.name} is truncated: it has {records_kept} of the 4"):
        open_dataset(copy)


def test_damage_that_keeps_the_size_and_stamp_is_caught_on_reading(copy):
    dataset = open_dataset(copy)
    shard, stamp = dataset.shards.path(0), dataset.shards.path(0).stat()
    data = bytearray(shard.read_bytes())
    data[int(dataset.index["frames/image"]["offset"][5]) + 700] ^= 1
    shard.write_bytes(data)
    os.utime(shard, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    with pytest.raises(UserError, match=f"frame 5 .* episode 0 .*{shard.name}.*checksum"):
        open_dataset(copy)[0].frames("image", [4, 5])


def test_only_a_changed_shard_is_indexed_again(copy, tmp_path, monkeypatch):
    before, contents = open_dataset(copy), snapshot(copy)
    assert snapshot(copy) == contents
    scanned, scan = [], rlds_scan.scan_shard
    monkeypatch.setattr(rlds_scan, "scan_shard", lambda path, *rest: scanned.append(path) or scan(path, *rest))
    assert open_dataset(copy).fingerprint == before.fingerprint and not scanned
    shutil.copyfile(shards(write_squares(tmp_path / "other", range(50, 54)))[0], shards(copy)[1])
    after = open_dataset(copy)
    assert scanned == [shards(copy)[1]]
    assert after[4].instruction == "move square 50" and after.fingerprint != before.fingerprint


def test_folders_as_people_keep_them(squares, copy, tmp_path):
    for name in ("features.json", "dataset_info.json"):
        (copy / name).write_bytes(b"\xef\xbb\xbf" + (copy / name).read_bytes().replace(b"\n", b"\r\n"))
    for litter in (f"._{shards(copy)[0].name}", f"{shards(copy)[0].name}_.gstmp", ".DS_Store"):
        (copy / litter).write_bytes(b"not a shard")
    write_squares(tmp_path / "old", range(3)).rename(copy.parent / "0.10.0")
    moved = copy.parent.rename(tmp_path / "mes données [v2]")
    (tmp_path / "link").symlink_to(moved)
    assert open_dataset(f"{tmp_path}/link/").fingerprint == open_dataset(squares).fingerprint


def test_an_empty_shard_is_refused_without_dataset_info(copy):
    (copy / "dataset_info.json").unlink()
    os.truncate(shards(copy)[1], 0)
    with pytest.raises(UserError, match=f"{shards(copy)[1].name} is empty"):
        open_dataset(copy)


def test_a_missing_shard_is_reported(copy, caplog):
    shards(copy)[1].unlink()
    assert len(open_dataset(copy)) == 8
    assert "only 2 of the 3 shards of split 'train': 4 of its 12 episodes are missing" in caplog.text


def test_wrong_paths_are_explained(copy, tmp_path):
    (tmp_path / "empty").mkdir()
    shutil.copytree(copy, tmp_path / "second" / "1.0.0")
    cases = {
        tmp_path / "absent": "does not exist",
        shards(copy)[0]: "is a file",
        tmp_path / "empty": r"No features\.json",
        tmp_path: r"several datasets \(second, squares\)",
        "~nobody-at-all/data": "does not exist",
        "ftp://127.0.0.1/data": "is a URL",
    }
    for path, cause in cases.items():
        with pytest.raises(UserError, match=cause):
            open_dataset(path)


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("features.json", "{", "not valid JSON"),
        ("features.json", "{}", "no `steps`"),
        ("features.json", '{"featuresDict": {"features": 3}}', "not a TFDS schema"),
        ("dataset_info.json", '{"splits": [3]}', "`splits`"),
    ],
)
def test_broken_metadata_is_named(copy, name, text, cause):
    (copy / name).write_text(text)
    with pytest.raises(UserError, match=cause):
        open_dataset(copy)


def test_a_schema_cannot_make_us_import_a_module(copy, capsys):
    schema = json.loads((copy / "features.json").read_text()) | {"pythonClassName": "this.Feature"}
    (copy / "features.json").write_text(json.dumps(schema))
    assert len(open_dataset(copy)) == 12 and "Zen" not in capsys.readouterr().out


def test_png_frames_are_rgb_and_huge_ones_are_refused():
    from visuomotor.data.images import decode

    image = np.random.default_rng(0).integers(0, 256, (5, 7, 3), dtype=np.uint8)
    png = cv2.imencode(".png", image[..., ::-1])[1].tobytes()
    np.testing.assert_array_equal(decode(png), image)
    with pytest.raises(ValueError, match="limit is 8,192"):
        decode(png[:16] + struct.pack(">I", 30_000) + png[20:])


def test_the_writer_never_overwrites_and_refuses_uneven_episodes(squares, tmp_path):
    with pytest.raises(UserError, match="already exists"):
        write_squares(squares.parent)
    with pytest.raises(UserError, match="one number of steps"):
        write_rlds(tmp_path / "a", [{"action": np.zeros((3, 2)), "reward": np.zeros(4)}])
    for frames in (np.zeros((2, 16, 16, 3)), np.zeros((2, 3, 16, 16), np.uint8)):
        with pytest.raises(UserError, match="looks like frames"):
            write_rlds(tmp_path / "a", [{"image": frames}])
    with pytest.raises(UserError, match="must be a list"):
        write_rlds(tmp_path / "a", map(moving_square, range(3)))
    with pytest.raises(UserError, match="Episode 1 has the fields"):
        write_rlds(tmp_path / "b", [{"action": np.zeros((3, 2))}, {"action": np.zeros((3, 5))}])
    with pytest.raises(UserError, match=r"No features\.json"):
        open_dataset(tmp_path / "b")


def test_an_interrupted_write_resumes(squares, tmp_path):
    class Episodes(list):
        def __getitem__(self, number):
            self.append(number)
            if number == 9 and self.count(9) == 1:
                raise KeyboardInterrupt
            return moving_square(number)

        def __len__(self):
            return 12

    episodes = Episodes()
    with pytest.raises(KeyboardInterrupt):
        write_rlds(tmp_path / "data", episodes, episodes_per_shard=4, recipe="squares")
    folder = write_rlds(tmp_path / "data", episodes, episodes_per_shard=4, recipe="squares")
    assert episodes.count(5) == 1
    assert open_dataset(folder).fingerprint == open_dataset(squares).fingerprint


def as_array_record(folder, options="group_size:1"):
    """Rewrites the shards with the library that TFDS uses."""
    for shard in shards(folder):
        writer = ArrayRecordWriter(str(shard).replace(".tfrecord", ".array_record"), options)
        for _, record in tfrecord.read_records(shard):
            writer.write(record)
        writer.close()
        shard.unlink()
    return sorted(folder.glob("*.array_record*"))


@pytest.mark.parametrize("options", ["group_size:1", "group_size:3,brotli", "group_size:1,uncompressed", "snappy"])
def test_array_record_reads_like_tfrecord(squares, copy, options):
    as_array_record(copy, options)
    ours, reference = open_dataset(copy), open_dataset(squares)
    assert ours.fingerprint == reference.fingerprint
    for episode, expected in zip(ours, reference, strict=True):
        np.testing.assert_array_equal(episode.frames("image", [23, 0]), expected.frames("image", [23, 0]))


@quick
@given(
    st.lists(st.integers(65_300, 65_560) | st.integers(0, 9) | st.just(200_000), min_size=1, max_size=6),
    st.integers(1, 3),
)
def test_array_record_chunks_are_found_across_block_headers(tmp_path, sizes, group):
    records = [np.random.default_rng(size).bytes(size) for size in sizes]
    writer = ArrayRecordWriter(str(path := tmp_path / "shard"), f"group_size:{group},uncompressed")
    list(map(writer.write, records))
    writer.close()
    found = whole(array_record.read_records(path))
    assert [array_record.read_values(path, *chunk)[at : at + len(data)] for at, data, chunk in found] == records


@pytest.mark.parametrize("place", [0.0, 0.002, 0.3, 0.6, None])
def test_a_damaged_array_record_is_refused(copy, place):
    shard = as_array_record(copy, "group_size:1,uncompressed")[1]
    data = bytearray(shard.read_bytes())
    if place is None:
        del data[-70_000:]
    else:
        data[70 + int(place * 70_000)] ^= 1
    shard.write_bytes(data)
    with pytest.raises(UserError, match=f"{shard.name} is .*corrupt"):
        open_dataset(copy)


def test_damaged_episodes_are_skipped_and_counted_only_on_request(copy, caplog):
    first, second, third = shards(copy)
    data = bytearray(first.read_bytes())
    data[[offset for offset, _ in tfrecord.read_records(first)][1] + 50] ^= 1
    first.write_bytes(data)
    os.truncate(second, [offset for offset, _ in tfrecord.read_records(second)][2] + 5)
    examples = [tf_example_pb2.Example.FromString(record) for _, record in tfrecord.read_records(third)]
    examples[3].features.feature["steps/observation/image"].bytes_list.value[7] = b"\xff\xd8 not a picture"
    third.write_bytes(b"".join(tfrecord.framed(example.SerializeToString()) for example in examples))

    with pytest.raises(UserError, match=r"tfrecord-0000. ?.*\(record .\).*skip_damaged=True"):
        open_dataset(copy)
    kept = [episode.instruction for episode in open_dataset(copy, skip_damaged=True)]
    assert kept == [f"move square {seed}" for seed in (0, 2, 3, 4, 5, 8, 9, 10)]
    assert "Damaged episodes skipped: 4." in caplog.text and "frame 7 of" in caplog.text


def test_indexing_resumes_and_processes_give_the_same_index(squares, copy, monkeypatch, own_cache):
    scanned, scan = [], rlds_scan.scan_shard

    def interrupted(path, *rest):
        scanned.append(path)
        if len(scanned) == 3:
            raise OSError("interrupted")
        return scan(path, *rest)

    monkeypatch.setattr(rlds_scan, "scan_shard", interrupted)
    with pytest.raises(OSError, match="interrupted"):
        open_dataset(copy, workers=1, skip_damaged=True)  # A failure of the machine is never taken for damage.
    resumed = open_dataset(copy, workers=1, skip_damaged=True)
    assert scanned == [*shards(copy), shards(copy)[2]]
    monkeypatch.setattr(indexing, "_BYTES_WORTH_PROCESSES", 0)
    assert open_dataset(squares, workers=2).fingerprint == resumed.fingerprint and len(scanned) == 4
