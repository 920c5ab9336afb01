"""The three quantisers against their formulas, and the revival of dead entries."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial import distance

from terra_jax.baselines.config import CodebookConfig
from terra_jax.baselines.quantizer import Quantizer, fsq_levels
from tests.properties import quick

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
BOOK, X, WEIGHTS = (RNG.normal(size=shape).astype(np.float32) for shape in [(8, 5), (6, 4, 5), (6, 4, 5)])
CODES = distance.cdist(X.reshape(-1, 5), BOOK).argmin(1).reshape(6, 4)


def test_vq_passes_the_gradient_straight_through_and_commits_by_a_quarter():
    def loss(book, x):
        latents, penalty, codes = Quantizer(CodebookConfig("vq", 8, 5)).quantize(book, x, KEY)
        return (latents * WEIGHTS).sum() + penalty, (latents, penalty, codes)

    (by_book, by_x), (latents, penalty, codes) = jax.jit(jax.grad(loss, (0, 1), has_aux=True))(BOOK, X)
    error, pulls = np.float64(X - BOOK[CODES]), np.zeros((8, 5))
    np.add.at(pulls, CODES, -2 * error / error.size)
    np.testing.assert_array_equal(codes, CODES)
    np.testing.assert_allclose(latents, BOOK[CODES], atol=1e-6)
    np.testing.assert_allclose(penalty, 1.25 * np.square(error).mean(), rtol=1e-5)
    np.testing.assert_allclose(by_x, WEIGHTS + 0.5 * error / error.size, atol=1e-6)
    np.testing.assert_allclose(by_book, pulls, atol=1e-6)


def test_nsvq_adds_noise_as_long_as_the_error_and_trains_the_entries_through_it():
    quantize = jax.jit(Quantizer(CodebookConfig("nsvq", 8, 5)).quantize)
    latents, penalty, _ = quantize(BOOK, X, KEY)
    np.testing.assert_allclose(*(np.linalg.norm(X - y, axis=-1) for y in (latents, BOOK[CODES])), rtol=1e-5)
    assert penalty == 0 and not np.allclose(latents, BOOK[CODES], atol=0.1)
    gradient = jax.jit(jax.grad(lambda book, x: jnp.square(quantize(book, x, KEY).latents - x).sum()))
    assert set(np.flatnonzero(np.abs(gradient(BOOK, X)).sum(1))) == set(CODES.ravel())
    assert np.isfinite(gradient(BOOK, BOOK[CODES])).all()


def test_fsq_rounds_each_bounded_coordinate():
    quantizer = Quantizer(CodebookConfig("fsq", 12))
    latents, _, codes = quantizer.quantize(quantizer.codebook(*quantizer.init(KEY)), X[..., :2], KEY)
    bins = np.floor((np.tanh(X[..., :2]) + 1) / 2 * [4, 3])
    np.testing.assert_allclose(latents, (2 * bins + 1) / [4, 3] - 1, atol=1e-6)
    np.testing.assert_array_equal(codes, bins @ [3, 1])


@quick
@given(st.integers(2, 2**16))
def test_fsq_levels_multiply_to_the_codebooks_size(entries):
    assert math.prod(fsq_levels(entries)) == entries


def test_entries_that_lie_close_together_are_told_apart():
    codes = Quantizer(CodebookConfig("vq", 8, 5)).codes(100 + BOOK / 100, 100 + X / 100)
    assert (codes == CODES).mean() > 0.95


@pytest.mark.parametrize(("age", "revive", "moves"), [(9, 1, 1), (10, 1, 0), (199, 1, 1), (49_999, 1, 1), (9, 0, 0)])
def test_dead_entries_move_onto_the_batch_however_late(age, revive, moves):
    quantizer, codes = Quantizer(CodebookConfig("vq", 8, 5, bool(revive))), np.arange(24).reshape(6, 4) % 3
    state = quantizer.init(KEY)[1] | {"age": jnp.array(age), "usage": jnp.zeros(8).at[7].set(5)}
    after = np.asarray(quantizer.codebook(BOOK, quantizer.counted(BOOK, state, X, codes, KEY)))
    np.testing.assert_array_equal(after[[0, 1, 2, 7]], BOOK[[0, 1, 2, 7]])
    gaps = distance.cdist(after[3:7], X.reshape(-1, 5))
    assert (gaps.min(1) < 1e-5).tolist() == [bool(moves)] * 4 and (not moves or len(set(gaps.argmin(1))) == 4)


def test_four_constant_codes_have_a_perplexity_of_one():
    metrics = Quantizer(CodebookConfig("vq", 8, 5)).metrics(np.tile([0, 1, 2, 3], (6, 1)))
    assert jax.tree.map(float, metrics) == {"codes_used": 0.5, "code_perplexity": 1}
