"""The readers and the transport score, on data whose answer is known."""

import types

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from terra_jax import protocol, readers
from terra_jax.evaluation import macro_average
from tests.properties import quick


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
    donors, recipients = protocol.transport_pairs(episodes)
    assert (episodes[donors] != episodes[recipients]).all() and set(donors) == set(range(len(labels)))


def test_transport_tells_a_portable_latent_from_one_tied_to_its_scene():
    """In this world the increments are the actions, and the scene is an angle."""
    rng, episodes = np.random.default_rng(0), np.repeat(np.arange(12), 40)
    moves, angles = rng.normal(size=(480, 4, 1, 2)), rng.uniform(0, np.pi, 480)
    starts = np.stack([np.cos(angles), np.sin(angles)], 1)[:, None]
    held_out = protocol.HeldOut(np.cumsum(np.concatenate([starts[:, None], moves], 1), 1), moves[:, :, 0], episodes)
    reader = readers.Readers(moves, {"action": moves.reshape(480, -1)}, episodes)

    def quartiles(latents, decode):
        return list(protocol.transport_scores(held_out, types.SimpleNamespace(decode=decode), latents, reader).values())

    assert max(quartiles(moves, lambda starts, latents: latents)) < 1e-6
    tied = quartiles(moves - starts[:, None], lambda starts, latents: latents + starts[:, None])
    assert tied == sorted(tied) and tied[0] < 0.05 and tied[3] > 1


def test_each_action_dimension_is_scored_alone():
    rng, episodes = np.random.default_rng(0), np.repeat(np.arange(12), 20)
    actions = rng.normal(size=(240, 4, 3)) * [1, 1, 0]
    reader = readers.Readers(actions[..., 0], protocol.action_targets(actions), episodes)
    scores = protocol._reader_scores(reader, protocol.HeldOut(None, actions, episodes))
    assert (
        scores["action_nmse_dim0"] < 1e-3 and scores["action_nmse_dim1"] > 0.95 and scores["action_nmse_dim2"] is None
    )


def test_sources_count_equally():
    tables = [{"latent": {"a": 0.2, "b": None}}, {"latent": {"a": 0.6, "b": 0.5}}]
    assert macro_average(tables) == {"latent": {"a": pytest.approx(0.4), "b": 0.5}}
