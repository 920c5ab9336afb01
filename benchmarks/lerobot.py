"""Clips a second against lerobot's LeRobotDataset in a PyTorch DataLoader, from the same 640x480 v3.0 files.

Both give batches of 32 shuffled clips: 5 frames at stride 3 and 224 px, with 12 actions, on 2 cores. The video is AV1
with a keyframe every 2 frames, as lerobot records it, or H.264 with one every 250. `ratio` is the worse of the two with
our frame cache off, as for a dataset far larger than memory; `cached_ratio` is with the default cache, which these
files fit in. The peer's start-up time and memory include importing a CUDA build of PyTorch.
"""

import argparse
import json
import os
import resource
import subprocess
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from benchmarks.timing import SHARED_RECORDINGS, default_data, emit, in_fresh_process

BATCH, SIZE, FRAMES, STRIDE, WORKERS = 32, 224, 5, 3, 2
SPAN = STRIDE * (FRAMES - 1)
WARM_UP_SECONDS, TIMED_SECONDS = 8, 20
CAMERA, HEIGHT, WIDTH, FPS, ACTION_DIM = "observation.images.top", 480, 640, 10, 7
REPOSITORY = Path(__file__).parents[1]
PEER = REPOSITORY / ".venv-lerobot"


def with_lerobot(module: str, *arguments: Any, packages: str = "") -> str:
    """What a module prints in lerobot's environment, offline and with a cache of its own.

    `packages` names a folder of that environment whose releases come first.
    """
    with tempfile.TemporaryDirectory() as cache:
        environment = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
        environment |= {"HF_HUB_OFFLINE": "1", "HF_HOME": cache, "PYTHONPATH": packages and str(PEER / packages)}
        command = [PEER / "bin" / "python", "-m", module, *map(str, arguments)]
        result = subprocess.run(command, cwd=REPOSITORY, env=environment, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(result.stderr)
    return result.stdout


def ours(path: str, **options: int) -> Iterator[Any]:
    import visuomotor

    dataset = visuomotor.open_dataset(path)
    return iter(
        visuomotor.clip_batches(dataset, BATCH, size=SIZE, frames=FRAMES, stride=STRIDE, workers=WORKERS, **options)
    )


def peer(path: str) -> Iterator[Any]:
    import torch
    from lerobot.datasets.lerobot_dataset import LeRobotDataset
    from torch.utils.data import DataLoader, RandomSampler, Subset
    from torchvision.transforms.v2.functional import resize

    def shrink(frames: Any) -> Any:
        # lerobot gives floats. Bytes resize faster, and the cast to them is fastest by way of int16.
        return resize(frames.mul_(255).short().byte(), [SIZE, SIZE], antialias=True)

    offsets = {CAMERA: [n * STRIDE / FPS for n in range(FRAMES)], "action": [n / FPS for n in range(SPAN)]}
    dataset = LeRobotDataset(
        "local/clips", path, image_transforms=shrink, delta_timestamps=offsets, video_backend="torchcodec"
    )
    bounds = [(episode["dataset_from_index"], episode["dataset_to_index"]) for episode in dataset.meta.episodes]
    clips = Subset(dataset, [start for first, end in bounds for start in range(first, end - SPAN)])
    sampler = RandomSampler(clips, num_samples=10**9)  # One shuffle after another, so the workers never wait.
    torch.set_num_threads(1)  # On two cores, more workers gain nothing and more threads are slower.
    loader = DataLoader(clips, BATCH, sampler=sampler, num_workers=WORKERS, persistent_workers=True)
    return ({"frames": batch[CAMERA].movedim(2, -1), "actions": batch["action"]} for batch in loader)


CONTENDERS = {"peer": peer, "uncached": lambda path: ours(path, cache_bytes=0), "cached": ours}


def memory_with_workers() -> int:
    """Bytes held by this process and its children, with the pages they share counted once. Linux only."""
    import multiprocessing

    processes = [os.getpid(), *(child.pid for child in multiprocessing.active_children())]
    reports = [Path(f"/proc/{process}/smaps_rollup").read_text() for process in processes]
    return 1024 * sum(int(report.partition("\nPss:")[2].split()[0]) for report in reports)


def rate(batches: Iterator[Any], seconds: float) -> float:
    """Clips a second over whole rounds of one batch a worker, because the workers finish together."""
    began, clips = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - began) < seconds:
        clips += sum(len(next(batches)["frames"]) for _ in range(WORKERS))
    return clips / elapsed


def measure(who: str, path: str) -> dict[str, float]:
    began = time.perf_counter()  # Imports count towards the first batch.
    batches = CONTENDERS[who](path)
    first = next(batches)
    first_batch = time.perf_counter() - began
    assert first["frames"].shape == (BATCH, FRAMES, SIZE, SIZE, 3) and first["actions"].shape[:2] == (BATCH, SPAN)
    rate(batches, WARM_UP_SECONDS)
    speed = rate(batches, TIMED_SECONDS)
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    for _ in range(2 * WORKERS):  # Sampling takes time, so it comes last.
        next(batches)
        memory = max(memory, memory_with_workers())
    return {"clips_per_second": speed, "first_batch_seconds": first_batch, "peak_memory_gb": memory / 1e9}


def encode(frames: Iterable[Any], path: Path, codec: str, **options: str) -> None:
    import av

    with av.open(path, "w") as video:
        stream = video.add_stream(codec, FPS, options, width=WIDTH, height=HEIGHT, pix_fmt="yuv420p")
        for frame in frames:
            video.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        video.mux(stream.encode())


def recordings(scratch: Path) -> list[str]:
    """One AV1 video an episode: real recordings where they are at hand, and the rescaled sample elsewhere."""
    videos = sorted((SHARED_RECORDINGS.parents[1] / "lerobot" / "cr5_v21").rglob("*.mp4"))
    if not videos:
        import cv2

        import visuomotor

        dataset = visuomotor.open_dataset(default_data())
        videos = [scratch / f"{number}.mp4" for number in range(8)]
        for video, episode in zip(videos, dataset, strict=False):
            frames = episode.frames(dataset.camera, range(len(episode)))
            encode((cv2.resize(frame, (WIDTH, HEIGHT)) for frame in frames), video, "libsvtav1", g="2", crf="30")
    return list(map(str, videos))


def lay_out(scratch: Path, videos: list[Path]) -> dict[str, str]:
    """The two datasets, each with every episode in one video file. lerobot writes the metadata."""
    import av
    import numpy as np
    import pandas as pd
    from lerobot.datasets.lerobot_dataset import LeRobotDatasetMetadata
    from lerobot.datasets.video_utils import concatenate_video_files

    def decoded(path: Path) -> Iterator[Any]:
        with av.open(path) as video:
            yield from (frame.to_ndarray(format="rgb24") for frame in video.decode(video=0))

    def length(path: Path) -> int:
        with av.open(path) as video:
            return video.streams.video[0].frames

    lengths = list(map(length, videos))
    steps = np.concatenate([np.arange(count) for count in lengths])
    rows = {
        "action": list(np.random.default_rng(0).standard_normal((len(steps), ACTION_DIM), np.float32)),
        "timestamp": (steps / FPS).astype(np.float32),
        "frame_index": steps,
        "episode_index": np.repeat(range(len(lengths)), lengths),
        "index": range(len(steps)),
        "task_index": 0,
    }
    features = {
        CAMERA: {"dtype": "video", "shape": (HEIGHT, WIDTH, 3), "names": ["height", "width", "channels"]},
        "action": {"dtype": "float32", "shape": (ACTION_DIM,), "names": None},
    }
    paths, place = {}, {"chunk_index": 0, "file_index": 0}
    for name in ("av1_keyframe_2", "h264_keyframe_250"):
        meta = LeRobotDatasetMetadata.create("local/clips", FPS, features, root=scratch / name)
        table = meta.root / meta.data_path.format(**place)
        video = meta.root / meta.video_path.format(video_key=CAMERA, **place)
        for path in (table, video):
            path.parent.mkdir(parents=True)
        pd.DataFrame(rows).to_parquet(table)
        if name.startswith("av1"):
            concatenate_video_files(videos, video)
        else:
            encode((frame for path in videos for frame in decoded(path)), video, "libx264", g="250", sc_threshold="0")
        meta.update_video_info(CAMERA)
        meta.save_episode_tasks(["move"])
        for number, count in enumerate(lengths):
            first = sum(lengths[:number])
            span = place | {"from_timestamp": first / FPS, "to_timestamp": (first + count) / FPS}
            files = {f"data/{key}": value for key, value in place.items()}
            files |= {f"videos/{CAMERA}/{key}": value for key, value in span.items()}
            meta.save_episode(number, count, ["move"], {}, files)
        meta._close_writer()
        paths[name] = str(meta.root)
    return paths


def in_fresh_peer_process(*arguments: Any) -> dict[str, Any]:
    return json.loads(with_lerobot(__spec__.name, *arguments).splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs=2, metavar=("CONTENDER", "PATH"))
    parser.add_argument("--recordings", type=Path, metavar="DIR")
    parser.add_argument("--lay-out", type=Path, nargs="+", metavar=("DIR", "VIDEO"))
    arguments = parser.parse_args()
    if arguments.only:
        return emit(measure(*arguments.only))
    if arguments.recordings:
        return emit({"videos": recordings(arguments.recordings)})
    if arguments.lay_out:
        return emit({"paths": lay_out(arguments.lay_out[0], arguments.lay_out[1:])})
    results = {}
    with tempfile.TemporaryDirectory() as scratch:  # A child inherits its parent's peak memory, so this stays small.
        os.environ["VISUOMOTOR_CACHE"] = str(Path(scratch) / "cache")
        videos = in_fresh_process(__spec__.name, "--recordings", scratch)["videos"]
        for name, path in in_fresh_peer_process("--lay-out", scratch, *videos)["paths"].items():
            runs = {"peer": in_fresh_peer_process("--only", "peer", path)}
            runs |= {who: in_fresh_process(__spec__.name, "--only", who, path) for who in ("uncached", "cached")}
            ratios = {who: run["clips_per_second"] / runs["peer"]["clips_per_second"] for who, run in runs.items()}
            results[name] = runs | {"ratio": ratios["uncached"], "cached_ratio": ratios["cached"]}
    return emit(results | {key: min(result[key] for result in results.values()) for key in ("cached_ratio", "ratio")})


if __name__ == "__main__":
    main()
