"""Heads, targets and LoRA as pure functions, against formulas in float64."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.special
import scipy.stats
from flax.traverse_util import flatten_dict, unflatten_dict

from tests.helpers import relative_error
from visuomotor.backbones.pretrained import known_vlm
from visuomotor.config import ComputeConfig, MeshConfig
from visuomotor.nn import flow, lora
from visuomotor.nn.trees import joined
from visuomotor.policy import heads
from visuomotor.policy.config import BackboneConfig, HeadConfig, PolicyConfig, Sizes
from visuomotor.policy.labels import find_target
from visuomotor.policy.model import build_model
from visuomotor.train.mesh import make_mesh
from visuomotor.train.step import TrainState, make_init, make_step

KEY = jax.random.key(0)
LABELS = {"actions": (), "aux_codes": ((4,), 5), "aux_latent": ((4, 3),), "terra": ((4, 3),), "uvt": ((6,), 0, 8)}


def tiny(head, target, vlm=False, compute=ComputeConfig(), **backbone):  # noqa: B008
    backbone = BackboneConfig(queries=2, lora_rank=2, text_tokens=4, width=8, layers=1, heads=2, **backbone)
    config = PolicyConfig(batch_size=4, backbone=backbone, head=HeadConfig(head, 8, 1 + vlm, 2, 3), compute=compute)
    config = dataclasses.replace(config, dtype="float32")
    sizes = Sizes(3, 2, 2, 2, (64, 64, 3) if vlm else (4, 5), 8, *LABELS[target])
    return build_model(config, sizes, find_target(target).model, known_vlm("random")[1] if vlm else None), config


def random_like(shapes, seed=0):
    """Weights too, so that no gate that starts at zero hides a fault."""
    rng = np.random.default_rng(seed)
    draw = {"f": lambda size: rng.normal(0, 0.4, size), "b": lambda size: rng.random(size) < 0.7}
    return jax.tree.map(
        lambda x: np.array(draw.get(np.dtype(x.dtype).kind, lambda size: rng.integers(0, 5, size))(x.shape), x.dtype),
        shapes,
    )


def example(model, config):
    params, state = random_like(jax.eval_shape(model.init, KEY))
    state = jax.tree.map_with_path(lambda path, x: 1 + abs(x) if path[-1].key == "spread" else x, state)
    batch = random_like(model.outline(config).batch, 1)
    batch["filmed"][:] = True, False
    if model.has_vlm:
        batch["text"][:] = 7, 256, -1, 9, 10, 11, -1, -1  # The second camera's place is padding.
    return params, state, batch


@pytest.mark.parametrize(
    ("head", "target"),
    [("regression", "aux_codes"), ("regression", "terra"), ("flow", "aux_latent"), ("flow", "terra"), ("flow", "uvt")],
)
def test_only_what_is_real_reaches_the_loss(head, target):
    model, config = tiny(head, target)
    (params, state, batch), loss = (
        example(model, config),
        jax.jit(lambda p, s, b: model.loss(p, s, model.weighed(b), KEY)[0]),
    )
    before, padded = loss(params, state, batch), jax.tree.map(np.copy, batch)
    padded["actions"][~batch["action_mask"]], padded["cameras"][:, 1] = np.nan, 9
    if target != "uvt" and (head, target) != ("flow", "terra"):  # There the chunk is denoised beside it.
        padded["label"][~batch["label_mask"]] = 3
    assert np.isfinite(before) and loss(params, state, padded) == before
    for name in ("actions", "cameras", "state", "text", "label"):
        assert loss(params, state, batch | {name: np.roll(batch[name], 1, axis=0)}) != before, name


def test_microbatches_with_uneven_masks_give_the_whole_batchs_step(monkeypatch):
    model, config = tiny("regression", "aux_codes")
    params, state, batch = example(model, config)
    batch["action_mask"][::2, 1:], batch["label_mask"][:] = False, (False, True, False, True)
    monkeypatch.setattr(jax.random, "normal", lambda key, shape, *_: jnp.zeros(shape))  # Each part draws its own noise.
    abstract, steps = make_init(model, sgd := optax.sgd(1.0), make_mesh(MeshConfig(), 4))[1], []
    for parts in (1, 2):
        steps.append(
            make_step(model, sgd, abstract, parts)(TrainState(np.int32(0), params, state, sgd.init(params)), batch, KEY)
        )
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=2e-5), *steps)


def test_a_vlm_policy_acts_alike_scanned_or_with_its_lora_merged_and_ignores_padding():
    model, config = tiny("flow", "actions", vlm=True)
    params, state, batch = example(model, config)
    act, variables = jax.jit(model.act), joined(params, state)
    scanned = tiny("flow", "actions", True, ComputeConfig(scan=True, remat=True))[0]
    merged = unflatten_dict(lora.merged(flatten_dict(variables)))
    expected = np.asarray(act(variables, batch))
    assert (np.abs(expected) < 1).mean() > 0.3 and relative_error(jax.jit(scanned.act)(merged, batch), expected) < 1e-4
    shifted = batch | {
        "text": np.tile(np.int32([-1, 7, 256, 9, -1, -1, 10, 11]), (4, 1)),
        "cameras": batch["cameras"].copy(),
    }
    shifted["cameras"][:, 1] = 200
    assert relative_error(act(variables, shifted), expected) < 1e-4
    swapped = shifted | {"cameras": shifted["cameras"][:, ::-1], "filmed": ~batch["filmed"]}  # The first is absent.
    assert relative_error(act(variables, swapped), expected) < 1e-4
    shifted["cameras"][:, 0] = 200
    assert relative_error(act(variables, shifted), expected) > 1e-3


@pytest.mark.parametrize(
    ("settings", "trained"),
    [
        ({"tuning": "frozen"}, set()),
        (
            {"tuning": "lora"},
            {(part, name) for part in ("tower", "connector", "decoder") for name in (lora.DOWN, lora.UP)},
        ),
        (
            {"tuning": "full", "tune_vision": False},
            {("words", "words"), ("connector", "kernel"), ("decoder", "kernel"), ("decoder", "scale")},
        ),
    ],
)
def test_what_each_tuning_trains(settings, trained):
    params, _ = jax.eval_shape(tiny("regression", "actions", vlm=True, **settings)[0].init, KEY)
    assert {(path[0], path[-1]) for path in flatten_dict(params["backbone"].get("vlm", {}))} == trained
    assert "queries" in params["backbone"]


def test_the_adapters_block_is_one_softmax_with_gated_scene_logits():
    x, groups = random_like((jnp.zeros((1, 3, 8)), {"conditions": jnp.zeros((1, 2, 6)), "scene": jnp.zeros((1, 5, 6))}))
    block, bias = heads.BridgeBlock(2, "float32"), np.zeros((1, 1, 1, 10))
    weights = random_like(jax.eval_shape(block.init, KEY, x, groups, bias))
    p = jax.tree.map(np.float64, weights["params"])

    def dense(name, y):
        return y @ p[name]["kernel"] + p[name]["bias"]

    def turned(y):
        """As complex numbers, [tokens, heads, 2]."""
        y = y.reshape(len(y), 2, 2, 2)
        return (y[:, :, 0] + 1j * y[:, :, 1]) * np.exp(1j * np.arange(len(y))[:, None, None] * np.array([1, 0.01]))

    sources, query = {"own": x[0]} | {name: y[0] for name, y in groups.items()}, turned(dense("query", x[0]))
    logits = {
        name: np.einsum("qhc,khc->hqk", query, turned(dense(f"{name}_key", y)).conj()).real / 2
        for name, y in sources.items()
    }
    logits["scene"] *= np.tanh(p["gate"])
    values = np.concatenate([dense(f"{name}_value", y) for name, y in sources.items()]).reshape(-1, 2, 4)
    mixed = np.einsum("hqk,khc->qhc", scipy.special.softmax(np.concatenate(list(logits.values()), -1), -1), values)
    summed = scipy.stats.zscore(x[0] + dense("out", mixed.reshape(3, 8)), axis=1)
    expected = np.maximum(dense("mlp", summed * p["norm"]["scale"] + p["norm"]["bias"]), 0)
    assert relative_error(jax.jit(block.apply)(weights, x, groups, bias)[0], expected) < 1e-5


def test_a_head_that_knows_the_flow_has_no_loss_and_samples_the_data(monkeypatch):
    model, config = tiny("flow", "actions")
    params, state, batch = example(model, config)
    batch["action_mask"][:] = batch["dimensions"][:, None]
    data = np.where(batch["action_mask"], batch["actions"], 0).clip(-1, 1)
    monkeypatch.setattr(
        heads.FlowExpert, "apply", lambda *args: {"actions": (args[3]["actions"] - data) / args[4][:, None, None]}
    )
    assert jax.jit(model.loss)(params, state, model.weighed(batch | {"actions": data}), KEY)[0] < 1e-9
    np.testing.assert_allclose(jax.jit(model.act)(joined(params, state), batch), data, atol=1e-5)


def test_flow_times_and_the_layers_that_a_head_reads():
    assert scipy.stats.kstest(flow.draw_times(KEY, 20_000), scipy.stats.beta(1.5, 1, 0.001, 0.999).cdf).pvalue > 0.01
    assert [heads.layers_read(*sizes) for sizes in ((3, 3), (2, 30), (4, 2))] == [[0, 1, 2], [14, 29], [0, 0, 1, 1]]
