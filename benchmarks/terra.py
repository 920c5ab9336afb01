"""The real trainer at the paper's size, from cached features: share of the matrix-product peak, and input wait."""

import argparse
import statistics
import tempfile
from pathlib import Path

import terra_jax
import visuomotor
from benchmarks.accelerator import PAPER, peak_flops, terra_step
from benchmarks.timing import default_data, emit
from visuomotor.backbones.dinov2_import import write_random_dinov2
from visuomotor.train.metrics import read_metrics

# One loader thread reads this far ahead while the first step compiles. Only later batches can show a wait.
UNTIMED_STEPS = 4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data")
    parser.add_argument("--steps", type=int, default=3, help="timed steps of each stage")
    arguments = parser.parse_args()
    (config, backbone), peak = PAPER, peak_flops()

    with tempfile.TemporaryDirectory() as scratch:
        # A shallow random backbone fills the columns quickly, with rows of the paper's size.
        sizes = {"hidden_size": backbone.width, "num_hidden_layers": 1, "num_attention_heads": 12, "mlp_ratio": 1}
        write_random_dinov2(Path(scratch, "dinov2"), {"model_type": "dinov2", "image_size": 56, **sizes})
        overrides = {"features.backbone": f"{scratch}/dinov2", "features.image_size": 56, "eval_clips": 32}
        overrides |= dict.fromkeys(["steps", "refine_steps"], UNTIMED_STEPS + arguments.steps) | {
            "log_every": 1,
            "workers": 1,
        }
        settings = visuomotor.load_config("terra/paper", overrides | {"calibration_clips": 256})
        terra_jax.train(settings, arguments.data or default_data(), Path(scratch, "run"))
        rows = read_metrics(Path(scratch, "run"))

    stages = {}
    for stage in ("pretrain", "refine"):
        timed = [row for row in rows if row["stage"] == stage][UNTIMED_STEPS:]
        rate = statistics.median(row["steps_per_second"] for row in timed)
        flops = terra_step(config, backbone.width, stage).flops
        stages[stage] = {
            "seconds_per_step": 1 / rate,
            "gflop_per_step": flops / 1e9,
            "share_of_peak": flops * rate / peak,
        }
        stages[stage]["input_wait"] = statistics.mean(row["input_wait"] for row in timed)
    emit({"peak_gflops": peak / 1e9, **stages, "ratio": min(stage["share_of_peak"] for stage in stages.values())})


if __name__ == "__main__":
    main()
