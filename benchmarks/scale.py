"""The loader at the paper's scale: the `terra` mixture's 29 sources, with 50 million steps in a synthetic index.

Each source has its built-in record's fields, with random values, and shards of 100 episodes. The shards hold
only a few small JPEGs, to which every step points. The index is made by the real code, but for its scan.
A fresh process then does what a new run does: it finds and opens the sources, splits them, computes exact action
statistics, and reads batches of frames with standard actions. `ratio` is 10 s over the time to the first batch.
"""

import argparse
import os
import resource
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.timing import emit, in_fresh_process

BATCH, SIZE, FRAMES, EPISODES_PER_SHARD, TARGET_SECONDS = 64, 32, 5, 100, 10
# Each source's steps in an episode, and its part of the whole. A few large ones dominate, as in the real mixture.
LARGE = {"fractal20220817_data": (44, 0.1), "kuka": (15, 0.2), "language_table": (16, 0.16), "bc_z": (140, 0.13)}
OTHER_LENGTH = 200


def write_sources(root: Path, steps: int) -> None:
    import re

    import google_crc32c
    import numpy as np
    import tensorflow_datasets as tfds

    import visuomotor
    from visuomotor.data import catalog, images, index
    from visuomotor.data.formats import rlds_scan

    rng = np.random.default_rng(0)
    pictures = [images.encode_jpeg(rng.integers(0, 256, (SIZE, SIZE, 3), np.uint8), 50) for _ in range(16)]
    offsets = np.cumsum([0, *map(len, pictures)])
    rows = np.array(
        [(at, len(data), google_crc32c.value(data)) for at, data in zip(offsets, pictures, strict=False)], index.FRAME
    )
    names = list(catalog.MIXTURES["terra"])
    rest = (1 - sum(share for _, share in LARGE.values())) / (len(names) - len(LARGE))
    for name in names:
        record, (length, share) = catalog.RECORDS[name], LARGE.get(name, (OTHER_LENGTH, rest))
        widths: dict[str, int] = {}
        for part, usual in {"translation": 3, "rotation": 3, "gripper": 1, "action": 3}.items():
            for field, last in re.findall(r"([^,\[]+)(?:\[(?:\d+:)?(\d+)\])?", getattr(record, part) or ""):
                widths[field] = max(
                    widths.get(field, 0), int(last) + (part == "gripper") if last else usual * (field not in widths)
                )

        def scan(*_: Any, record: Any = record, length: int = length, widths: dict[str, int] = widths) -> Any:
            count = EPISODES_PER_SHARD * length
            arrays = {
                f"field/{field}": rng.standard_normal((count, width), np.float32) for field, width in widths.items()
            }
            arrays |= {
                "id": rng.integers(2**64, size=EPISODES_PER_SHARD, dtype=np.uint64),
                "length": np.full(EPISODES_PER_SHARD, length),
            }
            arrays |= {"episode/success": np.ones(EPISODES_PER_SHARD)}
            yield arrays | {f"frames/{record.camera}": rng.choice(rows, count)}

        (folder := root / name / "0.1.0").mkdir(parents=True)
        camera = {"observation": {record.camera: tfds.features.Image(shape=(SIZE, SIZE, 3))}}
        tfds.features.FeaturesDict({"steps": tfds.features.Dataset(camera)}).save_config(str(folder))
        shards = -(-round(steps * share) // (EPISODES_PER_SHARD * length))
        for number in range(shards):
            (folder / f"{name}-train.tfrecord-{number:05d}-of-{shards:05d}").write_bytes(b"".join(pictures))
        rlds_scan.scan_shard = scan
        visuomotor.open_dataset(folder, workers=1)


def resident_gb() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 1e9


def measure(root: Path, batches: int) -> dict[str, Any]:
    began = time.perf_counter()  # Imports count towards the first batch.
    import numpy as np

    from visuomotor.config import DataConfig, TrainConfig
    from visuomotor.data import clips, loader, sampling
    from visuomotor.data.sources import open_sources
    from visuomotor.train.start import plan_data

    imported = time.perf_counter()
    config = TrainConfig(data=DataConfig(mixture="terra", pixels="preprocessed"))
    sources = open_sources(root, config.data, FRAMES)
    opened = time.perf_counter()
    splits, decided = plan_data(sources, config, np.zeros(0, np.uint64))
    planned = time.perf_counter()
    sampler = sampling.ClipSampler(
        sampling.clip_pools(sources, [split.train for split in splits]), decided["block"], BATCH, 0, True
    )

    def batch(n: int) -> Any:
        picks = sampler(n)
        return clips.read_clips(sources, picks, SIZE), sources[picks.source[0]].actions(picks)

    memory = {}
    for n, _ in enumerate(loader.prefetched(batch, range(batches), workers=1), 1):
        if n == 1:
            first = time.perf_counter() - began
        if n == 100 or n % (batches // 4) == 0:
            memory[n] = resident_gb()
    return {
        "sources": len(sources),
        "steps": sum(int(source.dataset.first_steps[-1]) for source in sources),
        "episodes": sum(len(source.dataset) for source in sources),
        "seconds": {
            "imports": imported - began,
            "opening": opened - imported,
            "splits_and_statistics": planned - opened,
        },
        "first_batch_seconds": first,
        "resident_gb_at_batch": memory,
        "peak_memory_gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9,
        "ratio": TARGET_SECONDS / first,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=50_000_000)
    parser.add_argument("--batches", type=int, default=20_000)
    parser.add_argument("--only", nargs=2, metavar=("write|measure", "DIR"))
    arguments = parser.parse_args()
    if arguments.only:
        job, root = arguments.only[0], Path(arguments.only[1])
        os.environ["VISUOMOTOR_CACHE"] = str(root / "cache")
        emit(
            measure(root / "data", arguments.batches)
            if job == "measure"
            else write_sources(root / "data", arguments.steps) or {}
        )
        return
    with tempfile.TemporaryDirectory() as scratch:
        sizes = ["--steps", arguments.steps, "--batches", arguments.batches]
        in_fresh_process(__spec__.name, *sizes, "--only", "write", scratch)
        emit(in_fresh_process(__spec__.name, *sizes, "--only", "measure", scratch))


if __name__ == "__main__":
    main()
