"""Times the models on random weights and inputs, against this device's measured matrix-product peak.

Needs only jax, flax, optax, orbax and chex. Run `python -m benchmarks.accelerator` in the checkout.
"""

import argparse
import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from benchmarks.timing import emit, seconds
from robointer_jax.world.config import DenoiserConfig, SamplingConfig, WorldConfig
from robointer_jax.world.model import WorldModel
from terra_jax.config import ModelConfig, TerraConfig
from terra_jax.systems import stage_outlines
from visuomotor.backbones.extractor import FeatureExtractor
from visuomotor.backbones.tower import TowerShape, VisionTower
from visuomotor.backbones.vae import VaeShape
from visuomotor.backbones.vlm import VlmShape
from visuomotor.config import ComputeConfig, TrainConfig
from visuomotor.nn import lora
from visuomotor.nn.precision import resolve_dtype
from visuomotor.nn.transformer import BlockShape
from visuomotor.nn.trees import joined
from visuomotor.policy.config import BackboneConfig, HeadConfig, PolicyConfig, Sizes, without_recomputing
from visuomotor.policy.model import build_model
from visuomotor.policy.targets import Actions
from visuomotor.train import costs
from visuomotor.train.mesh import batch_sharding, for_inference, make_mesh
from visuomotor.train.outline import Outline

PAPER = (
    TerraConfig(),
    TowerShape(768, 12, BlockShape(12, 3072, layer_scale=True), registers=4, resampling="antialiased"),
)
TINY = TerraConfig(batch_size=8, model=ModelConfig(32, 2, 1, 1)), TowerShape(32, 1, BlockShape(2, 64))
_SIGLIP = TowerShape(768, 12, BlockShape(12, 3072, "gelu_tanh"), 0, 16, 32, "nearest", class_token=False)
_LLAMA = BlockShape(
    9, 1536, "silu", True, rms_norm=True, head_dim=64, key_heads=3, rotary_base=1e5, qkv_bias=False, bias=False
)
ADAPTER = (
    PolicyConfig(compute=ComputeConfig(remat=True, scan=True)),
    VlmShape(_SIGLIP, 4, 0, 49280, 576, 30, _LLAMA, 8192),
)
TINY_ADAPTER = (
    PolicyConfig(
        batch_size=8, backbone=BackboneConfig(image_size=32, lora_rank=2), head=HeadConfig(width=16, layers=1)
    ),
    VlmShape(TINY[1], 2, 0, 8, 16, 1, dataclasses.replace(_LLAMA, mlp_width=16, head_dim=2), 8192),
)
# world/1_3b, with one window on each device.
WORLD = WorldModel(
    WorldConfig(batch_size=jax.device_count(), sampling=SamplingConfig(10)),
    VaeShape((96, 192, 384, 384), 2, (0.0,) * 16, (1.0,) * 16, halves_time=(False, True, True)),
    4096,
    7,
)
TINY_WORLD = WorldModel(
    WorldConfig(batch_size=8, model=DenoiserConfig("", 6, 1, 1, 4, 2, 0), conditions="text", image_size=2, future=1),
    VaeShape((2,), 1, (0.0,), (1.0,), 1),
    2,
    1,
)


def peak_flops() -> float:
    """All devices' best rate on a large square product, in the fastest of float32 and bfloat16."""
    side = 2048 if jax.default_backend() == "cpu" else 8192
    return max(costs.measured_flops(dtype, side, 10) for dtype in ("float32", "bfloat16")) * jax.device_count()


def _drawn(rng: np.random.Generator, like: Any) -> np.ndarray:
    if like.dtype == np.uint8:
        return rng.integers(0, 256, like.shape, np.uint8)
    return (rng.normal(size=like.shape) if like.dtype.kind == "f" else np.ones(like.shape)).astype(like.dtype)


@functools.partial(jax.jit, donate_argnums=0)
def _unless_set(weights: jax.Array, number: int) -> jax.Array:
    noise = jax.random.normal(jax.random.key(number), weights.shape, weights.dtype)
    return jnp.where(weights.any(), weights, noise * len(weights) ** -0.5 if weights.ndim > 1 else 1)


def filled(tree: Any) -> Any:
    """Pretrained weights start as zeros, which a GPU multiplies faster than real ones."""
    leaves, structure = jax.tree.flatten_with_path(tree)
    return structure.unflatten(
        _unless_set(leaf, number) if getattr(path[-1], "key", "") in ("kernel", "scale", "words") else leaf
        for number, (path, leaf) in enumerate(leaves)
    )


class Step:
    """A stage's real training step, on a random batch with any `given` parts."""

    steps = 20  # That are timed together on an accelerator.

    def __init__(self, outline: Outline, config: TrainConfig, given: Any = None) -> None:
        mesh, rng = make_mesh(config.mesh, config.batch_size), np.random.default_rng(0)
        self.init, self.step, _, _ = program = outline.program(mesh)
        batch = jax.tree.map(functools.partial(_drawn, rng), outline.batch) | (given or {})
        batch |= {"source": np.zeros(config.batch_size, int), "episode": np.arange(config.batch_size)}
        self.batch = jax.device_put({name: batch[name] for name in outline.batch}, batch_sharding(mesh))
        self.key, self.flops = jax.random.key(0), costs.product_flops(costs.needed(program.trace().jaxpr))

    def time(self, peak: float, repeats: int) -> dict[str, float]:
        train, steps = self.init(self.key), 1 if jax.default_backend() == "cpu" else self.steps
        train = train._replace(params=filled(train.params), state=filled(train.state))

        def advance() -> None:
            nonlocal train
            for _ in range(steps):
                train, metrics = self.step(train, self.batch, self.key)
            assert np.isfinite(metrics["loss"])
            jax.block_until_ready(train)

        each = seconds(advance, repeats) / steps
        return {"seconds_per_step": each, "gflop_per_step": self.flops / 1e9, "share_of_peak": self.flops / each / peak}


def terra_step(config: TerraConfig, channels: int, stage: str) -> Step:
    [outline] = [one for one in stage_outlines(config, channels, sources=1) if one.name == stage]
    return Step(outline, config)


def time_terra(config: TerraConfig, channels: int, peak: float, repeats: int) -> dict[str, Any]:
    pretrain, refine = (terra_step(config, channels, stage).time(peak, repeats) for stage in ("pretrain", "refine"))
    total = config.steps * pretrain["seconds_per_step"] + config.refine_steps * refine["seconds_per_step"]
    return {"pretrain": pretrain, "refine": refine, "schedule_minutes": total / 60}


def time_dinov2(shape: TowerShape, peak: float, repeats: int) -> dict[str, float]:
    count = 8 if jax.default_backend() == "cpu" else 2048
    frames = np.random.default_rng(0).integers(0, 256, (count, 224, 224, 3), np.uint8)
    pixels = jnp.zeros((1, 224, 224, 3))
    variables = jax.jit(VisionTower(shape).init)(jax.random.key(0), pixels)
    extractor = FeatureExtractor(shape, variables["params"], size=224, grid=4)
    rate = count / seconds(lambda: extractor(frames), repeats)
    flops = costs.product_flops(costs.needed(jax.make_jaxpr(VisionTower(shape).apply)(variables, pixels)))
    return {"images_per_second": rate, "share_of_peak": rate * flops / peak}


def time_policy(config: PolicyConfig, vlm: VlmShape, peak: float, repeats: int) -> dict[str, Any]:
    """uvt/adapter's LoRA step, and its latency for one observation with two cameras."""
    size = config.backbone.image_size
    text = 3 + 2 * (3 + (size // vlm.token_side) ** 2) + config.backbone.text_tokens
    model = build_model(config, Sizes(config.horizon, 7, 8, 2, (size, size, 3), text), Actions, vlm)
    config = dataclasses.replace(config, batch_size=max(config.batch_size, jax.device_count()))
    step = Step(model.outline(config), config)
    trained = step.init(step.key)
    variables = jax.device_put(
        lora.merged(flatten_dict(filled(joined(trained.params, trained.state)))), jax.local_devices()[0]
    )
    variables = unflatten_dict(variables)
    act = jax.jit(build_model(without_recomputing(config), model.target.sizes, Actions, vlm).act)
    observation = {name: np.ones(x.shape, x.dtype) for name, x in model.observation_shapes(1).items()}
    latency = seconds(lambda: np.asarray(act(variables, observation)), repeats)
    return step.time(peak, repeats) | {"latency_seconds": latency}


def time_world(model: WorldModel, peak: float, repeats: int) -> dict[str, Any]:
    """A training step, and the sampling of as many windows."""
    step, config = Step(model.outline(), model.config), without_recomputing(model.config)
    train = step.time(peak, repeats)
    batch = step.batch | {"seed": np.zeros((config.batch_size, 2), np.uint32)}
    batch |= {"control": jnp.hstack([batch["history"], batch["future"]])} if model.encodes_controls else {}
    params = for_inference(jax.device_get(filled(step.init(step.key).params)), resolve_dtype(config.dtype))
    batch, sample = jax.device_get(batch), jax.jit(dataclasses.replace(model, config=config).sample)
    flops = costs.product_flops(costs.needed(sample.trace(params, batch).jaxpr))
    spent = seconds(lambda: np.asarray(sample(params, batch)), repeats, min)
    return {
        "train": {"seconds": train["seconds_per_step"], "share_of_peak": train["share_of_peak"]},
        "sample": {"seconds": spent, "share_of_peak": flops / spent / peak},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="check that it runs, at a size whose timings mean nothing")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    (config, backbone), peak = TINY if arguments.tiny else PAPER, peak_flops()
    terra = time_terra(config, backbone.width, peak, arguments.repeats)
    dinov2 = time_dinov2(backbone, peak, arguments.repeats)
    policy = time_policy(*TINY_ADAPTER if arguments.tiny else ADAPTER, peak, arguments.repeats)
    world = time_world(TINY_WORLD if arguments.tiny else WORLD, peak, arguments.repeats)
    shares = [part["share_of_peak"] for part in (terra["pretrain"], terra["refine"], dinov2, policy, *world.values())]
    device = {"device": jax.devices()[0].device_kind, "devices": jax.device_count(), "dtype": resolve_dtype("auto")}
    emit(
        device
        | {"peak_gflops": peak / 1e9, "terra": terra, "dinov2_base": dinov2, "policy": policy}
        | {"world": world, "ratio": min(shares)}
    )


if __name__ == "__main__":
    main()
