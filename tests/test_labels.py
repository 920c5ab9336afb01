"""Labels as columns and parquet, and tokenizers as safetensors."""

import json
import shutil
import types

import numpy as np
import pyarrow.parquet
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st

import terra_jax
from tests.helpers import refusal, snapshot, write_lerobot, write_squares, write_videos
from tests.properties import quick
from visuomotor import UserError, cli, open_dataset
from visuomotor.backbones.extractor import FeatureExtractor
from visuomotor.data.labels import clips_at_each_step


def read(path):
    table = pyarrow.parquet.read_table(path)
    return table.to_pydict(), json.loads(table.schema.metadata[b"visuomotor"])


def clips_for(dataset, rows, stride, frames):
    steps = np.minimum(
        np.array(rows["step"])[:, None] + stride * np.arange(frames), dataset.lengths[rows["episode"], None] - 1
    )
    return np.stack([dataset[n].frames(dataset.camera, own) for n, own in zip(rows["episode"], steps, strict=True)])


@pytest.fixture
def computed(monkeypatch):
    """The number of frames in each call of the backbone."""
    counts, original = [], FeatureExtractor.__call__
    monkeypatch.setattr(FeatureExtractor, "__call__", lambda self, x: counts.append(len(x)) or original(self, x))
    return counts


@quick
@given(st.lists(st.integers(1, 150), min_size=1, max_size=5), st.integers(1, 7), st.integers(2, 5), st.integers(1, 300))
def test_each_step_begins_a_clip_that_stays_in_its_episode(lengths, stride, frames, chunk):
    source = types.SimpleNamespace(
        dataset=types.SimpleNamespace(lengths=np.array(lengths)), stride=stride, frames=frames
    )
    steps = np.array([(episode, step) for episode, length in enumerate(lengths) for step in range(length)])
    stream = (steps[begin : begin + chunk] for begin in range(0, len(steps), chunk))
    clips = np.concatenate(list(clips_at_each_step(source, np.arange(len(lengths)), stream)))
    assert clips.tolist() == [[[n, min(t + k * stride, lengths[n] - 1)] for k in range(frames)] for n, t in steps]


def test_labels_equal_encode_in_every_format_with_each_frame_computed_once(finished, tmp_path, computed, own_cache):
    root = tmp_path / "root"
    write_squares(root / "arm", range(50, 55), per_shard=2)
    write_lerobot(root / "bench", "v3.0", range(200, 204))
    write_videos(root / "val", range(100, 102))
    before, command = snapshot(root), ["label", str(finished), "--data", str(root), "--output", str(tmp_path / "out")]
    assert cli.main(command) == 0 and cli.main(command) == 0
    assert sum(computed) == (5 + 4 + 2) * 24 and snapshot(root) == before

    tokenizer, tables = terra_jax.load(finished), {}
    for name in ("arm", "bench", "val"):
        (rows, about), dataset = read(tmp_path / "out" / f"{name}.parquet"), open_dataset(root / name)
        assert rows["step"] == list(range(24)) * len(dataset) and rows["valid"] == [t < 12 for t in rows["step"]]
        expected = tokenizer.encode(clips_for(dataset, rows, 3, 5))
        np.testing.assert_allclose(np.reshape(rows["latents"], (-1, *about["shape"])), expected, atol=1e-4)
        tables[name] = rows | about
    assert tables["arm"]["record"][::24] == [0, 1, 0, 1, 0] and tables["arm"]["file"][-1].endswith("00002-of-00003")
    assert tables["bench"]["episode_index"][::24] == [0, 1, 2, 3] and tables["bench"]["gap_seconds"] == 1.2
    assert tables["val"]["file"][::24] == ["take 100.mp4", "take 101.mp4"] and tables["val"]["format_version"] == 1


def test_codes_come_from_the_training_column_and_replace_no_other_labels(squares, lapa, tmp_path, computed, capsys):
    run = shutil.copytree(lapa, tmp_path / "run")
    [path] = terra_jax.label(run, squares)
    assert path == run / "labels" / "squares.parquet" and not computed
    rows, about = read(path)
    assert about["codebook_size"] == 8
    assert rows["codes"] == terra_jax.load(run).codes(clips_for(open_dataset(squares), rows, 12, 2)).tolist()

    command = ["label", run, "--data", squares]
    assert "labels of other data, weights or settings" in refusal(capsys, [*command, "--config.data.stride=4"])
    assert "too short" in refusal(capsys, [*command, "--config.data.stride=24"])
    assert "inside the dataset" in refusal(capsys, [*command, "--output", squares])
    assert "Unknown config key 'steps'" in refusal(capsys, [*command, "--config.steps=4"])
    assert read(path)[0] == rows
    [other] = terra_jax.label(run, squares, tmp_path, {"data.stride": 4})
    assert read(other)[0]["codes"] != rows["codes"] and sum(read(other)[0]["valid"]) == 12 * 20


def test_labels_of_a_collapsed_codebook_are_refused(squares, lapa, tmp_path, capsys):
    folder = terra_jax.load(lapa).export(tmp_path / "model")
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    tensors["codebook"][1:] += 1e4
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    message = refusal(capsys, ["label", folder, "--data", squares, "--output", tmp_path / "out"])
    assert "codebook has collapsed: all 144 clips of squares get the codes [0, 0, 0, 0]" in message
    assert not list(tmp_path.rglob("*.parquet"))


@pytest.mark.parametrize("name", ["finished", "lapa"])
def test_an_export_encodes_like_its_run_from_a_folder_and_the_hub(request, squares, tmp_path, monkeypatch, name):
    run, clips = (
        request.getfixturevalue(name),
        open_dataset(squares)[0].frames("image", range(15)).reshape(3, 5, 32, 32, 3),
    )
    snapshots = tmp_path / "hub" / "models--lab--tokenizer" / "snapshots"
    folder = snapshots / ("0" * 40)
    assert cli.main(["export", str(run), str(folder)]) == 0
    (snapshots.parent / "refs").mkdir()
    (snapshots.parent / "refs" / "main").write_text(folder.name)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    original = terra_jax.load(run)
    for tokenizer in (terra_jax.load(folder), terra_jax.load("lab/tokenizer")):
        np.testing.assert_array_equal(tokenizer.encode(clips), original.encode(clips))
        assert (tokenizer.strides, tokenizer.step) == (original.strides, 30)
    assert str(squares.parents[1]) not in (folder / "config.json").read_text()
    with pytest.raises(UserError, match="hub did not supply it"):
        terra_jax.load("lab/absent")


def test_a_bad_export_is_refused_by_name(finished, tmp_path, capsys, monkeypatch):
    folder = terra_jax.load(finished).export(tmp_path / "model")
    assert "is not empty" in refusal(capsys, ["export", finished, folder])
    assert "not one of our models" in refusal(capsys, ["export", folder / "backbone", tmp_path / "new"])
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match="is not a run folder"):  # And the hub is not asked.
        terra_jax.load("model/typo")

    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    del tensors["sigma"]
    safetensors.numpy.save_file(tensors | {"extra": np.zeros(1)}, folder / "model.safetensors")
    with pytest.raises(UserError, match="sigma is missing; extra is unexpected"):
        terra_jax.load(folder)
    (folder / "config.json").write_text((folder / "config.json").read_text().replace('version": 1', 'version": 9'))
    with pytest.raises(UserError, match="tokenizer format 9"):
        terra_jax.load(folder)


def test_a_source_is_labelled_through_the_camera_that_it_was_trained_on(finished, tmp_path):
    data = write_lerobot(tmp_path / "bench", cameras=("front", "top"))
    record = json.loads((path := shutil.copytree(finished, tmp_path / "run") / "run.json").read_text())
    record["config"]["data"] |= {
        "camera": "front",
        "sources": {"bench": {"camera": "top"}, "other": {"camera": "side"}},
    }
    record["config"]["features"]["backbone"] = "gs://private/dino"
    path.write_text(json.dumps(record))
    exported = terra_jax.load(path.parent).export(tmp_path / "model")
    assert "private" not in (exported / "config.json").read_text()
    for overrides, camera in [({}, "top"), ({"data.camera": "front"}, "front")]:
        assert read(*terra_jax.label(exported, data, tmp_path / camera, overrides))[1]["camera"] == camera
