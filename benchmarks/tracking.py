"""SAM 2 from one click: boxes against the simulator's truth, speed against transformers' own use, and real videos.

The click is on the deepest point of the object's mask, in the first frame that shows it. Tuned on --seed 100.
The recording is made by `make bench-annotate`. Work is kept in the cache, so the benchmark resumes.
"""

import argparse
import time

import cv2
import numpy as np
import torch
import transformers

from benchmarks.annotate import recorded
from benchmarks.timing import SHARED_RECORDINGS, emit
from robointer_jax import boxes, open_annotations, open_project
from robointer_jax.annotate.sam import Sam
from robointer_jax.overlay import write_videos
from robointer_jax.settings import Annotating
from robointer_jax.sheet import Click
from robointer_jax.simulated import tasks_with_objects
from visuomotor.files import local_cache

PEER_TASKS, PEER_FRAMES = slice(None, None, 6), 10
# An episode, and a point on its object in the first frame.
REAL = {
    SHARED_RECORDINGS.parents[1] / "droid_clips" / "videos": {
        "train/0/0": (0.495, 0.37),
        "train/1/0": (0.69, 0.39),
        "train/3/0": (0.578, 0.825),
        "train/4/0": (0.566, 0.735),
        "val/199/1": (0.68, 0.61),
        "train/1/1": (0.753, 0.23),
        "train/4/1": (0.32, 0.71),
        "val/199/0": (0.47, 0.52),
    },
    SHARED_RECORDINGS: {
        "episode_000000": (0.71, 0.53),
        "episode_000009": (0.655, 0.53),
        "episode_000019": (0.69, 0.5),
        "episode_000028": (0.68, 0.4),
    },
}


def click_on(truth, frames):
    """With its frame counted among `frames`."""
    place, mask = next((n, mask) for n, frame in enumerate(frames) if (mask := truth.masks[frame][0]).any())
    depth = cv2.distanceTransform(np.pad(mask, 1).view(np.uint8), cv2.DIST_L2, 5)[1:-1, 1:-1]
    y, x = (np.add(np.unravel_index(depth.argmax(), depth.shape), 0.5) / depth.shape).tolist()
    return Click(frame=place, x=x, y=y)


def mean_iou(found, truth):
    """Over the frames that show the object. Where it is missed, 0."""
    return np.nan_to_num(boxes.iou(found, truth))[~np.isnan(truth[:, 0, 0])].mean()


def accuracy(data, truths, workdir):
    with open_project(data, workdir) as project:
        for number, truth in enumerate(truths):
            project.mark(number, clicks=[click_on(truth, range(len(truth)))])
        project.measure()
        found = [project.sheet(key).objects[1].boxes for key in project.summaries]
    scores = {one.instruction: mean_iou(ours, one.object_boxes) for ours, one in zip(found, truths, strict=True)}
    return {"box_iou": np.mean(list(scores.values())), "tasks": scores}


def whole_frames(name):
    """SAM 2 as transformers sets it up: whole frames at 1024 pixels."""
    model = transformers.Sam2VideoModel.from_pretrained(name).eval()
    mean, deviation, size = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225]), model.image_size

    def track(frames, length, clicks):
        [click], images = clicks, np.stack([cv2.resize(frames(n), (size, size)) for n in range(length)])
        video = torch.from_numpy((images / np.float32(255) - mean) / deviation).permute(0, 3, 1, 2)
        session = transformers.Sam2VideoInferenceSession(video, size, size, dtype=torch.float32)
        point = {
            "point_coords": torch.tensor([[[[click.x, click.y]]]]) * size,
            "point_labels": torch.ones(1, 1, 1).int(),
        }
        session.add_point_inputs(session.obj_id_to_idx(1), click.frame, point)
        session.obj_with_new_inputs = [1]
        for output in model.propagate_in_video_iterator(session, click.frame):
            yield output.frame_idx, cv2.resize(output.pred_masks[0, 0].numpy(), frames(0).shape[1::-1]) > 0

    return track


def against_the_peer(annotations, truths):
    """On a few frames from all over each episode, since the peer is slow. So few make our clicked frame count more."""
    results, usual = {}, Annotating()
    for name, track in (("ours", Sam(usual.tracker, usual.tracker_size)), ("peer", whole_frames(usual.tracker))):
        scores, spent = [], 0
        for truth in truths:
            chosen = np.linspace(0, len(truth) - 1, PEER_FRAMES).astype(int)
            frames, found = (
                annotations.footage.episode_of(truth).frames("image", chosen),
                np.full((len(chosen), 2, 2), np.nan),
            )
            began = time.perf_counter()
            for frame, mask in track(frames.__getitem__, len(chosen), [click_on(truth, chosen)]):
                found[frame] = boxes.box_of(mask)
            spent += time.perf_counter() - began
            scores.append(mean_iou(found, truth.object_boxes[chosen]))
        results[name] = {"box_iou": np.mean(scores), "frames_per_second": PEER_FRAMES * len(truths) / spent}
    return results | {"ratio": results["ours"]["frames_per_second"] / results["peer"]["frames_per_second"]}


def real_videos(folder):
    """To look at: these have no truth."""
    for data, clicks in REAL.items():
        with open_project(data, workdir := folder / data.name) as project:
            for summary in project.summaries.values():
                if summary.name in clicks:
                    project.click(summary.name, 0, *clicks[summary.name])
                else:
                    project.mark(summary.name, verdict="rejected")
            project.measure()
        print("Wrote", write_videos(open_annotations(workdir), folder / f"{data.name} overlays"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--parts", default="real,accuracy,peer")
    arguments, results = parser.parse_args(), {}
    annotations = open_annotations(data := recorded(tasks_with_objects(), 1, arguments.seed))
    truths, folder = list(annotations), local_cache() / "bench-tracking"
    if "real" in arguments.parts and SHARED_RECORDINGS.exists():
        real_videos(folder)
    if "accuracy" in arguments.parts:
        results |= accuracy(data, truths, folder / f"seed {arguments.seed}")
    if "peer" in arguments.parts:
        results |= against_the_peer(annotations, truths[PEER_TASKS])
    emit(results)
