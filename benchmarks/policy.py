"""From an observation to a chunk on SmolVLM, against transformers' backbone alone; and what the server adds."""

import argparse
import contextlib
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

import visuomotor
from benchmarks.timing import emit, in_fresh_process, seconds
from visuomotor.workers import keep_freed_memory

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
INSTRUCTION = "pick up the black bowl next to the plate and place it on the plate"
# A preset, its image size, and the tokens that its backbone gets after the prompt.
CASES = {
    "adapter_512": ("uvt/adapter", 512, 64),
    "flow_512": ("uvt/flow", 512, 1),
    "adapter_256": ("uvt/adapter", 256, 64),
}
_REPEATS = 7


def observation(seed: int = 0) -> dict[str, Any]:
    """As LIBERO's clients send it."""
    rng = np.random.default_rng(seed)
    frames = {f"observation/{name}": rng.integers(0, 256, (224, 224, 3), np.uint8) for name in ("image", "wrist_image")}
    return frames | {"observation/state": rng.normal(size=8), "prompt": INSTRUCTION}


def untrained(folder: Path, name: str, preset: str, settings: dict[str, Any]) -> Path:
    """A run of no steps, on random episodes with LIBERO's shapes."""
    from visuomotor.policy import training

    def episode(seed: int) -> dict[str, Any]:
        steps = {key.partition("/")[2]: np.stack([x] * 2) for key, x in observation(seed).items() if "/" in key}
        return {
            "observation": steps,
            "action": np.random.default_rng(seed).normal(size=(2, 7)),
            "language_instruction": INSTRUCTION,
        }

    if not (data := folder / "data").exists():
        visuomotor.write_rlds(data, list(map(episode, range(5))))
    if not (folder / name / "checkpoints" / "policy" / "0").exists():
        values = settings | {"steps": 0, "batch_size": 2, "target.kind": "actions", "data.camera": "image"}
        with training.trained(training.settings_of(visuomotor.load_config(preset, values)), [data], folder / name):
            pass
    return folder / name


def ours(folder: Path, case: str) -> dict[str, Any]:
    import jax

    from benchmarks.accelerator import peak_flops
    from visuomotor.train import costs

    preset, size, _ = CASES[case]
    policy = visuomotor.load_policy(
        untrained(folder, case, preset, {"backbone.image_size": size, "backbone.tuning": "frozen"})
    )
    latency, model = seconds(lambda request=observation(): policy.infer(request), _REPEATS), policy.network.model  # noqa: B008
    program = jax.make_jaxpr(model.act)(policy.network.variables, model.observation_shapes(1))
    flops, peak = costs.product_flops(costs.needed(program)), peak_flops()
    return {
        "seconds": latency,
        "gflop": flops / 1e9,
        "peak_gflops": peak / 1e9,
        "share_of_peak": flops / latency / peak,
    }


def peer(folder: Path, case: str) -> dict[str, Any]:
    """Its processor and its hidden states, unpadded, with no head and no logits."""
    import torch
    import transformers

    from benchmarks.features import native_dtypes

    _, size, queries = CASES[case]
    whole = {"do_resize": False, "do_image_splitting": False, "max_image_size": {"longest_edge": size}}
    images = transformers.Idefics3ImageProcessorPil.from_pretrained(MODEL, **whole)
    processor = transformers.Idefics3Processor(
        images, transformers.AutoTokenizer.from_pretrained(MODEL), (size // 64) ** 2
    )
    frames = [x for key, x in observation().items() if key.endswith("image")]
    question = f"What action should the robot take to {INSTRUCTION}?"
    text = f"<|im_start|>User:<image><image>{question}<end_of_utterance>\nAssistant:"

    @torch.inference_mode()
    def read(model: Any) -> None:
        inputs = processor(text=text + "<|im_start|>" * queries, images=[frames], return_tensors="pt").to(model.dtype)
        model(**inputs, output_hidden_states=True, use_cache=False)

    models = (
        transformers.AutoModel.from_pretrained(MODEL, dtype=dtype, attn_implementation="sdpa")
        for dtype in native_dtypes()
    )
    latency, dtype = min((seconds(lambda model=model: read(model), _REPEATS), str(model.dtype)) for model in models)
    return {"seconds": latency, "dtype": dtype}


def server_overhead(folder: Path) -> dict[str, float]:
    """A client's whole round trip, its own packing included, less the time inside the policy."""
    from websockets.sync.client import connect

    from visuomotor.policy import protocol

    run = untrained(folder, "tiny", "uvt/small", {"features.backbone": "random"})
    command, added = [sys.executable, "-m", "visuomotor", "serve", str(run), "--port", "0"], []
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server, contextlib.ExitStack() as stack:
        stack.callback(server.terminate)
        url = next(filter(None, (re.match(r"Serving on (\S+)", line) for line in server.stderr)))[1]
        (client := stack.enter_context(connect(url, compression=None, proxy=None))).recv()
        for request in map(observation, range(500)):
            began = time.perf_counter()
            client.send(protocol.pack(request))
            reply = protocol.unpack(client.recv())
            added.append(1e3 * (time.perf_counter() - began) - reply["policy_timing"]["infer_ms"])
    return {"median_ms": statistics.median(added), "p99_ms": statistics.quantiles(added, n=100)[-1]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workdir", type=Path, default=Path("runs/bench-policy"), help="for the untrained runs")
    parser.add_argument("--only", nargs=2, metavar=("CONTENDER", "CASE"))
    arguments = parser.parse_args()
    keep_freed_memory()  # As the command does, and for both contenders.
    if arguments.only:
        emit({"ours": ours, "peer": peer}[arguments.only[0]](arguments.workdir, arguments.only[1]))
        return
    results = {}
    for case in CASES:
        pair = {
            who: in_fresh_process(__spec__.name, "--workdir", arguments.workdir, "--only", who, case)
            for who in ("ours", "peer")
        }
        results[case] = pair | {"ratio": pair["peer"]["seconds"] / pair["ours"]["seconds"]}
    emit(
        results | {"server": server_overhead(arguments.workdir), "ratio": min(one["ratio"] for one in results.values())}
    )


if __name__ == "__main__":
    main()
