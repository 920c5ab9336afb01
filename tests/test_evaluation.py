"""The readers and the protocol's scores, on data whose answer is known."""

import types

import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

from terra_jax import aggregate, findings, metrics, protocol, readers, transport
from terra_jax.scoring import probe_picks
from tests.helpers import moving_square, write_video
from tests.properties import quick
from visuomotor.data import distractor
from visuomotor.data.sampling import ClipPool
from visuomotor.data.usable import Windows


def direct_ridge(x, y, weight):
    centred = x - x.mean(0)
    w = np.linalg.solve(centred.T @ centred + weight * np.eye(x.shape[1]), centred.T @ (y - y.mean(0)))
    return lambda new: (new - x.mean(0)) @ w + y.mean(0)


@pytest.mark.parametrize("dim", [8, 150], ids=["tall", "wide"])
def test_ridge_equals_refitting_for_every_weight_and_fold(dim):
    rng = np.random.default_rng(0)
    episodes, (x, new) = np.repeat(np.arange(10), 9), 3 + rng.normal(size=(2, 90, dim))
    signal = x[:, :4] @ rng.normal(size=(4, 2))
    targets = {f"noise {noise}": signal + noise * rng.normal(size=(90, 2)) for noise in (0.01, 2, 100)}
    fitted, chosen = readers.fit_ridge(x, targets, episodes), set()
    for name, y in targets.items():

        def error(weight, y=y):
            folds = [episodes % 5 == fold for fold in range(5)]
            return sum(np.square(direct_ridge(x[~out], y[~out], weight)(x[out]) - y[out]).sum() for out in folds)

        chosen.add(best := min(readers.RIDGE_WEIGHTS, key=error))
        np.testing.assert_allclose(fitted[name](new), direct_ridge(x, y, best)(new), rtol=1e-6, atol=1e-6)
    assert len(chosen) > 1


@pytest.mark.parametrize("shape", [(60, 12), (12, 60)])
def test_pca_equals_the_svd(shape):
    x = np.random.default_rng(0).normal(size=shape) * np.geomspace(5, 0.2, shape[1])
    u, s, _ = np.linalg.svd(x - x.mean(0), full_matrices=False)
    np.testing.assert_allclose(np.abs(readers.fit_pca(x, 5)(x)), np.abs(u * s)[:, :5], atol=1e-3)


def test_a_reader_gains_nothing_from_recognising_episodes():
    rng, episodes = np.random.default_rng(0), np.repeat(np.arange(30), 10)
    identity, per_episode = np.eye(30)[episodes], rng.normal(size=(30, 4))[episodes]
    assert readers.Readers(identity, {"a": per_episode}, episodes).scores()["a_nmse"] > 0.99
    assert readers.Readers(per_episode * 1e-3, {"a": per_episode}, episodes).scores()["a_nmse"] < 1e-3
    collapsed = readers.Readers(np.ones((300, 4), np.float32), {"a": per_episode, "b": identity * 0}, episodes).scores()
    assert collapsed["a_nmse"] == pytest.approx(1, abs=0.2) and collapsed["b_nmse"] is None


def test_the_five_targets():
    targets = protocol.action_targets(np.arange(12.0).reshape(1, 12, 1))
    assert [targets[name].tolist() for name in ("net", "first", "seq")] == [[[66]], [[0]], [[3, 12, 21, 30]]]
    assert targets["action"].tolist() == [list(range(12))]
    assert targets["profile"].item() == pytest.approx(np.dot([3, 12, 21, 30], [0.924, 0.383, -0.383, -0.924]), rel=1e-3)


@quick
@given(st.lists(st.integers(0, 5), min_size=2).filter(lambda labels: len(set(labels)) > 1))
def test_a_recipient_is_never_from_the_donors_episode(labels):
    episodes = np.array(labels)
    donors, recipients = transport.transport_pairs(episodes)
    assert (episodes[donors] != episodes[recipients]).all() and set(donors) == set(range(len(labels)))


def test_transport_tells_a_portable_latent_from_one_tied_to_its_scene():
    """In this world the increments are the actions, and the scene is an angle."""
    rng, episodes = np.random.default_rng(0), np.repeat(np.arange(12), 40)
    moves, angles = rng.normal(size=(480, 4, 1, 2)), rng.uniform(0, np.pi, 480)
    starts = np.stack([np.cos(angles), np.sin(angles)], 1)[:, None]
    reader, describe = (
        readers.Readers(moves, {"action": moves.reshape(480, -1)}, episodes),
        transport.fit_descriptor(moves),
    )

    def scores(latents, decode):
        return list(transport.transport_scores(starts, episodes, decode, latents, reader, describe).values())

    assert max(scores(moves, lambda starts, latents: latents)) < 1e-6
    *tied, sensitivity = scores(moves - starts[:, None], lambda starts, latents: latents + starts[:, None])
    assert tied == sorted(tied) and tied[0] < 0.05 and tied[3] > 1 and sensitivity > 0.5


def test_reconstruction_is_beside_copying_the_frame_and_a_shuffled_latent():
    features, episodes = np.random.default_rng(0).normal(size=(600, 2, 4, 8)), np.arange(600) // 20
    changes = np.diff(features, axis=1).astype(np.float32)

    def scores(decode):
        return list(transport.reconstruction_scores(features, episodes, decode, changes).values())

    assert scores(lambda starts, latents: latents) == pytest.approx([0, 2], abs=0.05)
    assert scores(lambda starts, latents: 0 * latents) == [1, 1]


def held_out(actions, episodes):
    return protocol.HeldOut(actions, episodes, actions[::2], np.arange(0, len(actions), 2))


def test_each_action_dimension_is_scored_alone():
    rng, episodes = np.random.default_rng(0), np.repeat(np.arange(12), 20)
    actions = rng.normal(size=(240, 4, 3)) * [1, 1, 0]
    scores = held_out(actions, episodes).scores(actions[..., 0])
    assert (
        scores["action_nmse_dim0"] < 1e-3 and scores["action_nmse_dim1"] > 0.95 and scores["action_nmse_dim2"] is None
    )


def test_the_nuisance_drop_is_the_share_of_the_explained_variance_that_is_lost():
    """The reader can tell half of the action. Shrinking its input by a costs a^2 of that."""
    rng, episodes = np.random.default_rng(0), np.repeat(np.arange(30), 100)
    actions = rng.normal(size=(3000, 4, 2))
    seen = actions[..., 0]
    scores = held_out(actions, episodes).scores(seen, [seen[::2] * (1 - level / 2) for level in metrics.SEVERITIES])
    assert scores["distracted_net_nmse_0"] == pytest.approx(0.5, abs=0.03)
    assert scores["nuisance_drop"] == pytest.approx(0.25, abs=0.02)
    assert held_out(actions, episodes).scores(np.ones((3000, 1)), [np.ones((1500, 1))] * 4)["nuisance_drop"] is None


def test_effective_rank_and_code_usage():
    axes = np.linalg.qr(np.random.default_rng(0).normal(size=(50, 4)))[0]
    axes = np.linalg.qr(axes - axes.mean(0))[0]
    assert metrics.effective_rank(7 + axes * [1, 1, 1, 0]) == pytest.approx(3)
    assert metrics.effective_rank(axes * [2, 1, 1, 0]) == pytest.approx(2**1.5)
    assert metrics.effective_rank(np.full((9, 4), 0.1)) == 0
    assert metrics.code_scores(np.tile([0, 1, 2, 3], (9, 1)), 8) == {"codes_used": 0.5, "code_perplexity": 1}
    assert metrics.code_scores(np.arange(16).reshape(4, 4).T, 16)["code_perplexity"] == pytest.approx(4)


def test_sources_count_equally():
    tables = [{"latent": {"a": 0.2, "b": None}}, {"latent": {"a": 0.6, "b": 0.5}}]
    assert aggregate.macro_average(tables) == {"latent": {"a": pytest.approx(0.4), "b": 0.5}}
    assert aggregate.intervals(tables[:1]) == {}


def test_the_average_nuisance_drop_is_that_of_the_averages():
    names = "distracted_net_nmse_0", "distracted_net_nmse_100", "nuisance_drop"
    tables = [{"x": dict(zip(names, row, strict=True))} for row in [(0.2, 0.4, 0.25), (0.99, 1.09, 10)]]
    assert aggregate.macro_average(tables)["x"]["nuisance_drop"] == pytest.approx(0.15 / 0.405)


def test_intervals_are_scipys_percentile_bootstrap_and_gains_are_paired():
    values = np.random.default_rng(0).uniform(0.4, 1, 29)
    tables = [{"x": {"a": value}, "y": {"a": value + 0.01}} for value in values]
    expected = scipy.stats.bootstrap([values], np.mean, method="percentile", rng=0).confidence_interval
    assert aggregate.intervals(tables)["x"]["a"] == pytest.approx(list(expected), abs=0.005)
    assert aggregate.gain_interval(tables, "x", "y", "a") == pytest.approx([0.01, 0.01])


def test_pooling_averages_neighbouring_cells():
    features = np.random.default_rng(0).normal(size=(3, 2, 8, 8, 5)).astype(np.float32)
    expected = features.reshape(3, 2, 4, 2, 4, 2, 5).mean((3, 5)).reshape(3, 2, 16, 5)
    np.testing.assert_allclose(protocol.pooled(features.reshape(3, 2, 64, 5), 4), expected, atol=1e-6)


@quick
@given(st.lists(st.integers(1, 40), min_size=1, max_size=8), st.integers(1, 13), st.integers(0, 80), st.integers(0, 3))
def test_probes_are_distinct_whole_clips_of_their_anchors_episodes(counts, span, most, skipped):
    counts = np.array(counts)
    windows = Windows(np.full(len(counts), skipped), skipped + counts + span)
    source = types.SimpleNamespace(span=span, windows=windows, clip_counts=counts)
    picks = ClipPool(0, source, np.arange(len(counts))).spread(50)
    probes, anchors = probe_picks(source, picks, most)
    assert (
        (probes.episode == picks.episode[anchors]).all()
        and bool(most) == bool(len(anchors))
        and len(anchors) < most + 4
    )
    assert ((skipped <= probes.start) & (probes.start + span < windows.stop[probes.episode])).all()
    assert len(set(zip(probes.episode, probes.start, strict=True))) == len(anchors)


@quick
@given(st.integers(0, 2**64 - 1), st.integers(0, 10**6))
def test_the_distractor_is_a_64_pixel_patch_that_moves_along_the_border(seed, step):
    film, frame = np.full((3, 64, 64, 3), 200, np.uint8), np.zeros((224, 224, 3), np.uint8)
    corners = []
    for moment in (step, step + 1):
        covered = np.argwhere(distractor.distract(film, 1.0, frame, seed, moment)[..., 0] == 200)
        assert len(covered) == 64 * 64 and (np.ptp(covered, axis=0) == 63).all() and {0, 160} & set(covered[0])
        corners.append(covered[0])
    assert 3 <= np.abs(corners[1] - corners[0]).sum() <= 9 and not frame.any()
    assert distractor.distract(film, 0.25, frame, seed, step).max() == 50
    assert (distractor.distract(film, 1.0, frame[:112, :112], seed, step) > 0).sum() == 32 * 32 * 3


def test_the_distractor_shows_moving_footage(tmp_path):
    own = write_video(tmp_path / "own.mp4", moving_square(0)["observation"]["image"])
    for film in (distractor.load_film(), distractor.load_film(str(own))):
        assert film.shape[1:] == (64, 64, 3) and np.abs(np.diff(film.astype(int), axis=0)).mean() > 1


def test_a_gain_whose_interval_holds_zero_is_not_called_one():
    def verdict(gains):
        tables = [{"pca": {"a": 0.5}, "x": {"a": 0.5 - gain}} for gain in gains]
        scored = {"rows": aggregate.macro_average(tables), "sources": [{"rows": table} for table in tables]}
        return findings.answers(scored, [("Lower", "x", "pca", "a")])[0].split()[1]

    assert [verdict(gains) for gains in ([0.1, 0.2, 0.1], [0.3, -0.1, 0.1], [-0.1, -0.2])] == ["yes", "unclear", "no"]
