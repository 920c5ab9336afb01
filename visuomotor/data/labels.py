"""Labels: a model's output for the clip that begins at each step, as a column and as parquet."""

import dataclasses
import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import pyarrow.parquet
from jaxtyping import Int, Shaped

from visuomotor import hosts
from visuomotor.config import DataConfig
from visuomotor.data import budget
from visuomotor.data.clips import ClipSource
from visuomotor.data.columns import Column, Compute, Parts
from visuomotor.data.dataset import NO_ACTION, Dataset
from visuomotor.data.opening import warned
from visuomotor.data.sources import Paths, find_candidates, open_mixture, stride_of
from visuomotor.data.usable import usable_windows
from visuomotor.errors import UserError
from visuomotor.files import staged

FORMAT_VERSION = 1
METADATA_KEY = b"visuomotor"
_LEROBOT_KEYS = ("episode_index", "frame_index", "index")


def parts_to_label(paths: Paths, config: DataConfig, frames: int, recorded: Mapping[str, Any]) -> Iterator[Parts]:
    """Every filmed episode of every dataset, in all splits and whatever its record's filters say."""
    everything = {candidate.found.name: 1.0 for candidate in find_candidates(paths, config)}
    config = dataclasses.replace(config, weights=everything | config.weights)
    for _, _, dataset in open_mixture(paths, config, recorded=recorded):
        if not warned(dataset).camera_names:
            raise UserError(f"{dataset.path} has no camera. Leave it out with --config.data.weights.{dataset.name}=0.")
        unfiltered: Any = dict.fromkeys(("keep_if", "skip_first", "idle_below", "translation", "rotation", "gripper"))
        record = dataclasses.replace(dataset.record, action=NO_ACTION, **unfiltered)
        source = ClipSource(dataclasses.replace(dataset, record=record), stride_of(dataset, config), frames)
        if fault := source.why_empty():
            raise UserError(fault)
        yield Parts(source, np.flatnonzero(usable_windows(source.dataset).lengths))


def clips_at_each_step(
    source: ClipSource, episodes: Int[np.ndarray, " episodes"], values: Iterable[Shaped[np.ndarray, "steps ..."]]
) -> Iterator[Shaped[np.ndarray, "clips frames ..."]]:
    """From the values of the episodes' steps, as they come. Past its end, an episode repeats its last frame."""
    lengths = source.dataset.lengths[episodes]
    lasts = np.repeat(np.cumsum(lengths) - 1, lengths)[:, None]
    needed = np.minimum(np.arange(len(lasts))[:, None] + source.stride * np.arange(source.frames), lasts)
    furthest, done, held = needed[:, -1].copy(), 0, None
    for some in values:
        held = some if held is None else np.concatenate([held, some])
        ready = int(np.searchsorted(furthest, done + len(held)))
        for begin in range(done, ready, 128):
            yield held[needed[begin : min(begin + 128, ready)] - done]
        done, held = ready, held[ready - done :]


def build_together(column: Column, compute: Compute, title: str) -> None:
    """All hosts call this, and share the missing parts."""
    missing = hosts.first(column.missing_parts)
    steps = int(column.parts.steps[missing].sum())
    budget.require_room(column.folder, steps * column.row.itemsize, steps, "label fewer datasets")
    column.build(compute, title, missing=hosts.mine(missing))
    hosts.barrier()


def require_writable(path: Path, column: Column) -> None:
    """A file is only ever replaced by the same labels."""
    about, dataset = _describe(column), column.parts.source.dataset
    if str(path).startswith(f"{dataset.root}/"):
        raise UserError(f"{path.parent} is inside the dataset {dataset.root}. Choose an --output outside it.")
    if not path.exists():
        return
    try:
        with path.open("rb") as file:
            stored = json.loads((pyarrow.parquet.read_schema(file).metadata or {}).get(METADATA_KEY, "{}"))
    except pyarrow.ArrowInvalid:
        stored = {}
    if any(stored.get(key) != about[key] for key in ("data", "column")):
        raise UserError(
            f"{path} holds labels of other data, weights or settings. Remove it, or choose another --output."
        )


def _describe(column: Column) -> dict[str, Any]:
    source = column.parts.source
    dataset = source.dataset
    return {
        "format_version": FORMAT_VERSION,
        "dataset": dataset.name,
        "data": dataset.fingerprint,
        "column": column.folder.name,
        "camera": dataset.camera,
        "frames": source.frames,
        "stride": source.stride,
        "gap_seconds": source.span / dataset.record.rate_hz if dataset.record.rate_hz else None,
        "shape": column.shape,
    }


def write_parquet(
    path: Path, column: Column, name: str, about: Mapping[str, Any], advance: Callable[[int], None]
) -> None:
    """A row for each step, with the column's value flattened under `name`. docs/labels.md describes the format."""
    tables = (table for part in range(len(column.parts.steps)) for table in _tables(column, part, name))
    schema = (first := next(tables)).schema.with_metadata({METADATA_KEY: json.dumps(_describe(column) | dict(about))})
    repetitive = [field.name for field in schema if field.name != name]
    with staged(path) as draft, pyarrow.parquet.ParquetWriter(draft, schema, use_dictionary=repetitive) as writer:
        for table in itertools.chain([first], tables):
            writer.write_table(table)
            advance(len(table))


def step_keys(parts: Parts, part: int) -> dict[str, np.ndarray]:
    """Each step's `episode` and `step`, and whether its clip is `valid`, that is, ends within the episode."""
    episodes, lengths = parts.members(part), parts.source.dataset.lengths
    owners, steps = np.repeat(episodes, lengths[episodes]), np.concatenate(list(map(np.arange, lengths[episodes])))
    return {"episode": owners, "step": steps, "valid": steps + parts.source.span < lengths[owners]}


def _tables(column: Column, part: int, name: str) -> Iterator[pyarrow.Table]:
    keys, done = step_keys(column.parts, part), 0
    table = pyarrow.table(keys | _own_keys(column.parts.source.dataset, column.parts.members(part), keys["episode"]))
    for values in column.stream(part):
        flat = pyarrow.FixedSizeListArray.from_arrays(values.ravel(), values[0].size)
        yield table.slice(done, len(values)).append_column(name, flat)
        done += len(values)


def _own_keys(
    dataset: Dataset, episodes: Int[np.ndarray, " episodes"], owners: Int[np.ndarray, " steps"]
) -> dict[str, Any]:
    """How other stacks name these steps, which are all of one shard."""
    first = dataset[episodes[0]]
    keys: dict[str, Any] = {"split": pyarrow.repeat(first.split, len(owners))}
    if dataset.format == "lerobot":
        named = [key for key in _LEROBOT_KEYS if key in dataset.fields]
        return keys | {key: np.concatenate([dataset[n].field(key).ravel() for n in episodes]) for key in named}
    records = owners - np.searchsorted(dataset.index["shard"], first.shard)
    return keys | {
        "file": pyarrow.repeat(dataset.shards.names[first.shard], len(owners)),
        # Skipped episodes leave no gap in our numbering.
        "record": pyarrow.array(records, mask=np.full(len(records), bool(dataset.index.damage))),
    }
