"""Plans against the truth, by RoboInter-VQA's metrics, and the plan that a model with no eyes would give."""

import collections
import statistics
from collections.abc import Iterable, Sequence

import numpy as np

from robointer_jax.planner.config import PlanConfig
from robointer_jax.plans import KINDS, Plan
from robointer_jax.vqa.scoring import compare
from robointer_jax.vqa.tasks import Kind

METRICS = ("box_accuracy", "box_iou", "trace_dtw", "points_rmse", "subtask_bleu", "skill_accuracy", "parsed")


def score_plans(
    said: Iterable[Plan | None], truths: Iterable[tuple[Plan, tuple[int, int]]], config: PlanConfig
) -> dict[str, float]:
    """Means over the fields that are known. Each truth comes with its image's width and height."""
    found: dict[str, list[float]] = collections.defaultdict(list)
    for plan, (truth, size) in zip(said, truths, strict=True):
        found["parsed"].append(plan is not None)
        for field in (name for name in config.names if name in KINDS and truth[name] is not None and len(truth[name])):
            kind, ours, theirs = KINDS[field], (plan or {}).get(field), truth[field]
            if isinstance(theirs, np.ndarray):
                ours, theirs = None if ours is None else ours * size, theirs * size
            scores = compare(kind, ours or None if isinstance(theirs, str) else ours, theirs, size)
            for name in {field, field if kind in (Kind.TEXT, Kind.CHOICE) else kind}:
                for metric in scores.keys() - {"malformed"}:
                    found[f"{name}_{metric}"].append(scores[metric])
    return {name: float(np.mean(values)) for name, values in sorted(found.items())}


def mean_plan(examples: Sequence[Plan], config: PlanConfig) -> Plan:
    """Each field's mean where it is known, or its commonest text."""
    known = {field: [one[field] for one in examples if one[field] is not None] for field in config.names}
    return {
        field: None if not values else statistics.mode(values) if isinstance(values[0], str) else np.mean(values, 0)
        for field, values in known.items()
    }
