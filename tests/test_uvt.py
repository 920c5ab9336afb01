"""UVT's plain functions against the paper's formulas in float64, and its comparison's statistics."""

import re
from pathlib import Path

import jax
import numpy as np
import pytest
import scipy.special
import scipy.stats

import uvt_jax
from uvt_jax import comparison, reproduction, vae
from uvt_jax.evaluation import smoothness
from visuomotor import UserError

KEY = jax.random.key(0)


def network(weights, x, last="output"):
    x = x.reshape(len(x), -1)
    for name in ("hidden_0", "hidden_1"):
        x = np.maximum(x @ weights[name]["kernel"] + weights[name]["bias"], 0) if name in weights else x
    return np.tensordot(x, weights[last]["kernel"], 1) + weights[last]["bias"]


@pytest.mark.parametrize(("chunk", "is_discrete"), [((8, 7), True), ((25, 14), False)])
def test_both_losses(chunk, is_discrete):
    rng, shapes = np.random.default_rng(0), jax.eval_shape(lambda: uvt_jax.init_vae(KEY, chunk, (4, 16), 6, 12))
    p = jax.tree.map(lambda leaf: rng.normal(0, 0.2, leaf.shape), shapes)
    actions, mask = rng.uniform(-1, 1, (5, *chunk)), rng.random((5, *chunk)) < 0.8
    dynamics = rng.integers(0, 16, (5, 4)) if is_discrete else rng.normal(size=(5, 4, 16))
    inputs = {"action": actions * mask, "dynamics": np.eye(16)[dynamics] if is_discrete else dynamics}
    experts = [(p[f"{name}_encoder"], x) for name, x in inputs.items()]
    precisions = [np.exp(one["log_weight"] - network(one, x, "log_variance")) for one, x in experts]
    mean, variance = np.average([network(*pair) for pair in experts], 0, precisions), 1 / sum(precisions)
    sample = mean + variance**0.5 * np.asarray(jax.random.normal(KEY, mean.shape))
    guess, decoded = network(p["dynamics_decoder"], sample), network(p["action_decoder"], sample)
    crossed = -(scipy.special.log_softmax(guess, -1) * inputs["dynamics"]).sum(-1)
    second = crossed if is_discrete else -scipy.stats.norm.logpdf(inputs["dynamics"], guess) - np.log(2 * np.pi) / 2
    kl = -scipy.stats.norm.entropy(mean, variance**0.5) + (np.log(2 * np.pi) + mean**2 + variance) / 2
    l1, padded = np.abs(decoded - actions)[mask].mean(), np.where(mask, actions, np.nan)

    loss, terms = jax.jit(uvt_jax.vae_loss)(p, padded, mask, dynamics, KEY)
    assert [loss, terms["kl"]] == pytest.approx([l1 + 0.5 * second.mean() + 0.01 * kl.mean(), kl.mean()], rel=1e-4)
    np.testing.assert_allclose(jax.jit(uvt_jax.encode)(p, padded, mask, dynamics), mean, atol=1e-5)
    for norm, power in (("l2", 2), ("l1", 1)):
        loss, _ = jax.jit(uvt_jax.policy_loss, static_argnames="norm")(
            p["action_decoder"], sample, mean, padded, mask, norm=norm
        )
        assert loss == pytest.approx((np.abs(sample - mean) ** power).mean() + 0.5 * l1, rel=1e-4)


def test_the_released_size_and_start():
    params = jax.jit(lambda: uvt_jax.init_vae(KEY, (8, 7), (4, 16)))()
    assert round(sum(leaf.size for leaf in jax.tree.leaves(params)), -3) == 309_000
    _, variance = jax.jit(vae.posterior)(params, np.zeros((1, 8, 7)), np.ones((1, 8, 7), bool), np.zeros((1, 4), int))
    assert variance.mean() / np.exp(-2) == pytest.approx(0.95, abs=0.02)  # The action expert's share of the precision.


def test_the_manuals_own_policy_learns():
    [example] = re.findall(
        r"```python\n(.*?)```", (Path(__file__).parents[1] / "docs" / "uvt.md").read_text(), re.DOTALL
    )
    exec(example, scope := {})
    assert all(np.abs(leaf).max() > 0 for leaf in jax.tree.leaves(scope["gradients"]))


def test_smoothness_counts_only_real_steps():
    chunk, mask = np.array([0, 1, 0.5, 0.25, 9])[None, :, None], (np.arange(5) < 4)[None, :, None]
    assert smoothness(chunk, mask) == pytest.approx({"total_variation": 1.75 / 3, "direction_changes": 0.5})


def test_a_paired_interval_is_scipys_bootstrap_and_widens_when_seeds_disagree():
    differences = np.random.default_rng(0).choice([-1, 0, 1], (1, 200), p=[0.1, 0.7, 0.2])
    mean, interval = comparison.paired_gain(differences)
    theirs = scipy.stats.bootstrap(differences, np.mean, method="percentile", rng=np.random.default_rng(0))
    assert [mean, *interval] == pytest.approx([differences.mean(), *theirs.confidence_interval], abs=0.011)
    assert comparison.paired_gain(np.repeat([[1], [1], [-1]], 100, axis=1))[1] == [-1, 1]


def test_rows_differ_only_in_what_defines_them(tmp_path):
    tokenizers, policies = reproduction.configs("flow", reproduction.Budget(), 2, tmp_path, {"batch_size": "8"})
    assert {(one.seed, one.batch_size, one.head, one.backbone, one.optimizer) for one in policies.values()} == {
        (2, 8, (first := policies["actions", "success"]).head, first.backbone, first.optimizer)
    }
    assert first.head.kind == "flow" and policies["uvt", "success_early"].steps * 10 == first.steps
    assert [one.data.stride * (one.FRAMES - 1) for one in tokenizers.values()] == [first.horizon] * 2
    with pytest.raises(UserError, match=r"sets 'target\.kind' itself"):
        reproduction.configs("flow", reproduction.Budget(), 0, tmp_path, {"target.kind": "uvt"})
