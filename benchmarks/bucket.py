"""Clips a second from MinIO on loopback, with and without 30 ms added to each request.

The server and the proxy that adds the delay share the loader's cores. `ratio` is the worst share of the undelayed speed
that is kept, over RLDS shards, LeRobot video and a feature column.
"""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks import emulators
from benchmarks.timing import SHARED_RECORDINGS, default_data, emit, in_fresh_process

BATCH, DELAY, WARM_UP_SECONDS, TIMED_SECONDS = 32, 0.03, 3, 15
ROOT = f"s3://{emulators.BUCKET}"


def batches_of(kind: str) -> Iterator[Any]:
    import numpy as np

    import visuomotor
    from visuomotor.backbones.features import CachedFeatures
    from visuomotor.data import clips, columns, loader, sampling

    if kind != "column":
        return iter(visuomotor.clip_batches(visuomotor.open_dataset(f"{ROOT}/{kind}"), BATCH, cache_bytes=0))
    source = clips.ClipSource(visuomotor.open_dataset(f"{ROOT}/rlds"))
    episodes, shape = np.arange(len(source.dataset)), (16, 768)
    os.environ["VISUOMOTOR_CACHE"] = f"{ROOT}/cache"
    column = columns.Column(columns.Parts(source, episodes), {}, shape, "float16")
    column.build(lambda some: (np.ones((length, *shape)) for length in source.dataset.lengths[some]), "Writing")
    sampler = sampling.ClipSampler([sampling.ClipPool(0, source, episodes)], [1], BATCH, seed=0)
    features, threads = CachedFeatures([[column]]), loader.batches_at_once(0, BATCH, remote=True)
    return iter(loader.prefetched(lambda n: features.clean(sampler(n)), range(2**40), threads))


def measure(kind: str, seconds: float) -> dict[str, float]:
    batches, clips = batches_of(kind), []
    for duration in (WARM_UP_SECONDS, seconds) if seconds else ():
        began, count = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - began) < duration:
            next(batches)
            count += BATCH
        clips.append(count)
    return {"clips_per_second": clips[-1] / elapsed, "clips": sum(clips)} if clips else {}


def upload() -> list[str]:
    from visuomotor import storage

    folders = {"rlds": Path(default_data()), "lerobot": SHARED_RECORDINGS.parents[1] / "lerobot" / "cr5_v21"}
    for name, folder in folders.items():
        storage.copy_files(folder, storage.any_path(f"{ROOT}/{name}"), list(storage.list_files(folder)))
    return [*(name for name, folder in folders.items() if folder.exists()), "column"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs=2, metavar=("KIND", "SECONDS"))
    if only := parser.parse_args().only:
        emit(measure(only[0], float(only[1])))
        os._exit(0)  # Without waiting for the batches that are under way.
    if not emulators.MINIO:
        sys.exit("This needs MinIO: micromamba create -p ./.venv-minio -c conda-forge minio-server")
    results: dict[str, Any] = {}
    with tempfile.TemporaryDirectory() as scratch, emulators.server("s3", Path(scratch) / "server") as port:
        proxy = emulators.Proxy(port)
        os.environ.update(emulators.endpoint("s3", proxy.port), VISUOMOTOR_CACHE=f"{scratch}/cache")
        for kind in upload():
            in_fresh_process(__spec__.name, "--only", kind, 0)  # Builds the index and the column.
            results[kind] = runs = {}
            for name, proxy.delay in {"direct": 0.0, "delayed": DELAY}.items():
                proxy.requests = proxy.bytes = 0
                run = in_fresh_process(__spec__.name, "--only", kind, TIMED_SECONDS)
                clips = run.pop("clips")  # Start-up and the unfinished batches count against these.
                runs[name] = run | {
                    "requests_per_clip": proxy.requests / clips,
                    "kb_per_clip": proxy.bytes / clips / 1e3,
                }
            runs["ratio"] = runs["delayed"]["clips_per_second"] / runs["direct"]["clips_per_second"]
    emit(results | {"ratio": min(runs["ratio"] for runs in results.values())})


if __name__ == "__main__":
    main()
