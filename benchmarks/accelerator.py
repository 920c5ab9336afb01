"""Times the models on random weights and inputs, against this device's measured matrix-product peak.

Needs only jax, flax, optax, orbax and chex. Run `python -m benchmarks.accelerator` in the checkout.
"""

import argparse
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.timing import emit, seconds
from terra_jax.config import ModelConfig, TerraConfig
from terra_jax.systems import stage_outlines
from visuomotor.backbones.dinov2 import Dinov2, Dinov2Shape
from visuomotor.backbones.extractor import FeatureExtractor
from visuomotor.nn.precision import resolve_dtype
from visuomotor.nn.transformer import BlockShape
from visuomotor.train import costs
from visuomotor.train.mesh import batch_sharding, make_mesh

PAPER = TerraConfig(), Dinov2Shape(768, 12, BlockShape(12, 3072, layer_scale=True), registers=4, antialias=True)
TINY = TerraConfig(batch_size=8, model=ModelConfig(32, 2, 1, 1)), Dinov2Shape(32, 1, BlockShape(2, 64))


def peak_flops() -> float:
    """All devices' best rate on a large square product, in the fastest of float32 and bfloat16."""
    side = 2048 if jax.default_backend() == "cpu" else 8192
    return max(costs.measured_flops(dtype, side, 10) for dtype in ("float32", "bfloat16")) * jax.device_count()


class TerraStep:
    """One stage's real training step, on a random batch."""

    def __init__(self, config: TerraConfig, channels: int, stage: str) -> None:
        size, mesh = config.batch_size, make_mesh(config.mesh, config.batch_size)
        [outline] = [one for one in stage_outlines(config, channels, sources=1) if one.name == stage]
        clips = np.random.default_rng(0).normal(size=(2, *outline.batch["features"].shape)).astype(np.float16)
        batch = {"features": clips[0], "augmented": clips[1], "source": np.zeros(size, int), "episode": np.arange(size)}
        self.batch, self.key = jax.device_put(batch, batch_sharding(mesh)), jax.random.key(0)
        self.init, self.step, _, _ = program = outline.program(mesh)
        self.batch = {name: self.batch[name] for name in program.batch}
        self.flops = costs.product_flops(costs.needed(program.trace().jaxpr))

    def time(self, peak: float, repeats: int) -> dict[str, float]:
        train, steps = self.init(self.key), 1 if jax.default_backend() == "cpu" else 20

        def advance() -> None:
            nonlocal train
            for _ in range(steps):
                train, metrics = self.step(train, self.batch, self.key)
            assert np.isfinite(metrics["loss"])
            jax.block_until_ready(train)

        each = seconds(advance, repeats) / steps
        return {"seconds_per_step": each, "gflop_per_step": self.flops / 1e9, "share_of_peak": self.flops / each / peak}


def time_terra(config: TerraConfig, channels: int, peak: float, repeats: int) -> dict[str, Any]:
    pretrain, refine = (TerraStep(config, channels, stage).time(peak, repeats) for stage in ("pretrain", "refine"))
    total = config.steps * pretrain["seconds_per_step"] + config.refine_steps * refine["seconds_per_step"]
    return {"pretrain": pretrain, "refine": refine, "schedule_minutes": total / 60}


def time_dinov2(shape: Dinov2Shape, peak: float, repeats: int) -> dict[str, float]:
    count = 8 if jax.default_backend() == "cpu" else 2048
    frames = np.random.default_rng(0).integers(0, 256, (count, 224, 224, 3), np.uint8)
    pixels = jnp.zeros((1, 224, 224, 3))
    variables = jax.jit(Dinov2(shape).init)(jax.random.key(0), pixels)
    extractor = FeatureExtractor(shape, variables["params"], size=224, grid=4)
    rate = count / seconds(lambda: extractor(frames), repeats)
    flops = costs.product_flops(costs.needed(jax.make_jaxpr(Dinov2(shape).apply)(variables, pixels)))
    return {"images_per_second": rate, "share_of_peak": rate * flops / peak}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="check that it runs, at a size whose timings mean nothing")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    (config, backbone), peak = TINY if arguments.tiny else PAPER, peak_flops()
    terra = time_terra(config, backbone.width, peak, arguments.repeats)
    dinov2 = time_dinov2(backbone, peak, arguments.repeats)
    shares = [part["share_of_peak"] for part in (terra["pretrain"], terra["refine"], dinov2)]
    device = {"device": jax.devices()[0].device_kind, "devices": jax.device_count(), "dtype": resolve_dtype("auto")}
    emit(device | {"peak_gflops": peak / 1e9, "terra": terra, "dinov2_base": dinov2, "ratio": min(shares)})


if __name__ == "__main__":
    main()
