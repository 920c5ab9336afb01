"""Data that the tests make for themselves."""

import asyncio
import contextlib
import json
import subprocess
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from pathlib import Path

import av
import cv2
import jax
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from visuomotor import cli, write_rlds

SHARED = Path(__file__).parents[2] / "shared" / "data"
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
needs_shared = pytest.mark.skipif(not SHARED.exists(), reason="the real recordings in ../shared/data are absent")


def relative_error(actual, expected):
    return np.linalg.norm(np.asarray(actual, np.float64) - expected) / np.linalg.norm(expected)


def moving_square(seed, steps=24, size=32):
    """An episode in which the action is the square's next move."""
    rng = np.random.default_rng(seed)
    path = (size - 8) * (
        0.5 + 0.5 * np.sin(rng.uniform(0, 6, 2) + np.arange(steps + 1)[:, None] * rng.uniform(0.05, 0.3, 2))
    )
    frames = np.empty((steps, size, size, 3), np.uint8)
    frames[:] = rng.integers(0, 60, 3)
    for frame, (y, x) in zip(frames, path.round().astype(int), strict=False):
        frame[y : y + 8, x : x + 8] = (250, 180, 40)
    return {
        "observation": {"image": frames, "state": path[:-1].astype(np.float32)},
        "action": np.diff(path, axis=0).astype(np.float32),
        "language_instruction": f"move square {seed}",
    }


def write_squares(path, seeds=range(12), steps=24, per_shard=4):
    return write_rlds(path, [moving_square(seed, steps) for seed in seeds], episodes_per_shard=per_shard)


def write_video(path, frames, codec="libx264", rate=10, container=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w", options=container) as video:
        pixels = {"mjpeg": "yuvj420p", "png": "rgb24"}.get(codec, "yuv420p")
        stream = video.add_stream(codec, rate, options, width=frames.shape[2], height=frames.shape[1], pix_fmt=pixels)
        for frame in frames:
            video.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        video.mux(stream.encode())
    return path


def decoded(path):
    """Every frame, as FFmpeg plays the file from its start."""
    with av.open(path) as video:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)])


def write_videos(path, seeds=range(100, 108)):
    for seed in seeds:
        write_video(path / f"take {seed}.mp4", moving_square(seed)["observation"]["image"])
    return path


def write_table(path, columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.table(columns), path)


def write_lerobot(path, version="v2.1", seeds=range(200, 208), cameras=("top",), dtype="video"):
    """Moving squares in LeRobot's layouts. The parity suite checks datasets that lerobot itself wrote."""
    keys, per_file = [f"observation.images.{camera}" for camera in cameras], 3 if version == "v3.0" else 1
    name = "file-{file_index:03d}" if version == "v3.0" else "episode_{episode_index:06d}"
    info = {"codebase_version": version, "fps": 10, "total_episodes": len(seeds), "splits": {"train": "0:100"}}
    info |= {"data_path": f"data/chunk-000/{name}.parquet", "video_path": f"videos/{{video_key}}/chunk-000/{name}.mp4"}
    numbers = {"action": "float32", "timestamp": "float32", "episode_index": "int64", "frame_index": "int64"}
    info["features"] = {key: {"dtype": kind} for key, kind in (numbers | dict.fromkeys(keys, dtype)).items()}
    listed = []
    for file, first in enumerate(range(0, len(seeds), per_file)):
        episodes = [moving_square(seed) for seed in seeds[first : first + per_file]]
        place = {"file_index": file, "episode_index": first}
        owners, steps = np.repeat(first + np.arange(len(episodes)), 24), np.tile(np.arange(24), len(episodes))
        rows = {"action": [row for one in episodes for row in one["action"]], "timestamp": steps / 10}
        rows |= {"episode_index": owners, "frame_index": steps, "task_index": owners}
        for shift, key in enumerate(keys):
            frames = np.roll(np.concatenate([one["observation"]["image"] for one in episodes]), 8 * shift, axis=1)
            if dtype == "video":
                write_video(path / info["video_path"].format(video_key=key, **place), frames, g="10", sc_threshold="0")
            else:
                rows[key] = [{"bytes": cv2.imencode(".png", f[..., ::-1])[1].tobytes(), "path": ""} for f in frames]
        write_table(path / info["data_path"].format(**place), rows)
        for n in range(len(episodes)):
            times = {"file_index": file, "from_timestamp": 2.4 * n, "to_timestamp": 2.4 * (n + 1)}
            files = {f"videos/{key}/{part}": value for key in keys for part, value in times.items()}
            listed.append(
                {"episode_index": first + n, "length": 24} | (files | {"data/file_index": file} if per_file > 1 else {})
            )
    tasks = [{"task_index": n, "task": f"move square {seed}"} for n, seed in enumerate(seeds)]
    for rows, v2, v3 in [
        (listed, "episodes.jsonl", "episodes/chunk-000/file-000.parquet"),
        (tasks, "tasks.jsonl", "tasks.parquet"),
    ]:
        (path / "meta").mkdir(exist_ok=True)
        if per_file > 1:
            write_table(path / "meta" / v3, pyarrow.Table.from_pylist(rows))
        else:
            (path / "meta" / v2).write_text("".join(json.dumps(row) + "\n" for row in rows))
    (path / "meta" / "info.json").write_text(json.dumps(info))
    return path


TINY = {"model__width": 32, "model__heads": 2, "model__tokenizer_layers": 1, "model__decoder_layers": 1}
TINY |= {"features__backbone": "random", "features__image_size": 56, "batch_size": 8, "log_every": 1, "eval_clips": 256}
LAPA = TINY | {"preset": "lapa/small", "steps": 30, "checkpoint_every": 10}
UNIVLA = LAPA | {"preset": "univla/small", "steps": 10, "features__grid": 4, "text__backbone": "random"}
POLICY = {"preset": "uvt/small", "steps": 20, "batch_size": 16, "log_every": 1, "checkpoint_every": 10, "horizon": 12}
POLICY |= {"features__backbone": "random", "features__image_size": 56, "features__grid": 4, "target__vae_steps": 30}
POLICY |= {"backbone__width": 16, "backbone__layers": 1, "backbone__heads": 2, "eval_samples": 64}
POLICY |= {"head__width": 16, "head__layers": 1, "head__heads": 2, "data__held_out_fraction": 0.25}
TINY_VLM = {
    "backbone__model": "random",
    "backbone__image_size": 64,
    "backbone__text_tokens": 80,
    "backbone__lora_rank": 2,
}


TINY_PLANS = {"vlm__model": "random", "vlm__image_size": 64, "vlm__answer_tokens": 50, "data__held_out_fraction": 0.3}
TINY_PLANS |= {"plan__fields": "skill,object_box", "plan__units": 10}
PLANNER = TINY_PLANS | {"preset": "robointer/planner_small", "steps": 300, "batch_size": 8, "eval_samples": 16}
PLANNER |= {"optimizer__learning_rate": 0.01, "checkpoint_every": 500}
TINY_HEAD = {"head__layer": 1, "head__width": 8, "head__layers": 1, "head__heads": 2, "head__queries": 2}
EXECUTOR = TINY_PLANS | TINY_HEAD | {"steps": 40, "batch_size": 4, "horizon": 3, "every": 4, "eval_samples": 8}
EXECUTOR |= {"optimizer__learning_rate": 0.02}
TINY_WORLD = {"vae": "random", "text__model": "random", "text__tokens": 12, "image_size": 8, "future": 2}
TINY_WORLD |= {"model__width": 12, "model__heads": 2, "model__layers": 1, "model__mlp_width": 16, "batch_size": 4}
TINY_WORLD |= {"eval__clips": 2, "eval__windows": 2, "eval__lpips": "", "sampling__steps": 2}
WORLD = TINY_WORLD | {"preset": "world/small", "steps": 8, "checkpoint_every": 4, "data__held_out_fraction": 0.3}


def two_arms(seed, steps=30):
    """A robot with three cameras, a state in two fields, and 14 action dimensions that follow the square."""
    episode = moving_square(seed, steps)
    image, state = episode["observation"].values()
    cameras = {"image": image, "left_wrist": image[:, ::-1], "right_wrist": image[:, :, ::-1]}
    actions = episode["action"] @ np.random.default_rng(0).normal(size=(2, 14)) + 10 * np.arange(14)
    return episode | {
        "observation": cameras | {"joints": state, "grip": state[:, :1] / 2},
        "action": actions.astype(np.float32),
    }


def request_at(episode, step):
    """What a client would send at a recorded step."""
    frames = {f"observation/{name}": episode.frames(name, [step])[0] for name in episode.dataset.cameras}
    fields = {name: episode.field(name)[step] for name in episode.dataset.fields if name.startswith("observation/")}
    return frames | fields | {"prompt": episode.instruction}


@contextlib.contextmanager
def running(server):
    """Enters an asynchronous context in a thread of its own, and yields its value."""
    value, stop = Future(), threading.Event()

    async def hold():
        async with server as entered:
            value.set_result(entered)
            await asyncio.to_thread(stop.wait)

    with ThreadPoolExecutor(1) as thread:
        held = thread.submit(asyncio.run, hold())
        try:
            yield next(as_completed([value, held])).result()
        finally:
            stop.set()
            held.result()


@contextlib.contextmanager
def serving(policy, api_key=""):
    """Yields the address of a server on a free port of this machine."""
    from visuomotor.policy.server import listening

    with running(listening(policy, "127.0.0.1", 0, api_key)) as port:
        yield f"ws://127.0.0.1:{port}"


def train_arguments(data, workdir, preset="terra/debug", **settings):
    """`visuomotor train terra/debug`, with `a__b=1` standing for --config.a.b=1."""
    paths = [word for path in (data if isinstance(data, list) else [data]) for word in ("--data", str(path))]
    overrides = [f"--config.{key.replace('__', '.')}={value}" for key, value in settings.items()]
    return ["train", preset, *paths, "--workdir", str(workdir), *overrides]


def train(data, workdir, **settings):
    assert cli.main(train_arguments(data, workdir, **settings)) == 0
    return workdir


def refusal(capsys, arguments):
    """The one message with which a command fails."""
    capsys.readouterr()
    assert cli.main([str(word) for word in arguments]) == 1
    output = capsys.readouterr().err
    assert output.count("visuomotor: error: ") == 1 and "Traceback" not in output
    return output.partition("visuomotor: error: ")[2]


def python(*arguments, **options):
    result = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def assert_trees_equal(actual, expected):
    jax.tree.map(np.testing.assert_array_equal, actual, expected)
