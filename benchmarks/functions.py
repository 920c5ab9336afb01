"""The public functions that are not a command's whole work, each in a fresh process. `benchmarks.commands` runs these.

A row is the time to import and load, the first call, and later calls on a small input and one ten times larger.
"""

import itertools
import json
import os
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.timing import seconds

Call = Callable[[int], Any]  # Does n times the small input's work.


def _frames(count: int) -> Any:
    import visuomotor

    return (episode := visuomotor.open_dataset("demos")[0]).frames("image", [n % len(episode) for n in range(count)])


def frames() -> Call:
    _frames(1)
    return lambda n: _frames(10 * n)


def clip_batches() -> Call:
    import visuomotor

    batches = iter(visuomotor.clip_batches(visuomotor.open_dataset("demos"), 32))
    return lambda n: [next(batches)["start"] for _ in range(10 * n)]


def write_rlds() -> Call:
    import visuomotor

    episode, names = {"observation": {"image": _frames(100)}, "action": [[0.0] * 7] * 100}, itertools.count()
    return lambda n: visuomotor.write_rlds(Path(tempfile.gettempdir(), f"set{next(names)}"), [episode] * n)


def encode() -> Call:
    import terra_jax

    tokenizer, clips = terra_jax.load("terra"), _frames(100).reshape(20, 5, 224, 224, 3)
    return lambda n: tokenizer.encode(clips[: 2 * n])


def uvt_encode() -> Call:
    import numpy as np

    import uvt_jax

    vae = uvt_jax.load("vae")
    actions, latents = np.zeros((1000, vae.config.horizon, 4), np.float32), np.zeros((1000, 4, 64), np.float32)
    return lambda n: vae.encode(actions[: 100 * n], actions[: 100 * n] == 0, latents[: 100 * n])


def _acting(run: str) -> Call:
    import visuomotor

    policy, episode = visuomotor.load_policy(run), visuomotor.open_dataset("demos")[0]
    request = {"observation/image": _frames(1)[0], "observation/state": episode.field("observation/state")[0]}
    return lambda n: policy.act([request | {"prompt": episode.instruction}] * n)


def ask() -> Call:
    import robointer_jax

    planner, image = robointer_jax.load_planner("planner"), _frames(1)[0]
    return lambda n: planner.answers([[image, "In one word, which colour is the arm?"]] * n)


def imagine() -> Call:
    import numpy as np

    import robointer_jax

    world, image = robointer_jax.load_world("world"), _frames(1)[0]
    return lambda n: world.imagine(image, "sweep", trace=np.linspace((0.5, 0.3), (0.7, 0.5), 3 * n * world.stride + 1))


def control_video() -> Call:
    import robointer_jax

    controls = robointer_jax.controls_of(robointer_jax.open_annotations("demos")[0])
    return lambda n: [robointer_jax.control_video(controls, range(17), 224) for _ in range(n)]


def score_vqa() -> Call:
    import robointer_jax

    items = list(itertools.islice(itertools.cycle(robointer_jax.read_vqa("questions", split="val")), 1000))
    return lambda n: robointer_jax.score_vqa(items[: 100 * n], {item.id: item.answer for item in items[: 100 * n]})


CALLS: dict[str, Callable[[], Call]] = {
    "Episode.frames, 10": frames,
    "clip_batches, 10 of 32": clip_batches,
    "write_rlds, 100 frames": write_rlds,
    "Tokenizer.encode, 2 clips": encode,
    "Vae.encode, 100 chunks": uvt_encode,
    "Policy.act, 1 request": lambda: _acting("policy"),
    "An executor's act, 1 request": lambda: _acting("executor"),
    "Planner.answers, 1 question": ask,
    "World.imagine, 3 frames": imagine,
    "control_video, 17 frames": control_video,
    "score_vqa, 100 answers": score_vqa,
}


def measure(row: str) -> dict[str, float]:
    began = time.perf_counter()
    call = CALLS[row]()
    loaded = time.perf_counter()
    call(1)
    found = {"loading": loaded - began, "first_call": time.perf_counter() - loaded}
    found |= {"small": seconds(lambda: call(1), 3), "large": seconds(lambda: call(10), 1)}
    return found | {"peak_memory_gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9}


def write_inputs() -> dict[str, float]:
    """What a user would bring: a photo, and a model's answers."""
    import robointer_jax
    from visuomotor.data.images import encode_jpeg

    Path("photo.jpg").write_bytes(encode_jpeg(_frames(1)[0], 95))
    answers = [{"id": item.id, "answer": item.answer} for item in robointer_jax.read_vqa("questions", split="val")]
    Path("answers.jsonl").write_text("\n".join(map(json.dumps, answers)))
    return {"answers": len(answers)}


if __name__ == "__main__":
    os.chdir(sys.argv[2])
    os.environ["VISUOMOTOR_CACHE"] = str(Path("../cache").resolve())
    with tempfile.TemporaryDirectory(dir=Path.cwd()) as tempfile.tempdir:
        print(json.dumps(write_inputs() if sys.argv[1] == "inputs" else measure(sys.argv[1])))
