"""Labelling from an empty cache, against decoding the same frames and running the backbone over them."""

import argparse
import os
import tempfile
import time
from pathlib import Path

import numpy as np

import terra_jax
import visuomotor
from benchmarks.timing import SHARED_RECORDINGS, emit
from visuomotor.backbones.features import feature_column, view_features
from visuomotor.data.clips import ClipSource
from visuomotor.data.columns import Parts


def seconds(work) -> float:
    """With an empty cache of columns. Compiled programs are kept."""
    with tempfile.TemporaryDirectory() as cache:
        os.environ["VISUOMOTOR_CACHE"] = cache
        return work(Path(cache))


def compare(name: str, data: Path) -> dict[str, float]:
    tokenizer = terra_jax.load(name)
    tokenizer.encode(np.zeros((2, 5, 32, 32, 3), np.uint8))

    def extraction(_: Path) -> float:
        dataset = visuomotor.open_dataset(data)
        column = feature_column(Parts(ClipSource(dataset), np.arange(len(dataset))), tokenizer.extractor, "")
        began = time.perf_counter()
        column.build(lambda episodes: view_features(dataset, tokenizer.extractor, 0, episodes), "Features")
        return time.perf_counter() - began

    def labelling(cache: Path) -> float:
        """All of the call: loading the tokenizer, the column and the parquet file."""
        visuomotor.open_dataset(data)
        began = time.perf_counter()
        terra_jax.label(name, data, cache / "labels")
        return time.perf_counter() - began

    frames = int(visuomotor.open_dataset(data).lengths.sum())
    rates = {work.__name__: frames / seconds(work) for work in (extraction, labelling)}
    return rates | {"frames": frames, "ratio": rates["labelling"] / rates["extraction"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tokenizers", nargs="*", default=["runs/demo"], help="default: the run of `make demo`")
    parser.add_argument("--data", type=Path, default=SHARED_RECORDINGS)
    arguments = parser.parse_args()
    results = {name: compare(name, arguments.data) for name in arguments.tokenizers}
    emit(results | {"ratio": min(one["ratio"] for one in results.values())})


if __name__ == "__main__":
    main()
