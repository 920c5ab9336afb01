"""Random clips of paper-size features from a warm local column, against ArrayRecord and TensorStore."""

import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import tensorstore
from array_record.python import array_record_module

import visuomotor
from benchmarks.timing import default_data, emit
from visuomotor.backbones.features import CachedFeatures
from visuomotor.data.clips import ClipSource, Picks
from visuomotor.data.columns import Column, Parts
from visuomotor.data.sampling import ClipPool, ClipSampler

SHAPE = (16, 768)


def array_record_reader(folder: Path, rows: np.ndarray) -> Callable[[np.ndarray], Any]:
    path = str(folder / "rows.array_record")
    writer = array_record_module.ArrayRecordWriter(path, "group_size:1,uncompressed")
    for row in rows:
        writer.write(row.tobytes())
    writer.close()
    reader = array_record_module.ArrayRecordReader(path, "readahead_buffer_size:0")
    return lambda firsts: b"".join(reader.read((firsts[:, None] + np.arange(5)).ravel().tolist()))


def tensorstore_reader(folder: Path, rows: np.ndarray) -> Callable[[np.ndarray], Any]:
    inner = {"chunk_shape": [1, *SHAPE], "codecs": [{"name": "bytes"}, {"name": "crc32c"}]}
    metadata = {
        "codecs": [{"name": "sharding_indexed", "configuration": inner}],
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [1024, *SHAPE]}},
    }
    spec = {"driver": "zarr3", "kvstore": f"file://{folder}/rows.zarr", "metadata": metadata}
    store = tensorstore.open(spec, create=True, dtype="float16", shape=rows.shape).result()
    store.write(rows).result()
    return lambda firsts: np.stack([read.result() for read in [store[n : n + 5].read() for n in firsts]])


def clips_per_second(read: Callable[[Picks], Any], batches: list[Picks]) -> float:
    read(batches[0])
    began = time.perf_counter()
    for picks in batches:
        read(picks)
    return sum(len(picks.start) for picks in batches) / (time.perf_counter() - began)


def main() -> None:
    source = ClipSource(visuomotor.open_dataset(default_data()))
    firsts = source.dataset.first_steps
    rows = np.random.default_rng(0).random((firsts[-1], *SHAPE), np.float32).astype(np.float16)
    sampler = ClipSampler([ClipPool(0, source, np.arange(len(source.dataset)))], [1], batch_size=64, seed=0)
    batches = [sampler(n) for n in range(300)]
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["VISUOMOTOR_CACHE"] = scratch
        column = Column(Parts(source, np.arange(len(source.dataset))), {}, SHAPE, "float16")
        column.build(lambda episodes: (rows[firsts[n] : firsts[n + 1]] for n in episodes), "Writing")
        rates = {"ours": clips_per_second(CachedFeatures([[column]]).clean, batches)}
        for name, make in {"array_record": array_record_reader, "tensorstore": tensorstore_reader}.items():
            read = make(Path(scratch), rows)  # The peers get the same layout: five neighbouring rows a clip.
            rates[name] = clips_per_second(lambda p, read=read: read(firsts[p.episode] + p.start), batches)
    emit({"clips_per_second": rates, "ratio": rates["ours"] / max(rates["array_record"], rates["tensorstore"])})


if __name__ == "__main__":
    main()
