"""Clips a second against a tf.data pipeline shaped like Octo's, from 256x256 and 640x480 JPEGs.

Both give batches of 32 shuffled clips: 5 frames at stride 3 and 224 px, with 12 actions, from verified records, on 2
threads. The peer needs about 12 GB of memory at 640x480.
"""

import argparse
import os
import resource
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.timing import SHARED_RECORDINGS, default_data, emit, in_fresh_process

BATCH, SIZE, FRAMES, STRIDE, THREADS, SHUFFLE_BUFFER = 32, 224, 5, 3, 2, 45_000
SPAN = STRIDE * (FRAMES - 1)
WARM_UP_BATCHES, TIMED_SECONDS = 10, 15


def ours(path: str, **cache: int) -> Iterator[Any]:
    import visuomotor

    shape = {"size": SIZE, "frames": FRAMES, "stride": STRIDE}
    return iter(visuomotor.clip_batches(visuomotor.open_dataset(path), BATCH, workers=THREADS, **shape, **cache))


def uncached(path: str) -> Iterator[Any]:
    """As on a dataset much larger than the frame cache. The `ratio` is this one's."""
    return ours(path, cache_bytes=0)


def peer(path: str) -> Iterator[Any]:
    os.environ["NO_GCE_CHECK"] = "true"  # TensorFlow would otherwise look for a cloud metadata server.
    import tensorflow as tf
    import tensorflow_datasets as tfds

    tfds.core.utils.gcs_utils._is_gcs_disabled = True

    def windows(episode: Any) -> Any:
        steps = episode["steps"]
        starts = tf.range(tf.maximum(tf.shape(steps["action"])[0] - SPAN, 0))[:, None]
        frames = tf.gather(steps["observation"]["image"], starts + STRIDE * tf.range(FRAMES))
        return {"frames": frames, "actions": tf.gather(steps["action"], starts + tf.range(SPAN))}

    def decode(clip: Any) -> Any:
        frames = tf.stack([tf.io.decode_jpeg(clip["frames"][n], channels=3) for n in range(FRAMES)])
        # Bilinear is the fastest antialiased filter here; Octo itself uses the slower Lanczos.
        resized = tf.image.resize(frames, (SIZE, SIZE), "bilinear", antialias=True)
        return clip | {"frames": tf.cast(tf.round(resized), tf.uint8)}

    episodes = tfds.builder_from_directory(path).as_dataset(
        split="train", shuffle_files=True, decoders={"steps": tfds.decode.SkipDecoding()}
    )
    clips = episodes.repeat().map(windows, THREADS, deterministic=False).unbatch().shuffle(SHUFFLE_BUFFER)
    return clips.map(decode, THREADS, deterministic=False).batch(BATCH).prefetch(2).as_numpy_iterator()


def measure(who: str, path: str) -> dict[str, float]:
    began = time.perf_counter()  # Imports count towards the first batch.
    batches = {"ours": ours, "uncached": uncached, "peer": peer}[who](path)
    first = next(batches)
    first_batch = time.perf_counter() - began
    assert first["frames"].shape == (BATCH, FRAMES, SIZE, SIZE, 3) and first["actions"].shape[:2] == (BATCH, SPAN)
    for _ in range(WARM_UP_BATCHES):
        next(batches)
    began, clips = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - began) < TIMED_SECONDS:
        clips += len(next(batches)["frames"])
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    return {"clips_per_second": clips / elapsed, "first_batch_seconds": first_batch, "peak_memory_gb": memory}


def prepare(scratch: Path) -> dict[str, str]:
    """The two datasets, indexed: real recordings where they are at hand, and the rescaled sample elsewhere."""
    import av
    import cv2
    import grain
    import numpy as np

    import visuomotor

    dataset = visuomotor.open_dataset(default_data())
    videos = sorted((SHARED_RECORDINGS.parents[1] / "lerobot" / "cr5_v21").rglob("*.mp4"))

    def episode(number: int, size: tuple[int, int]) -> dict[str, Any]:
        if videos:
            with av.open(videos[number]) as video:
                frames = [frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)]
        else:
            frames = list(dataset[number].frames(dataset.camera, range(len(dataset[number]))))
        actions = np.resize(dataset[number].actions, (len(frames), dataset.action_dim))
        return {"observation": {"image": np.stack([cv2.resize(frame, size) for frame in frames])}, "action": actions}

    paths = {}
    for size in [(256, 256), (640, 480)]:
        name, path = "{}x{}".format(*size), dataset.path
        if dataset.cameras[dataset.camera] != size[::-1]:
            episodes = grain.MapDataset.range(8).map(lambda number, size=size: episode(number, size))
            path = visuomotor.write_rlds(scratch / f"frames_{name}", episodes, episodes_per_shard=2, jpeg_quality=90)
        paths[name] = str(visuomotor.open_dataset(path).path)
    return paths


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs=2, metavar=("CONTENDER", "PATH"))
    parser.add_argument("--prepare", type=Path, metavar="DIR")
    arguments = parser.parse_args()
    if arguments.only or arguments.prepare:
        emit(measure(*arguments.only) if arguments.only else {"paths": prepare(arguments.prepare)})
        return
    results = {}
    with (
        tempfile.TemporaryDirectory() as scratch
    ):  # A child inherits its parent's peak memory, so this one stays small.
        for name, path in in_fresh_process(__spec__.name, "--prepare", scratch)["paths"].items():
            own = {who: in_fresh_process(__spec__.name, "--only", who, path) for who in ("peer", "ours", "uncached")}
            results[name] = own | {"ratio": own["uncached"]["clips_per_second"] / own["peer"]["clips_per_second"]}
    emit(results | {"ratio": min(result["ratio"] for result in results.values())})


if __name__ == "__main__":
    main()
