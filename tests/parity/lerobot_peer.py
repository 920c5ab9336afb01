"""Runs in lerobot's environment: `OUT SHARED` writes datasets into OUT, then pickles what lerobot reads from each.

The release that is imported decides the formats. An episode is a dict of `columns`, `task`, `steps` (a sample),
`frames` (by camera, at those steps) and `shown` (the number of the frame that lerobot's timestamps select for each).
"""

import json
import pickle
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from lerobot.datasets.lerobot_dataset import CODEBASE_VERSION, LeRobotDataset
from lerobot.datasets.video_utils import decode_video_frames

V3 = CODEBASE_VERSION == "v3.0"
CAMERAS = {"observation.images.top": (64, 96), "observation.images.wrist": (80, 64)}


def write(root, dtype):
    """Three episodes with two tasks. No two frames are alike, and neither are a frame's channels."""
    features = {
        key: {"dtype": dtype, "shape": (*size, 3), "names": ["height", "width", "channels"]}
        for key, size in CAMERAS.items()
    }
    features["observation.state"] = {"dtype": "float32", "shape": (4,), "names": None}
    features["action"] = {"dtype": "float32", "shape": (3,), "names": None}
    dataset = LeRobotDataset.create("local/written", 30, features, root=root, use_videos=dtype == "video")
    rng = np.random.default_rng(0)
    for length, task in [(13, "push the block"), (20, "öffne die Tür"), (7, "push the block")]:
        for _ in range(length):
            frame = {key: rng.standard_normal(*features[key]["shape"], np.float32) for key in features.keys() - CAMERAS}
            for key, (height, width) in CAMERAS.items():
                frame[key] = rng.integers(0, 256, (height // 16, width // 16, 3), np.uint8).repeat(16, 0).repeat(16, 1)
            dataset.add_frame(frame | {"task": task}) if V3 else dataset.add_frame(frame, task)
        dataset.save_episode()
    if V3:
        dataset.finalize()
    return root


def pixels(frames):
    return (frames * 255).round().byte().movedim(1, -1).numpy()


def sample(length):
    return sorted({*range(0, length, 1 + length // 20 * 3), length - 1})


def through_the_dataset_class(root, **options):
    dataset = LeRobotDataset("local/read", root, video_backend="torchcodec", **options)
    table = dataset.hf_dataset.remove_columns(dataset.meta.image_keys)[:]
    table = {
        key: np.array(values) if isinstance(values[0], str) else torch.stack(values).numpy()
        for key, values in table.items()
    }
    for number in np.unique(table["episode_index"]):
        rows = np.flatnonzero(table["episode_index"] == number)
        nearest = np.round(table["timestamp"][rows].astype(float) * dataset.fps).astype(int)
        steps = [step for step in sample(len(rows)) if nearest[step] < len(rows)]  # lerobot raises past the end.
        items = [dataset[int(rows[step])] for step in steps]
        yield {
            "columns": {key: values[rows] for key, values in table.items()},
            "task": items[0]["task"],
            "steps": steps,
            "shown": nearest[steps].tolist(),
            "frames": {key: pixels(torch.stack([item[key] for item in items])) for key in dataset.meta.camera_keys},
        }


def through_the_decoder(root):
    """For a dataset with one camera's files and one episode a file, from the parquet rows and lerobot's decoder."""
    info = json.loads((root / "meta" / "info.json").read_text())
    if V3:
        tasks = pd.read_parquet(root / "meta" / "tasks.parquet").reset_index()
    else:
        tasks = pd.read_json(root / "meta" / "tasks.jsonl", lines=True)
    for table, video in zip(sorted(root.glob("data/*/*.parquet")), sorted(root.rglob("*.mp4")), strict=True):
        rows = pd.read_parquet(table)
        [camera] = info["features"].keys() & video.parts
        nearest = np.round(rows["timestamp"].to_numpy(float) * info["fps"]).astype(int)
        steps = [step for step in sample(len(rows)) if nearest[step] < len(rows)]
        frames = decode_video_frames(video, rows["timestamp"][steps].tolist(), 1e-4, "torchcodec")
        yield {
            "columns": {key: np.stack(rows[key]) for key in info["features"] if key in rows},
            "task": tasks.set_index("task_index")["task"][rows["task_index"][0]],
            "steps": steps,
            "shown": nearest[steps].tolist(),
            "frames": {camera: pixels(frames)},
        }


def main(out, shared):
    written = {"video_v30": "video", "image_v30": "image"} if V3 else {"image_v21": "image"}
    readers = {name: through_the_dataset_class(write(out / name, dtype)) for name, dtype in written.items()}
    if shared.exists() and V3:
        readers["fractal_v30"] = through_the_dataset_class(shared / "fractal_v30")
        readers["bridge_v30"] = through_the_decoder(shared / "bridge_v30")  # Its episodes do not name their files.
        readers["droid_v30"] = through_the_decoder(shared / "droid_v30")  # The class needs every declared camera.
    elif shared.exists():
        readers["cr5_v21"] = through_the_dataset_class(shared / "cr5_v21", episodes=list(range(8)), tolerance_s=5)
        readers["gr1_sim_v20"] = through_the_decoder(shared / "gr1_sim_v20")  # The class needs every declared camera.
    if not V3:
        readers["annotated"] = through_the_dataset_class(out / "annotated")
    for name, episodes in readers.items():
        (out / f"{name}.pickle").write_bytes(pickle.dumps(list(episodes)))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
