"""What `visuomotor inspect` says of a dataset."""

import collections
from typing import Any

import numpy as np

from visuomotor.data.dataset import Dataset


def summarize(dataset: Dataset) -> dict[str, Any]:
    """`action_dim` is None where the action has to be chosen among `action_candidates`."""
    splits = collections.Counter(dataset.shard_splits[shard] for shard in dataset.index["shard"].tolist())
    lengths = dataset.lengths
    return {
        "name": dataset.name,
        "path": str(dataset.path),
        "format": dataset.format,
        "episodes": len(dataset),
        "steps": int(lengths.sum()),
        "splits": dict(splits),
        "episode_steps": {"min": int(lengths.min()), "median": int(np.median(lengths)), "max": int(lengths.max())},
        "cameras": {name: list(size) for name, size in dataset.cameras.items()},
        "action_dim": dataset.action_dim if len(dataset.action_candidates) == 1 else None,
        "action_candidates": dataset.action_candidates,
        "fields": {name: f"{array.dtype}{list(array.shape[1:])}" for name, array in dataset.fields.items()},
        "instruction": dataset[0].instruction,
    }


def describe(summary: dict[str, Any]) -> str:
    def listed(key: str, pattern: str) -> str:
        return ", ".join(pattern.format(*item) for item in summary[key].items()) or "none"

    candidates = ", ".join(summary["action_candidates"]) or "the fields below"
    choice = f"choose with --config.data.action among {candidates}"
    lines = {
        "dataset": f"{summary['name']} ({summary['format']}) at {summary['path']}",
        "episodes": f"{summary['episodes']:,} ({listed('splits', '{} {:,}')})",
        "steps": f"{summary['steps']:,} (an episode has {listed('episode_steps', '{} {:,}')})",
        "cameras": listed("cameras", "{0} {1[0]}x{1[1]}"),
        "action": f"{summary['action_dim']} dimensions" if summary["action_dim"] else choice,
        "fields": listed("fields", "{} {}"),
        "instruction": f"{summary['instruction']!r} in episode 0",
    }
    return "\n".join(f"{name:<13}{text}" for name, text in lines.items())
