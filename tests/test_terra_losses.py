"""Each term of TERRA against a float64 formula, and which parameters its gradient reaches."""

import dataclasses
import itertools

import jax
import numpy as np
import pytest
import scipy.fft
from scipy.spatial import distance

from terra_jax import evidence, tasks
from terra_jax.calibration import Batches, measure_effects, measure_sigma
from terra_jax.config import ModelConfig, RefineConfig
from terra_jax.losses import cosine_distance, squared_mmd
from terra_jax.model import Terra
from tests.helpers import assert_trees_equal
from visuomotor import UserError

BATCH = 8
MODEL = Terra(ModelConfig(16, 2, 1, 1, latent_tokens=2, latent_dim=3), cells=4, channels=6, dtype="float32")
EAT = tasks.Eat(MODEL, RefineConfig(queue_batches=3, descriptor_dim=10, mmd_dim=5), sources=2, batch_size=BATCH)
KEY = jax.random.key(7)
MODE = np.cos(np.pi * (np.arange(4) + 0.5) / 4)
TERMS = ("self", "effect", "relation", "distribution", "invariance")


def float64(tree):
    return jax.tree.map(lambda leaf: np.asarray(leaf, np.float64), tree)


def project_effect(state, raw):
    flat = np.stack([raw.sum(1), np.einsum("k,bksc->bsc", MODE, raw)], 1).reshape(len(raw), -1)
    return flat @ float64(state["descriptor"])


def mean_cosine_distance(left, right):
    return np.mean([distance.cosine(x.ravel(), y.ravel()) for x, y in zip(left, right, strict=True)])


def mmd(x, y, spread):
    def k(a, b):
        return np.mean([np.exp(-np.square(a - b).sum() / (m * spread)) for m in (1 / 8, 1 / 4, 1 / 2, 1, 2)])

    pairs = itertools.permutations(range(len(x)), 2)
    return np.mean([k(x[i], x[j]) + k(y[i], y[j]) - k(x[i], y[j]) - k(x[j], y[i]) for i, j in pairs])


@pytest.fixture(scope="module")
def case():
    rng = np.random.default_rng(0)
    params, state = jax.jit(EAT.init)(jax.random.key(0))
    params = jax.tree.map(lambda leaf: leaf + rng.normal(0, 0.2, leaf.shape), params)  # So that the EMA copy differs.
    clips = rng.normal(size=(3, BATCH, 5, 4, 6)).astype(np.float16)
    state["sigma"] = measure_sigma(batches := Batches(clips.__getitem__, len(clips)))
    state |= measure_effects(EAT, state, batches)
    state = tasks.push(state, 1, rng.normal(size=(BATCH, 2, 3)).astype(np.float32))
    batch = {
        "features": clips[0],
        "augmented": clips[1],
        "source": np.ones(BATCH, int),
        "episode": np.arange(BATCH) // 3,
    }
    return params, state, batch, clips


@pytest.fixture(scope="module")
def stepped(case):
    return jax.jit(EAT.terms)(*case[:3], KEY)


@pytest.fixture(scope="module")
def expected(case, stepped):
    """The terms in float64, from the networks' outputs and the step's own random choices."""
    params, state, batch, _ = case
    features, sigma = float64(batch["features"]), float(state["sigma"])
    encode, decode = jax.jit(MODEL.encode), jax.jit(MODEL.decode)

    def raw(starts, latents):
        return sigma * float64(decode(params["decoder"], starts, latents))

    def psi(increments):
        return (project_effect(state, increments) - state["mean"]) / (np.sqrt(float64(state["variance"])) + 1e-5)

    def sequence(increments):
        return increments.reshape(BATCH, -1) / sigma @ float64(state["mmd"])

    recipient_key, relation_key = jax.random.split(KEY)
    recipients = np.array(tasks.choose_recipients(batch["episode"], recipient_key))
    real, starts, latents = np.diff(features, axis=1), features[:, 0], encode(params["tokenizer"], features, sigma)
    transported = raw(starts[recipients], latents)
    (a, b), u, v = tasks.sample_pairs(stepped[1], 1, BATCH, 2, relation_key), starts[:2], starts[recipients[:2]]
    ema = jax.tree.map(lambda old, new: 0.99 * old + 0.01 * new, float64(state["ema"]), float64(params["tokenizer"]))
    targets = float64(encode(ema, features, sigma))
    return {
        "self": np.square((raw(starts, latents) - real) / sigma).mean(),
        "effect": mean_cosine_distance(psi(transported), psi(real)),
        "relation": mean_cosine_distance(psi(raw(u, a)) - psi(raw(u, b)), psi(raw(v, a)) - psi(raw(v, b))),
        "distribution": mmd(sequence(transported), sequence(real), float(state["spread"])),
        "invariance": mean_cosine_distance(float64(encode(params["tokenizer"], batch["augmented"], sigma)), targets),
        "ema": ema,
        "targets": targets,
    }


def test_evidence_is_the_endpoint_difference_and_the_first_dct_mode():
    features = np.random.default_rng(0).normal(size=(3, 5, 4, 6))
    net, dynamics = evidence.effect(evidence.increments(features)).swapaxes(0, 1)
    np.testing.assert_allclose(net, features[:, -1] - features[:, 0], atol=1e-5)
    np.testing.assert_allclose(dynamics, scipy.fft.dct(np.diff(features, axis=1), axis=1)[:, 1] / 2, atol=1e-5)


def test_the_tokenizer_sees_nothing_but_the_evidence(case):
    params, _, batch, _ = case
    features, encode = batch["features"].astype(np.float32), jax.jit(MODEL.encode)

    def with_mode(order):
        change = np.cumsum([0, *np.cos(np.pi * order * (np.arange(4) + 0.5) / 4)])[:, None, None] * features[:, :1]
        return np.abs(
            encode(params["tokenizer"], features + change, 1.0) - encode(params["tokenizer"], features, 1.0)
        ).max()

    assert min(with_mode(0), with_mode(1)) > 1e-2 and max(with_mode(2), with_mode(3)) < 1e-5


def test_calibration(case):
    _, state, _, clips = case
    raw = np.diff(float64(clips).reshape(-1, 5, 4, 6), axis=1)
    sigma = np.sqrt(np.square(raw).mean())
    spread = distance.pdist(raw.reshape(len(raw), -1) / sigma @ float64(state["mmd"]), "sqeuclidean").mean()
    np.testing.assert_allclose([state["sigma"], state["spread"]], [sigma, spread], rtol=1e-5)
    np.testing.assert_allclose(state["mean"], project_effect(state, raw).mean(0), atol=1e-5)
    np.testing.assert_allclose(state["variance"], project_effect(state, raw).var(0), rtol=1e-4)
    assert np.var(state["descriptor"]) == pytest.approx(1 / 10, rel=0.2)
    with pytest.raises(UserError, match="never change"):
        measure_sigma(Batches(lambda _: np.ones((2, 5, 4, 6), np.float16), 1))


@pytest.mark.parametrize("name", TERMS)
def test_term_equals_its_formula(stepped, expected, name):
    assert abs(expected[name]) > 1e-3
    assert stepped[0][name] == pytest.approx(expected[name], rel=1e-4, abs=1e-6)


def test_losses_weigh_the_terms_as_the_paper_does(case, expected):
    weighted = np.dot([expected[name] for name in TERMS], [1, 1, 0.5, 1, 1])
    assert jax.jit(EAT.loss)(*case[:3], KEY)[0] == pytest.approx(weighted, rel=1e-4)
    assert jax.jit(tasks.Reconstruction(MODEL).loss)(*case[:3], KEY)[0] == pytest.approx(expected["self"], rel=1e-4)
    ablated = dataclasses.replace(EAT, config=dataclasses.replace(EAT.config, invariance_weight=0))
    batch = {name: value for name, value in case[2].items() if name != "augmented"}
    assert jax.jit(ablated.loss)(*case[:2], batch, KEY)[0] == pytest.approx(weighted - expected["invariance"], rel=1e-4)


@pytest.mark.parametrize(
    ("name", "reached"),
    [
        ("self", {"tokenizer", "decoder"}),
        ("effect", {"tokenizer", "decoder"}),
        ("relation", {"decoder"}),
        ("distribution", {"decoder"}),
        ("invariance", {"tokenizer"}),
    ],
)
def test_gradient_reaches(case, name, reached):
    params, state, batch, _ = case
    grads = jax.jit(jax.grad(lambda *arguments: EAT.terms(*arguments)[0][name]))(params, state, batch, KEY)
    for network, tree in grads.items():
        for path, leaf in jax.tree.leaves_with_path(tree):
            # Some biases cancel: the keys' in the softmax, and the output's in L_rel's differences.
            if network not in reached or path[-1].key != "bias":
                assert np.any(leaf) == (network in reached), (network, path)


def test_the_ema_moves_first_and_its_latents_join_their_own_queue(case, stepped, expected):
    before, after = case[1], stepped[1]
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), after["ema"], expected["ema"])
    np.testing.assert_allclose(after["queue"][1, BATCH : 2 * BATCH], expected["targets"], atol=1e-5)
    assert after["queued_batches"].tolist() == [0, 2] and not after["queue"][0].any()
    frozen = ("sigma", "descriptor", "mean", "variance", "mmd", "spread")
    assert_trees_equal([after[name] for name in frozen], [before[name] for name in frozen])


def test_a_queue_yields_only_its_last_batches(case):
    state = case[1]
    for number in range(1, 6):
        values = 100.0 * number + np.arange(BATCH, dtype=np.float32)
        state = tasks.push(state, 0, np.broadcast_to(values[:, None, None], (BATCH, 2, 3)))
        a, b = (np.array(part[:, 0, 0]) for part in tasks.sample_pairs(state, 0, BATCH, 500, KEY))
        assert (a != b).all()
        assert (
            set(a) == set(b) == {100 * n + row for n in range(max(1, number - 2), number + 1) for row in range(BATCH)}
        )


def test_recipients_are_uniform_over_other_episodes():
    episodes = np.array([4, 4, 4, 9, 9, 2])
    draws = np.array(jax.vmap(tasks.choose_recipients, (None, 0))(episodes, jax.random.split(KEY, 3000)))
    assert (episodes[draws] != episodes).all()
    np.testing.assert_allclose(np.bincount(draws[:, 0])[3:] / 3000, 1 / 3, atol=0.03)


def test_a_batch_from_one_episode_transports_nothing(case):
    params, state, batch, _ = case
    terms, _ = jax.jit(EAT.terms)(params, state, batch | {"episode": np.zeros(BATCH, int)}, KEY)
    assert [name for name, value in terms.items() if value] == ["invariance", "self"]


def test_the_mmd_is_unbiased_and_the_cosine_is_safe_at_zero():
    x, y = np.random.default_rng(0).normal(size=(2, 2000, 8, 3))
    estimate = jax.vmap(squared_mmd, (0, 0, None))
    same = estimate(x, y, 6.0)
    assert abs(same.mean()) < 3 * same.std() / len(same) ** 0.5 and estimate(x + 1, y, 6.0).mean() > 0.1
    assert np.isfinite(jax.grad(cosine_distance)(np.zeros((2, 3)), np.zeros((2, 3)))).all()


def test_one_decoding_has_the_gradients_of_two():
    def decode(weights, start, latents):
        return jax.numpy.tanh(weights * latents + start)

    def written_twice(decode, weights, start, latents):
        return decode(weights, start, latents), decode(weights, start, jax.lax.stop_gradient(latents))

    def loss(weights, latents, twice):
        first, second = twice(decode, weights, start, latents)
        return (first**2 + 3 * second**3).sum()

    weights, start, latents = np.random.default_rng(0).normal(size=(3, 5)).astype(np.float32)
    ours, plain = (jax.grad(loss, (0, 1))(weights, latents, twice) for twice in (tasks._decode_twice, written_twice))
    np.testing.assert_allclose(ours, plain, rtol=1e-5)
