"""Times the models on random weights and inputs, against this device's measured matrix-product peak.

Needs only jax, flax, optax, orbax and chex. Run `python -m benchmarks.accelerator` in the checkout.
"""

import argparse
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.timing import emit, seconds
from terra_jax.config import FRAMES, ModelConfig, TerraConfig
from terra_jax.model import Terra
from terra_jax.tasks import Eat, Reconstruction
from visuomotor.backbones.dinov2 import Dinov2, Dinov2Shape
from visuomotor.backbones.extractor import FeatureExtractor
from visuomotor.nn.precision import matmul, resolve_dtype
from visuomotor.nn.transformer import BlockShape
from visuomotor.train.mesh import batch_sharding, make_mesh
from visuomotor.train.step import make_init, make_optimizer, make_step

PAPER = TerraConfig(), Dinov2Shape(768, 12, BlockShape(12, 3072, layer_scale=True), registers=4, antialias=True)
TINY = TerraConfig(batch_size=8, model=ModelConfig(32, 2, 1, 1)), Dinov2Shape(32, 1, BlockShape(2, 64))


def peak_flops() -> float:
    """All devices' best rate on a large square product, in the fastest of float32 and bfloat16."""
    side = 2048 if jax.default_backend() == "cpu" else 8192
    product, times = jax.jit(matmul, static_argnums=2), []
    for dtype in ("float32", "bfloat16"):
        x = jax.random.normal(jax.random.key(0), (side, side), dtype)
        times.append(seconds(lambda x=x, dtype=dtype: product(x, x, dtype).block_until_ready(), 10, min))
    return 2 * side**3 / min(times) * jax.device_count()


def product_flops(function: Any, *arguments: Any) -> float:
    """FLOPs of the matrix products that a function needs. Those whose results are unused do not count."""
    from jax.interpreters.partial_eval import dce_jaxpr

    traced = jax.make_jaxpr(function)(*arguments).jaxpr
    return _count(dce_jaxpr(traced, [True] * len(traced.outvars))[0])


def _count(jaxpr: Any) -> float:
    total = 0.0
    for equation in jaxpr.eqns:
        if equation.primitive.name == "dot_general":
            (contracted, _), _ = equation.params["dimension_numbers"]
            depth = math.prod(equation.invars[0].aval.shape[axis] for axis in contracted)
            total += 2 * depth * equation.outvars[0].aval.size
        inner = (getattr(value, "jaxpr", value) for value in equation.params.values())
        total += sum(_count(value) for value in inner if hasattr(value, "eqns"))
    return total


class TerraStep:
    """One stage's real training step, on a random batch."""

    def __init__(self, config: TerraConfig, channels: int, stage: str) -> None:
        size, mesh = config.batch_size, make_mesh(config.mesh, config.batch_size)
        model = Terra(config.model, config.features.grid**2, channels, resolve_dtype(config.dtype))
        clips = np.random.default_rng(0).normal(size=(2, size, FRAMES, model.cells, channels)).astype(np.float16)
        batch = {"features": clips[0], "augmented": clips[1], "source": np.zeros(size, int), "episode": np.arange(size)}
        self.batch, self.key = jax.device_put(batch, batch_sharding(mesh)), jax.random.key(0)

        task = Eat(model, config.refine, 1, size) if stage == "refine" else Reconstruction(model)
        optimizer = make_optimizer(config.optimizer, config.steps)
        self.init, abstract = make_init(task, optimizer, mesh)
        self.step = make_step(task, optimizer, abstract)
        self.flops = product_flops(self.step, abstract, self.batch, self.key)
        if stage == "refine":  # EAT writes the transport twice, and XLA computes it once.
            latents = jnp.zeros((size, config.model.latent_tokens, config.model.latent_dim))
            self.flops -= product_flops(model.decode, abstract.params["decoder"], clips[0, :, 0], latents)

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
    return {
        "images_per_second": rate,
        "share_of_peak": rate * product_flops(Dinov2(shape).apply, variables, pixels) / peak,
    }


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
