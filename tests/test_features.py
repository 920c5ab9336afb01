"""Pixels, columns and DINOv2 features. tests/parity compares the network itself with transformers."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import huggingface_hub.constants
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageEnhance

from tests.helpers import IMAGENET_MEAN, IMAGENET_STD, relative_error, write_squares
from tests.properties import quick
from visuomotor import UserError, open_dataset, write_rlds
from visuomotor.backbones import hub
from visuomotor.backbones.dinov2_import import find_dinov2, load_dinov2
from visuomotor.backbones.extractor import FeatureExtractor
from visuomotor.backbones.features import LiveFeatures, build_features
from visuomotor.backbones.tower import VisionTower
from visuomotor.data import images
from visuomotor.data.clips import ClipSource, read_clips
from visuomotor.data.columns import Column, Parts
from visuomotor.data.sampling import ClipPool
from visuomotor.data.splits import Split


@pytest.fixture(scope="module")
def extractor():
    return FeatureExtractor(*load_dinov2("random"), size=56, grid=4, dtype="float32")


def all_clips(source):
    return ClipPool(0, source, np.arange(len(source.dataset))).spread(10**6)


def column_of(source, recipe=(), episodes=None):
    episodes = np.arange(len(source.dataset)) if episodes is None else np.array(episodes)
    return Column(Parts(source, episodes), dict(recipe), (2,), "int64")


def addresses(source):
    """Computes each step's (episode, step), in uneven portions."""

    def compute(episodes):
        rows = [(episode, step) for episode in episodes for step in range(source.dataset.lengths[episode])]
        return np.array_split(np.array(rows, int).reshape(-1, 2), 3)

    return compute


def read(column, picks):
    return np.array([column.read(*place) for place in column.parts.locate(picks.episode, picks.start).T.tolist()])


def test_shrinking_averages_fine_texture_away():
    checks = np.repeat((np.indices((480, 640)).sum(0) % 2 * 255)[..., None], 3, 2).astype(np.uint8)
    assert np.abs(images.resize(checks, 224) - 127.5).max() < 2
    np.testing.assert_array_equal(images.resize(checks[:224, :224], 224), checks[:224, :224])


@pytest.mark.parametrize(
    ("stored", "decoded"), [((480, 640), (120, 160)), ((250, 640), (125, 320)), ((223, 640), (223, 640))]
)
def test_shrinking_while_decoding_gives_the_same_picture(stored, decoded):
    coarse = Image.fromarray(np.random.default_rng(0).integers(0, 256, (12, 16, 3), np.uint8))
    data = images.encode_jpeg(np.array(coarse.resize(stored[::-1])), 90)
    shrunk, exact = images.decode(data, shrink_to=112), images.decode(data)
    assert shrunk.shape[:2] == decoded and exact.shape[:2] == stored
    assert np.abs(images.resize(shrunk, 112).astype(int) - images.resize(exact, 112)).mean() < 1


def test_augmentation_matches_pillow():
    smooth = np.array(
        Image.fromarray(np.random.default_rng(0).integers(0, 256, (6, 6, 3), np.uint8)).resize((112, 112))
    )
    crop = Image.fromarray(smooth).crop((0, 6, 106, 112)).resize((112, 112), Image.BILINEAR)
    expected = ImageEnhance.Contrast(ImageEnhance.Brightness(crop).enhance(1.2)).enhance(0.8)
    augmented = images.Augmentation(top=1, left=0, brightness=1.2, contrast=0.8).apply(smooth)
    assert np.abs(augmented.astype(int) - expected).max() <= 3


@quick
@given(
    st.lists(st.sampled_from([0, 1, 17, 18, 19, 700]), max_size=5), st.integers(1, 4), st.tuples(*[st.booleans()] * 5)
)
def test_a_column_returns_each_clips_own_rows(tmp_path_factory, monkeypatch, lengths, stride, kept):
    monkeypatch.setenv("VISUOMOTOR_CACHE", str(folder := tmp_path_factory.mktemp("column")))
    episodes = [{"action": np.full(length, number, np.float32)} for number, length in enumerate([*lengths, 20])]
    source = ClipSource(open_dataset(write_rlds(folder / "data", episodes, episodes_per_shard=4)), stride)
    chosen = np.flatnonzero([*kept[: len(lengths)], True])
    column, picks = column_of(source, episodes=chosen), ClipPool(0, source, chosen).spread(10**6)
    column.build(addresses(source), "")
    rows = read(column, picks)
    assert (rows[..., 0] == picks.episode[:, None]).all()
    np.testing.assert_array_equal(rows[..., 1], picks.start[:, None] + stride * np.arange(5))


def test_a_column_is_computed_once_across_interruptions_writers_and_copies(squares, tmp_path, own_cache):
    computed, failing = [], {9}

    def compute(episodes):
        if failing & set(episodes):
            raise UserError("interrupted")
        computed.extend(rows := [(episode, step) for episode in episodes for step in range(24)])
        return [np.array(rows)]

    def build(path, recipe):
        column_of(ClipSource(open_dataset(path)), recipe).build(compute, "", workers=1)

    with pytest.raises(UserError, match="interrupted"):
        build(squares, {})
    assert len(computed) == 8 * 24
    failing.clear()
    with ThreadPoolExecutor() as writers:
        list(writers.map(build, [squares] * 3, [{}] * 3))
    copy = shutil.copytree(squares, tmp_path / "copy")
    build(copy, {})
    assert len(computed) == len(set(computed)) == 12 * 24

    shutil.copy(next(write_squares(tmp_path / "new", range(50, 54)).glob("*.tfrecord*")), min(copy.glob("*.tfrecord*")))
    build(copy, {})
    assert len(computed) == 16 * 24
    build(copy, {"model": "another"})
    assert len(computed) == 28 * 24


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-20], lambda data: data[:-9] + b"x" + data[-8:], lambda data: b""]
)
def test_a_damaged_column_is_never_read(squares, own_cache, damage):
    column = column_of(source := ClipSource(open_dataset(squares)))
    column.build(addresses(source), "")
    expected, part = read(column, all_clips(source)), min(column.folder.glob("*.npy"))
    assert np.load(part)["value"].shape == (96, 2)
    part.write_bytes(damage(part.read_bytes()))
    with pytest.raises(UserError, match="was damaged"):
        read(column, all_clips(source))
    column.build(addresses(source), "")
    np.testing.assert_array_equal(read(column, all_clips(source)), expected)


def test_cached_features_equal_those_computed_on_the_fly(squares, extractor):
    sources = [ClipSource(open_dataset(squares))]
    picks = all_clips(sources[0])
    cached = build_features(sources, [Split(np.arange(9), np.arange(9, 12))], extractor, "test", views=1, workers=0)
    live = LiveFeatures(sources, extractor)
    clean = cached.clean(picks)
    np.testing.assert_allclose(clean, live.clean(picks), atol=2e-3)

    augmentation = images.Augmentation.draw(np.random.default_rng([1, int(sources[0].dataset.ids[0])]))
    first = np.stack([augmentation.apply(frame) for frame in read_clips(sources, picks.take(slice(1)), 56)[0]])
    np.testing.assert_allclose(cached.augmented(picks, np.random.default_rng(0))[0], extractor(first), atol=2e-3)
    assert relative_error(live.augmented(picks, np.random.default_rng(0)), clean.astype(float)) > 0.05


def test_pooling_averages_the_patches_of_each_cell():
    shape, params = load_dinov2("random")
    frames = np.random.default_rng(0).integers(0, 256, (11, 112, 112, 3), np.uint8)
    tokens = np.array(
        VisionTower(shape).apply({"params": params}, (frames / 255 - IMAGENET_MEAN) / IMAGENET_STD), float
    )
    expected = tokens[:, 1:].reshape(11, 4, 2, 4, 2, -1).mean((2, 4)).reshape(11, 16, -1)
    assert relative_error(FeatureExtractor(shape, params, 112, 4, "float32")(frames), expected) < 5e-4
    assert 5e-4 < relative_error(FeatureExtractor(shape, params, 112, 4, "bfloat16")(frames), expected) < 2e-2


def test_weights_that_do_not_match_are_refused_by_name(tmp_path):
    folder = shutil.copytree(find_dinov2("random"), tmp_path / "model")
    original, tensors = hub.fingerprint(folder), safetensors.numpy.load_file(folder / "model.safetensors")
    tensors["layernorm.gain"] = tensors.pop("layernorm.weight")
    tensors["layernorm.bias"] = np.zeros(3, np.float32)
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    assert hub.fingerprint(folder) != original
    with pytest.raises(UserError, match=r"weight is missing.*bias has the shape \(3,\).*gain is unexpected"):
        load_dinov2(folder)
    (folder / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(UserError, match="is damaged"):
        load_dinov2(folder)
    (folder / "config.json").write_text(json.dumps({"model_type": "clip"}))
    with pytest.raises(UserError, match="'clip' model"):
        load_dinov2(folder)


def test_an_unknown_model_is_explained(monkeypatch, tmp_path):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    for name, cause in [
        ("nobody/nothing", "hub did not supply"),
        (tmp_path / "absent", "neither"),
        (tmp_path, "needs a"),
    ]:
        with pytest.raises(UserError, match=cause):
            load_dinov2(name)
