"""The shared layers against float64 formulas."""

import jax
import numpy as np
import pytest
from scipy import special

from tests.helpers import relative_error
from visuomotor.nn import attention
from visuomotor.nn.precision import matmul
from visuomotor.nn.transformer import BlockShape, Transformer


def reference(params, x, heads):
    def dense(p, x):
        return x @ p["kernel"] + p["bias"]

    def norm(p, x):
        return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-6) * p["scale"] + p["bias"]

    for p in (params["block_0"], params["block_1"]):
        q, k, v = (
            dense(p[name], norm(p["attention_norm"], x)).reshape(*x.shape[:2], heads, -1)
            for name in ("query", "key", "value")
        )
        weights = special.softmax(np.einsum("bqhd,bkhd->bhqk", q, k) / np.sqrt(q.shape[-1]), axis=-1)
        x = x + dense(p["out"], np.einsum("bhqk,bkhd->bqhd", weights, v).reshape(x.shape))
        hidden = dense(p["up"], norm(p["mlp_norm"], x))
        x = x + dense(p["down"], hidden * special.ndtr(hidden))
    return norm(params["norm"], x)


@pytest.mark.parametrize(
    ("backend", "dtype", "bound"), [("cpu", "float32", 1e-5), ("cpu", "bfloat16", 2e-2), ("gpu", "bfloat16", 2e-2)]
)
@pytest.mark.parametrize("outputs", [slice(None), slice(2, 5)])
def test_transformer(monkeypatch, backend, dtype, bound, outputs):
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    rng, model = np.random.default_rng(0), Transformer(2, BlockShape(heads=3, mlp_width=20), dtype)
    x = rng.normal(size=(2, 7, 12))
    shapes = jax.eval_shape(lambda: model.init(jax.random.key(0), x, outputs))["params"]
    params = jax.tree.map(lambda leaf: rng.normal(0, 0.4, leaf.shape), shapes)
    actual = jax.jit(lambda params: model.apply({"params": params}, x, outputs))(params)
    assert relative_error(actual, reference(params, x, 3)[:, outputs]) < bound


@pytest.mark.parametrize("backend", ["cpu", "gpu"])
def test_bfloat16_products_are_bfloat16_in_both_passes(monkeypatch, backend):
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    left, right, weights = np.random.default_rng(0).normal(size=(3, 2, 8, 8)).astype(np.float32)
    gradient = jax.grad(lambda left, right: (matmul(left, right, "bfloat16") * weights).sum(), (0, 1))
    for actual, expected in zip(gradient(left, right), (weights @ right.mT, left.mT @ weights), strict=True):
        assert relative_error(actual, expected) < 1e-2
    products = [line for line in jax.jit(gradient).lower(left, right).as_text().splitlines() if "dot_general" in line]
    assert len(products) == 2 and all("(tensor<2x8x8xbf16>, tensor<2x8x8xbf16>)" in line for line in products)


def test_the_token_that_evens_a_length_for_cudnn_changes_nothing():
    rng = np.random.default_rng(0)
    operands = [rng.normal(size=(2, tokens, 2, 8)).astype(np.float32) for tokens in (5, 7, 7)]
    expected = attention.attend(*operands, "float32")
    np.testing.assert_allclose(attention.evened(*operands, implementation="xla"), expected, atol=1e-5)
