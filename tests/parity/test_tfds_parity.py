"""RLDS against TFDS on TensorFlow."""

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_datasets as tfds

from tests.helpers import SHARED, moving_square, needs_shared
from visuomotor import open_dataset
from visuomotor.data import images

tfds.core.utils.gcs_utils._is_gcs_disabled = True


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
    records = tf.data.TFRecordDataset([str(shard) for shard in dataset.shards])
    for episode, theirs in zip(dataset, records.map(features.deserialize_example), strict=True):
        steps = tfds.core.utils.flatten_nest_dict(next(theirs["steps"].batch(10_000).as_numpy_iterator()))
        for field in dataset.fields:
            np.testing.assert_array_equal(episode.field(field), steps[field], strict=True)
        for camera in dataset.cameras:
            frames = episode.frames(camera, range(0, len(episode), 7)).astype(int)
            # TensorFlow's default JPEG decoder uses an approximate transform; ours is the exact one.
            assert np.abs(frames - steps[f"observation/{camera}"][::7]).mean() < 1.5


@needs_shared
@pytest.mark.parametrize("name", ["cr5_banana", "mt_opt_rlds"])
@pytest.mark.parametrize("size", [112, 224])
def test_our_resize_is_close_to_tensorflows_antialiased_one(name, size):
    [frame] = open_dataset(SHARED / "rlds" / name)[0].frames("image", [5])
    error = np.square(images.resize(frame, size) - tf.image.resize(frame, (size, size), antialias=True).numpy()).mean()
    print(f"{name} at {size}: {10 * np.log10(255**2 / error):.1f} dB")
    assert 10 * np.log10(255**2 / error) > 38
