"""RoboInter's models at the paper's size on one accelerator, with random weights, against its measured peak.

The planners train with LoRA, and every batch is one device's share of a pod's, so that they fit.
"""

import argparse

import jax
import numpy as np

from benchmarks.accelerator import Step, filled, peak_flops
from benchmarks.timing import emit, seconds
from visuomotor import load_config
from visuomotor.backbones.generation import generate
from visuomotor.backbones.pretrained import known_vlm
from visuomotor.backbones.vlm import WORD, Prompt, Vlm
from visuomotor.presets import find_system

STEPS = {
    "planner_qwen3b": {"vlm.tuning": "lora", "batch_size": 8},
    "planner_llava7b": {"vlm.tuning": "lora", "batch_size": 2},
    "ec_e2e": {"batch_size": 8},
}
SPEAKERS = {"qwen3b": "Qwen/Qwen2.5-VL-3B-Instruct", "qwen7b": "Qwen/Qwen2.5-VL-7B-Instruct"}
PROMPT, ANSWER = 128, 128


def random_prompt(shape, batch, tokens, tiles, size):
    rng, places = np.random.default_rng(0), np.tile(np.arange(tokens, dtype=np.int32), (batch, 1))
    seen = tiles * (size[0] // shape.token_side) * (size[1] // shape.token_side)
    return Prompt(
        rng.integers(0, 1000, places.shape, np.int32),
        np.where(places < seen, places, WORD),
        places[..., None].repeat(len(shape.block.rotary_sections) or 1, -1),
        rng.integers(0, 256, (batch, tiles, *size, 3), np.uint8),
        np.tile(np.int32(size) // shape.tower.patch, (batch, tiles, 1)),
    )


def time_step(name, peak, overrides):
    values = load_config(f"robointer/{name}", STEPS[name] | {"mesh.fsdp": 1} | overrides)
    [outline] = (system := find_system(values.system)).outlines(config := system.settings_of(values))
    (batch, tokens), (_, tiles, *size, _) = outline.batch["prompt"].ids.shape, outline.batch["prompt"].tiles.shape
    step = Step(outline, config, {"prompt": random_prompt(known_vlm(config.vlm.model)[1], batch, tokens, tiles, size)})
    step.steps = 2
    return step.time(peak, 2) | {"rows": batch, "tokens": tokens}


def time_answers(name):
    """From a DROID frame to the last token."""
    family, shape = known_vlm(name)
    params = filled(jax.tree.map(lambda leaf: jax.numpy.zeros(leaf.shape, "bfloat16"), family.layout(shape)))

    def rate(batch):
        prompt, model = random_prompt(shape, batch, PROMPT, 1, (168, 308)), Vlm(shape, "bfloat16")
        return batch * ANSWER / seconds(lambda: np.asarray(generate(model, params, prompt, -1, ANSWER)), 3)

    return {"tokens_per_second": {batch: rate(batch) for batch in (1, 8)}}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=[*STEPS, *SPEAKERS])
    parser.add_argument("--attention", default="auto")
    arguments, peak = parser.parse_args(), peak_flops()
    results = {
        part: time_answers(SPEAKERS[part])
        if part in SPEAKERS
        else time_step(part, peak, {"compute.attention": arguments.attention})
        for part in arguments.parts
    }
    emit({"device": jax.devices()[0].device_kind, "peak_gflops": peak / 1e9} | results)
