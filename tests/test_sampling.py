"""Batches, splits and action statistics."""

import itertools
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import moving_square, write_squares
from tests.properties import quick
from visuomotor import UserError, clip_batches, open_dataset, write_rlds
from visuomotor.data import images, usable
from visuomotor.data.clips import ClipSource
from visuomotor.data.dataset import Dataset, Shards
from visuomotor.data.mixture import block_counts
from visuomotor.data.normalization import action_range
from visuomotor.data.sampling import ClipSampler, clip_pools, scramble, shuffled
from visuomotor.data.splits import split_episodes, subset


class MadeUpIndex(dict):
    def names(self, group):
        return []


def source_of(lengths, first_id=0, reserved=0, stride=3):
    """A source with an index and no shards. Its last `reserved` episodes are in a split named `val`."""
    numbers = np.arange(len(lengths))
    index = {"length": np.array(lengths), "id": scramble(numbers.astype(np.uint64) + first_id)}
    index["shard"] = (numbers >= len(lengths) - reserved).astype(int)
    return ClipSource(
        Dataset("made_up", "rlds", None, None, MadeUpIndex(index), Shards(None, [], ["train", "val"])), stride
    )


def pools_of(*length_lists):
    sources = [source_of(lengths) for lengths in length_lists]
    return clip_pools(sources, [np.arange(len(lengths)) for lengths in length_lists])


@quick
@given(st.integers(1, 3000), st.integers(0, 2**31), st.integers(0, 10**9))
def test_every_epoch_is_a_permutation(size, seed, epoch):
    assert sorted(shuffled(epoch * size + np.arange(size), size, seed)) == list(range(size))


def test_the_shuffle_is_uniform_and_differs_by_epoch_and_seed():
    epochs = shuffled(np.arange(50 * 4000), 50, 0).reshape(4000, 50)
    counts = np.stack([np.bincount(column, minlength=50) for column in epochs.T])
    assert 0.85 < (np.square(counts - 80) / 80).sum() / 49**2 < 1.2  # Chi-square over its degrees of freedom.
    assert abs(np.corrcoef(epochs[:, 0], epochs[:, 1])[0, 1]) < 0.07
    assert not np.array_equal(epochs[0], shuffled(np.arange(50), 50, 1))


@quick
@given(st.lists(st.integers(0, 40), max_size=8), st.integers(1, 9), st.integers(0, 99))
def test_an_epoch_has_each_clip_once_and_none_leaves_its_episode(lengths, batch_size, seed):
    lengths = [*lengths, 13]
    expected = [(episode, start) for episode, length in enumerate(lengths) for start in range(length - 12)]
    sampler = ClipSampler(pools_of(lengths), [1], batch_size, seed)
    drawn = [pair for n in range(len(expected) // batch_size + 1) for pair in zip(*sampler(n)[1:], strict=True)]
    assert sorted(drawn[: len(expected)]) == expected


@quick
@given(st.lists(st.integers(1, 10**8), min_size=1, max_size=40))
def test_a_block_has_every_source_in_proportion(sizes):
    shares = np.array(sizes) / sum(sizes)
    counts = block_counts(shares)
    assert counts.min() >= 1
    np.testing.assert_allclose(counts / counts.sum(), shares, rtol=1 / 16, atol=2e-6)


@pytest.mark.parametrize("one_source", [False, True])
def test_mixtures_have_exact_shares_and_repeat_no_clip_within_an_epoch(one_source):
    sampler = ClipSampler(pools_of([3012] * 3, [3012]), [768, 256], batch_size=4, seed=1, one_source=one_source)
    batches = np.array([sampler(n) for n in range(2048)])
    draws = batches[:, 0, 0] if one_source else batches[:, 0]
    assert (draws.reshape(-1, 1024).sum(1) == 256).all()
    assert len(np.unique(batches.swapaxes(1, 2).reshape(-1, 3), axis=0)) == 8192
    assert (np.ptp(batches[:, 0], axis=1) == 0).all() == one_source


def test_batches_depend_only_on_seed_and_number(squares):
    dataset = open_dataset(squares)
    whole = list(itertools.islice(clip_batches(dataset, 4, size=32, workers=1), 6))
    resumed = list(itertools.islice(clip_batches(dataset, 4, size=32, workers=3, start=4), 2))
    np.testing.assert_equal(resumed, whole[4:])
    for frames, actions, number, start in zip(*whole[0].values(), strict=True):
        np.testing.assert_array_equal(frames, dataset[number].frames("image", start + 3 * np.arange(5)))
        np.testing.assert_array_equal(actions, moving_square(number)["action"][start : start + 12])


@quick
@given(st.integers(5, 60), st.floats(0, 0.99), st.integers(0, 5), st.integers(0, 3))
def test_a_split_is_a_partition_with_enough_on_each_side(count, fraction, fold, reserved):
    [split] = split_episodes([source_of([20] * count, reserved=reserved)], fraction, fold)
    assert sorted([*split.train, *split.held_out]) == list(range(count))
    assert len(split.train) >= 2 and len(split.held_out) >= 3
    assert split.train.max() < count - reserved


def test_folds_are_disjoint_and_stay_put_when_data_is_added():
    folds = [split_episodes([source_of([20] * 400)], 0.25, fold)[0].held_out for fold in range(4)]
    assert sorted(np.concatenate(folds)) == list(range(400)) and min(map(len, folds)) > 70
    [larger] = split_episodes([source_of([20] * 900)], 0.25, 0)
    np.testing.assert_array_equal(larger.held_out[larger.held_out < 400], folds[0])


def test_an_episode_already_trained_on_is_never_held_out():
    source = source_of([20] * 40)
    [split] = split_episodes([source], 0.5, 0, trained_before=source.dataset.ids[:25])
    assert split.held_out.min() >= 25
    with pytest.raises(UserError, match="init_from, or the tokenizer, trained on 38"):
        split_episodes([source], 0.5, 0, trained_before=source.dataset.ids[:38])


def test_copies_of_an_episode_cannot_be_on_both_sides(tmp_path):
    folder = write_squares(tmp_path / "data", [*range(8), 0, 1], per_shard=10)
    shard = next(folder.glob("*.tfrecord*"))
    shutil.copy(shard, folder / shard.name.replace("train", "val"))
    other = write_squares(tmp_path / "other", range(6, 14))
    first, second = split_episodes([ClipSource(open_dataset(path)) for path in (folder, other)], 0.25, 0)
    assert sorted([*first.train, *first.held_out]) == list(range(8))
    assert sorted([*second.train, *second.held_out]) == list(range(2, 8))


def test_action_statistics_come_from_training_episodes_and_suit_odd_dimensions(tmp_path):
    rng = np.random.default_rng(0)
    actions = np.stack([rng.normal(size=1000), np.full(1000, 7.0), np.zeros(1000)], axis=1).astype(np.float32)
    actions[[3, 4], 2] = -0.5, 0.5
    dataset = open_dataset(write_rlds(tmp_path / "data", [{"action": actions}, {"action": actions * 100}]))
    scale = action_range(ClipSource(dataset), np.array([0]))
    np.testing.assert_allclose([scale.low[0], scale.high[0]], np.percentile(actions[:, 0], [1, 99]), rtol=1e-6)
    normalized = scale.normalize(actions)
    assert np.abs(normalized).max() == 1 and not normalized[:, 1].any()
    np.testing.assert_array_equal(normalized[:, 2], 2 * actions[:, 2])
    inside = np.abs(normalized[:, 0]) < 1
    np.testing.assert_allclose(scale.denormalize(normalized)[inside], actions[inside], atol=1e-6)


@quick
@given(st.lists(st.integers(0, 400), max_size=12), st.integers(0, 3), st.integers(0, 99))
def test_streamed_quantiles_are_exact(tmp_path_factory, monkeypatch, lengths, skipped, seed):
    monkeypatch.setattr(usable, "_STEPS_PER_PASS", 64)
    rng = np.random.default_rng(seed)
    actions = [np.c_[rng.normal(size=n), rng.integers(0, 4, n)].astype(np.float32) for n in [50, *lengths]]
    train = np.flatnonzero(np.r_[True, rng.random(len(lengths)) < 0.7])
    path = write_rlds(tmp_path_factory.mktemp("quantiles"), [{"action": action} for action in actions])
    expected = np.quantile(np.concatenate([actions[n][skipped:] for n in train], dtype=float), [0.01, 0.99], axis=0)
    np.testing.assert_allclose(action_range(ClipSource(open_dataset(path, skip_first=skipped)), train), expected, 1e-12)


def test_a_subset_has_its_clips_by_share_and_grows_by_adding_episodes():
    sources = [source_of([22] * count, first_id=10**6 * n) for n, count in enumerate([4000, 4000, 50])]
    splits, shares = split_episodes(sources, 0.1, 0), np.array([0.6, 0.2, 0.2])
    small, large, reseeded = (subset(sources, splits, shares, *pair) for pair in [(8000, 0), (20_000, 0), (8000, 1)])
    spare = 800 - len(splits[2].train)  # The third has too few for its share, and gives all that it has.
    assert [len(split.train) for split in small] == pytest.approx([spare * 0.75, spare * 0.25, 800 - spare], abs=1)
    for few, many, whole in zip(small, large, splits, strict=True):
        assert set(few.train) <= set(many.train) <= set(whole.train) and set(few.held_out) <= set(whole.held_out)
    assert len(set(small[0].train) & set(reseeded[0].train)) < 0.3 * len(small[0].train)


def test_a_source_too_small_to_score_still_trains_beside_another(caplog):
    _, small = split_episodes([source_of([20] * 9), source_of([20] * 4, first_id=99, reserved=1)], 0.25, 0)
    assert (small.train.tolist(), small.held_out.tolist()) == ([0, 1, 2], [])
    assert "trained on, and not scored" in caplog.text


def test_an_action_that_is_not_finite_is_located(tmp_path):
    episodes = [moving_square(seed) for seed in range(3)]
    episodes[2]["action"][5, 1] = np.nan
    with pytest.raises(UserError, match="step 5 of episode 2"):
        action_range(ClipSource(open_dataset(path := write_rlds(tmp_path / "data", episodes))), np.array([0]))
    assert ClipSource(open_dataset(path, skip_damaged=True)).clip_counts.tolist() == [12, 12, 0]


@pytest.mark.parametrize("cache_bytes", [2**17, 2**29])
def test_kept_images_change_no_batch_and_save_decoding(squares, cache_bytes, monkeypatch):
    def batches(capacity):
        decoded = []
        with monkeypatch.context() as patch:
            patch.setattr(images, "decode", lambda *given, decode=images.decode: decoded.append(1) or decode(*given))
            loader = clip_batches(open_dataset(squares), 16, size=16, cache_bytes=capacity, workers=1)
            return list(itertools.islice(loader, 20)), len(decoded)

    (plain, all_frames), (kept, some_frames) = batches(0), batches(cache_bytes)
    np.testing.assert_equal(kept, plain)
    assert all_frames >= 1600 and some_frames < 0.8 * all_frames
