"""Speed and memory of RoboInter's readers, the VQA generators and control videos, and what a blind model scores.

The released formats are stood in for by the tests' synthetic episodes, at DROID's mean length.
"""

import json
import pickle
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cv2
import lmdb
import numpy as np

from benchmarks.annotate import recorded
from benchmarks.timing import emit, seconds
from robointer_jax import Perturbation, control_video, controls_of, open_annotations, read_vqa, score_vqa, write_vqa
from tests import robointer_release as release
from tests.blind import VISUAL, blind, one_letter
from visuomotor.sim.recording import DEFAULT_TASKS

FRAMES, EPISODES, DISTINCT = 300, (1_000, 10_000), 200
MEASURED = """import sys, threading, time
from visuomotor import cli

peak = 0
def watch():  # Without the pages of mapped files, which the system takes back.
    global peak
    while True:
        peak = max(peak, int(open("/proc/self/status").read().split("RssAnon:")[1].split()[0]))
        time.sleep(0.05)

threading.Thread(target=watch, daemon=True).start()
assert cli.main(sys.argv[1:]) == 0
print(peak)"""


def through_the_command(source, output, *options):
    """With the start of the process."""
    began = time.perf_counter()
    command = [sys.executable, "-c", MEASURED, "vqa", source, "--output", output, *options]
    kibibytes = int(subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()[-1])
    spent, counts = time.perf_counter() - began, json.loads((output / "vqa.json").read_text())["questions"]
    items = sum(sum(splits.values()) for splits in counts.values())
    return {"items": items, "items_per_second": items / spent, "peak_mb": kibibytes / 1024}


def readers(scratch, raws, records):
    """Episodes a second. Python's own unpickler, which neither restricts nor checks, is there for scale."""
    paths = {
        "lmdb": release.write_lmdb(scratch / "few", records),
        "pickle": release.write_raw(scratch / "few.pkl", raws),
        "lerobot": release.write_release(scratch / "lerobot", records, videos=False),
    }
    with lmdb.open(str(paths["lmdb"]), readonly=True, lock=False) as store, store.begin() as transaction:
        plain = seconds(lambda: [len(pickle.loads(value)) for _, value in transaction.cursor()], 3)
    times = {name: seconds(lambda path=path: list(open_annotations(path)), 3) for name, path in paths.items()}
    return {name: len(raws) / spent for name, spent in (times | {"unrestricted_lmdb": plain}).items()}


def drawn_by_opencv(controls, frames, size):
    """The same picture, a call for each point."""
    video = np.zeros((len(frames), size, size, 3), np.uint8)
    points, path = ((np.nan_to_num(values, nan=-1) * size).astype(np.int32) for values in controls)
    for picture, frame in zip(video, frames, strict=True):
        for point in points[frame].tolist():
            cv2.circle(picture, point, size // 112, (0, 0, 255), cv2.FILLED)
        cv2.polylines(picture, [path[max(frame - 9, frames[0]) : frame + 1]], False, (0, 255, 0), size // 112)
        cv2.circle(picture, path[frame].tolist(), size // 45, (255, 0, 0), cv2.FILLED)
    return video


def control_videos(annotations):
    """Perturbed clips of 17 frames a second, beside unperturbed ones by OpenCV and decoding the clip's own frames."""
    controls, frames, episode = (
        controls_of(annotations[1]),
        range(10, 27),
        annotations.footage.episode_of(annotations[1]),
    )
    results = {"decoding_224": 1 / seconds(lambda: episode.frames("image", frames), 50)}
    for size in (112, 224, 480):
        results[f"ours_{size}"] = 1 / seconds(
            lambda size=size: control_video(controls, frames, size, Perturbation()), 200
        )
        results[f"opencv_{size}"] = 1 / seconds(lambda size=size: drawn_by_opencv(controls, frames, size), 200)
    return results | {"episodes_prepared": 1 / seconds(lambda: controls_of(annotations[1]), 5)}


def chance(annotations, folder):
    write_vqa(annotations, folder, images=False, val_fraction=0.5, per_episode=4)
    train, val = ([item for item in read_vqa(folder, split) if item.task.name in VISUAL] for split in ("train", "val"))
    models = {"always_A_or_Yes": one_letter("A"), "blind": blind(train)}
    scores = {name: score_vqa(val, {item.id: model(item) for item in val}) for name, model in models.items()}
    return {
        task: {name: rows[task]["accuracy"] for name, rows in scores.items()}
        | {"questions": scores["blind"][task]["questions"]}
        for task in VISUAL
    }


if __name__ == "__main__":
    simulated = open_annotations(recording := recorded(DEFAULT_TASKS, 20, 0))
    raws = {f"{number}_exterior_image_1_left": release.random_episode(number, FRAMES) for number in range(DISTINCT)}
    records = {name: release.records_of(raw) for name, raw in raws.items()}
    values = list(map(pickle.dumps, records.values()))
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        results = {"episodes_read_per_second": readers(scratch, raws, records)}
        for count in EPISODES:
            many = ((f"{number}_exterior_image_1_left", values[number % DISTINCT]) for number in range(count))
            source = release.write_lmdb(scratch / f"lmdb{count}", many)
            results[f"text_{count}"] = through_the_command(source, scratch / f"text{count}", "--no-images")
        results["simulated_text"] = through_the_command(recording, scratch / "simulated", "--no-images")
        results["simulated_pictures"] = through_the_command(recording, scratch / "pictures")
        emit(
            results
            | {"control_clips_per_second": control_videos(simulated), "chance": chance(simulated, scratch / "c")}
        )
