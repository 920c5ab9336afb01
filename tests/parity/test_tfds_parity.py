"""RLDS against TFDS on TensorFlow."""

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_datasets as tfds

from tests.helpers import SHARED, moving_square, needs_shared
from visuomotor import open_dataset
from visuomotor.data import images

tfds.core.utils.gcs_utils._is_gcs_disabled = True


def decode_exactly(data):
    """By default TensorFlow uses an approximate JPEG transform, which is off by a level or two."""
    return (
        tf.io.decode_jpeg(data, 3, dct_method="INTEGER_ACCURATE") if tf.io.is_jpeg(data) else tf.io.decode_png(data, 3)
    )


def test_tfds_reads_what_we_write(squares):
    builder = tfds.builder_from_directory(squares)
    assert builder.info.splits["train"].num_examples == 12
    episodes = builder.as_dataset(split="train", read_config=tfds.ReadConfig(interleave_cycle_length=1))
    for seed, episode in zip(range(12), episodes, strict=True):
        steps, written = next(episode["steps"].batch(100).as_numpy_iterator()), moving_square(seed)
        np.testing.assert_array_equal(steps["action"], written["action"])
        assert np.abs(steps["observation"]["image"].astype(int) - written["observation"]["image"]).mean() < 6
        assert set(steps["language_instruction"]) == {f"move square {seed}".encode()}
        assert steps["is_first"].tolist() == steps["is_last"].tolist()[::-1] == [True] + [False] * 23


@needs_shared
@pytest.mark.parametrize("name", ["cr5_banana", "bridge_dataset", "mt_opt_rlds", "bridge"])
def test_we_read_what_tfds_reads(name):
    dataset = open_dataset(SHARED / "rlds" / name)
    features = tfds.features.FeatureConnector.from_config(str(dataset.path))
    records = tf.data.TFRecordDataset([str(dataset.path / name) for name in dataset.shards.names])
    for episode, record in zip(dataset, records, strict=True):
        theirs, stored = features.deserialize_example(record), tf.train.Example.FromString(record.numpy()).features
        steps = tfds.core.utils.flatten_nest_dict(next(theirs["steps"].batch(10_000).as_numpy_iterator()))
        for field in dataset.fields:
            np.testing.assert_array_equal(episode.field(field), steps[field], strict=True)
        for camera in dataset.cameras:
            expected = [
                decode_exactly(data) for data in stored.feature[f"steps/observation/{camera}"].bytes_list.value[::7]
            ]
            np.testing.assert_array_equal(episode.frames(camera, range(0, len(episode), 7)), expected)


@needs_shared
@pytest.mark.parametrize("name", ["cr5_banana", "mt_opt_rlds"])
@pytest.mark.parametrize("size", [112, 224])
def test_our_resize_is_close_to_tensorflows_antialiased_one(name, size):
    [frame] = open_dataset(SHARED / "rlds" / name)[0].frames("image", [5])
    antialiased, aliased = (tf.image.resize(frame, (size, size), antialias=flag).numpy() for flag in (True, False))
    ours, plain = (
        10 * np.log10(255**2 / np.square(x - antialiased).mean()) for x in (images.resize(frame, size), aliased)
    )
    print(f"{name} at {size}: {ours:.1f} dB, against {plain:.1f} without antialiasing")
    assert ours > 35 and (ours > plain + 3 or min(frame.shape[:2]) < 2 * size)
