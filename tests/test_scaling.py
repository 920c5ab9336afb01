"""Meshes, accumulation, scan, rematerialisation, fused attention and plans, without a pod."""

import dataclasses
import fcntl
import json
import types
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from terra_jax.config import ModelConfig, RefineConfig, TerraConfig
from terra_jax.systems import stage_outlines
from tests.helpers import python, refusal, relative_error
from visuomotor import cli, cluster
from visuomotor.config import ComputeConfig, MeshConfig
from visuomotor.nn import attention
from visuomotor.train import costs, lease, mesh
from visuomotor.train.step import make_init, make_step

SMALL = TerraConfig(
    batch_size=8, dtype="float32", model=ModelConfig(16, 2, 3, 1), refine=RefineConfig(descriptor_dim=8)
)
ROOT = Path(__file__).parents[1]


def test_accumulation_scan_and_remat_change_neither_loss_nor_gradient():
    rng, results = np.random.default_rng(0), []
    clips = rng.normal(size=(2, 8, 5, 16, 6)).astype(np.float16)
    batch = {"features": clips[0], "augmented": clips[1], "source": np.zeros(8, int), "episode": np.arange(8) // 2}
    params, state = jax.jit(stage_outlines(SMALL, 6, 1)[1].task.init)(jax.random.key(0))
    for compute in (ComputeConfig(), ComputeConfig(microbatches=2, remat=True, scan=True)):
        task = stage_outlines(dataclasses.replace(SMALL, compute=compute), 6, 1)[1].task
        (_, (_, terms)), grads = jax.jit(jax.value_and_grad(task.loss, has_aux=True))(
            params, state, batch, jax.random.key(1)
        )
        results.append(
            (jax.tree.map(float, terms), np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(grads)]))
        )
    assert results[1][0] == pytest.approx(results[0][0], rel=1e-4, abs=1e-6)
    assert relative_error(results[1][1], results[0][1]) < 1e-4


def test_a_masked_mean_is_over_the_whole_batch():
    class Masked:
        def init(self, key):
            return {"level": jnp.zeros(())}, {}

        def loss(self, params, state, batch, key):
            return jnp.square(batch["target"] - params["level"]).mean(where=batch["mask"]), (state, {})

        def count(self, batch):
            return batch["mask"].sum()

    target, mask = np.arange(8.0), np.array([1, 1, 1, 0, 1, 0, 0, 0], bool)  # Of four parts, one has no term.
    init, abstract = make_init(Masked(), sgd := optax.sgd(0.5), mesh.make_mesh(MeshConfig(), 8))
    train, metrics = make_step(Masked(), sgd, abstract, 4)(
        init(key := jax.random.key(0)), {"target": target, "mask": mask}, key
    )
    assert (metrics["loss"], train.params["level"]) == pytest.approx(
        (np.square(target[mask]).mean(), target[mask].mean())
    )


@pytest.mark.parametrize(("shape", "across"), [((4, 2, 2), [0]), ((2, 4, 2), [0, 1]), ((1, 8, 2), [1])])
def test_only_the_outer_axes_cross_slices(shape, across):
    kind = {"platform": "gpu", "device_kind": "NVIDIA H100 80GB HBM3"}
    devices = [types.SimpleNamespace(id=n, slice_index=n % 4, process_index=n % 4, **kind) for n in range(16)]
    arranged = mesh.arrange(shape, devices)
    slices = np.vectorize(lambda device: device.slice_index)(arranged)
    assert sorted(device.id for device in arranged.flat) == list(range(16))
    assert [axis for axis in range(3) if np.ptp(slices, axis).any()] == across


def test_splash_attention_equals_the_formula_with_padding():
    q, k, v = (np.random.default_rng(n).normal(size=(2, tokens, 2, 16)) for n, tokens in enumerate((5, 150, 150)))
    weights = np.exp(np.einsum("bqhd,bkhd->bhqk", q, k) / 4)
    expected = np.einsum("bhqk,bkhd->bqhd", weights / weights.sum(-1, keepdims=True), v)
    fused, pull = jax.vjp(lambda *x: attention.splash(*x, interpret=True), *map(jnp.float32, (q, k, v)))
    _, plain = jax.vjp(lambda *x: attention.attend(*x, "float32"), *map(jnp.float32, (q, k, v)))
    assert relative_error(fused, expected) < 1e-5
    assert all(relative_error(ours, theirs) < 1e-4 for ours, theirs in zip(pull(fused), plain(fused), strict=True))


def test_flops_are_those_of_the_formula_however_they_are_computed():
    def flops(compute, repeated=False):
        [outline] = stage_outlines(dataclasses.replace(SMALL, compute=compute, refine_steps=0), 6, 1)
        return costs.product_flops(costs.needed(outline.trace(mesh.abstract_mesh((1, 1, 1)), "cpu").jaxpr), repeated)

    def transformer(layers, tokens, outputs, width=16):
        def layer(wanted):
            return 2 * tokens * width**2 + 10 * wanted * width**2 + 2 * wanted * tokens * width

        return (layers - 1) * layer(tokens) + layer(outputs)

    trained = transformer(3, 52, 4) + 4 * 16 * 64 + 4 * 64 * 16 + transformer(1, 20, 16) + 16 * 16 * 24
    expected = 8 * 2 * (3 * trained + 2 * (48 + 16) * 6 * 16)  # The embeddings' inputs need no gradient.
    thrifty = ComputeConfig(microbatches=2, remat=True, scan=True)
    assert [flops(ComputeConfig()), flops(thrifty)] == pytest.approx([expected] * 2, rel=0.005)
    assert 1.2 < flops(thrifty, repeated=True) / expected < 1.34


def planned(capsys, *arguments):
    assert cli.main(["plan", "terra/paper", "--json", "--config.refine_steps=0", *arguments]) == 0
    return json.loads(capsys.readouterr().out)


def test_a_plan_says_what_to_change(capsys):
    found = planned(capsys, "--devices", "v5e-256")
    assert (found["chips"], found["hosts"], found["batch_size"], found["fits"]) == (256, 64, 256, True)
    assert found["stages"]["pretrain"]["input_bytes_per_host"] == 4 * 5 * 16 * 768 * 2
    assert found["stages"]["pretrain"]["state_bytes_per_chip"] == pytest.approx(12 * found["parameters"], rel=1e-6)
    assert "--config.batch_size=256" in found["advice"][0]

    large = ["--devices", "v5e-8", "--config.model.width=8192", "--config.model.heads=64"]
    large += ["--config.model.tokenizer_layers=2", "--config.model.decoder_layers=2"]
    found = planned(capsys, *large)
    assert not found["fits"] and found["advice"][1] == "It fits with --config.mesh.fsdp=8."
    assert "v5e-256" in refusal(capsys, ["plan", "terra/paper", "--devices", "v9-8"])


def test_a_plans_memory_is_near_xlas_own():
    output = python("-m", "benchmarks.plan", "--quick", cwd=ROOT).stdout
    [case] = json.loads(output.splitlines()[-1])["cases"].values()
    assert case["planned_state_gb"] == pytest.approx(case["xla_state_gb"], rel=1e-3)
    assert 0.8 < case["planned_gb"] / case["xla_gb"] < 1.3


@pytest.mark.parametrize(
    ("tasks", "visible", "on_node", "expected"),
    [(16, "0,1,2,3,4,5,6,7", 8, [1]), (4, "0,1,2,3,4,5,6,7", 8, [4, 5, 6, 7]), (16, "1", 8, [0]), (16, "", 0, None)],
    ids=["a task for each GPU", "two tasks a node", "--gpus-per-task=1", "no GPU"],
)
def test_a_slurm_task_takes_its_share_of_the_gpus(monkeypatch, tasks, visible, on_node, expected):
    for name, value in {"STEP_NUM_TASKS": tasks, "STEP_NUM_NODES": 2, "LOCALID": 1, "GPUS_ON_NODE": on_node}.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert cluster._launch_settings()["local_device_ids"] == expected


def test_a_lock_that_a_dead_machine_left_gives_way_to_the_lease(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "RENEWAL_SECONDS", 0.01)
    (tmp_path / lease.LEASE).write_text("another-machine 0123")
    with (tmp_path / ".lock").open("w") as stale:
        fcntl.flock(stale, fcntl.LOCK_EX)
        with lease.locked(tmp_path):
            assert "another-machine" not in (tmp_path / lease.LEASE).read_text()
