"""Evaluates a run on its held-out episodes, into eval.json and report.html."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from terra_jax import report
from terra_jax.config import FRAMES
from terra_jax.inference import Weights, open_model
from terra_jax.model import Terra
from terra_jax.protocol import (
    DIMENSION_PREFIX,
    READER_METRICS,
    RECONSTRUCTION,
    TRANSPORT_METRICS,
    HeldOut,
    Rows,
    score_source,
)
from terra_jax.shapes import build_model
from visuomotor import cluster, hosts
from visuomotor.backbones.features import ClipFeatures, features_at_hand
from visuomotor.data.clips import ClipSource
from visuomotor.data.normalization import ActionRange
from visuomotor.data.sampling import clip_pools
from visuomotor.data.sources import Paths, reopen_sources
from visuomotor.errors import UserError
from visuomotor.files import write_json
from visuomotor.progress import progress
from visuomotor.report.page import Picture
from visuomotor.storage import PathLike, any_path
from visuomotor.train.run_folder import Run, open_run

FORMAT_VERSION = 1
_PCA_CLIPS = 1536
_HEADLINES = [*READER_METRICS[:2], "profile_nmse", *TRANSPORT_METRICS[::3]]


def evaluate(workdir: PathLike, data: Paths | None = None) -> dict[str, Any]:
    """Evaluates a run's latest weights and returns what eval.json holds. Give `data` if the datasets have moved."""
    with cluster.together(any_path(workdir)):
        run = open_run(workdir)
        config, extractor = open_model(run)
        inputs = run.record["inputs"]
        paths, names = ([source[key] for source in run.record["data"]] for key in ("path", "name"))
        try:
            sources = reopen_sources(data or paths, inputs["data"], names, config.data, FRAMES)
        except UserError as error:
            raise UserError(f"{error} If the run's data has moved, give it with --data, in the same order.") from error
        features = features_at_hand(sources, run.splits(), extractor, inputs["backbone"])
        return evaluate_run(run, build_model(config, extractor.channels), sources, features)


def evaluate_run(run: Run, model: Terra, sources: Sequence[ClipSource], features: ClipFeatures) -> dict[str, Any]:
    """Hosts share the sources."""
    run = run.pinned()
    step, most = run.latest()[1], run.record["config"]["eval_clips"]
    training, held_out = (clip_pools(sources, side) for side in zip(*run.splits(), strict=True))
    numbers = [number for number, pool in enumerate(held_out) if len(pool)]
    models = _models(run, model) if hosts.mine(numbers) else {}

    def score(number: int) -> tuple[dict[str, Any], list[list[Picture]]]:
        source, picks = sources[number], held_out[number].spread(most)
        actions = ActionRange(**run.record["action_ranges"][number]).normalize(source.actions(picks))
        clips = HeldOut(features.clean(picks), actions, source.dataset.ids[picks.episode])
        latents = {name: weights.encode(clips.features) for name, weights in models.items()}
        rows = score_source(clips, features.clean(training[number].spread(min(most, _PCA_CLIPS))), models, latents)
        counts = {"held_out_episodes": len(np.unique(picks.episode)), "held_out_clips": len(picks.episode)}
        advance()
        return {"name": source.dataset.name, **counts, "rows": rows}, report.neighbours(
            sources, picks, latents["latent"]
        )

    with progress("Evaluating", len(hosts.mine(numbers)), "sources") as advance:
        scored, galleries = zip(*hosts.divided(score, numbers), strict=True)
    rows = macro_average([source["rows"] for source in scored])
    results = {
        "format_version": FORMAT_VERSION,
        "step": step,
        "rows": rows,
        "headline_metrics": _HEADLINES if _HEADLINES[0] in rows["latent"] else [RECONSTRUCTION],
        "findings": report.findings(run, rows),
        "sources": list(scored),
    }
    if hosts.is_first():
        write_json(run.path / "eval.json", results)
        report.write_report(run, results, [[Picture(*one) for one in pair] for pairs in galleries for pair in pairs])
    return results


def _models(run: Run, model: Terra) -> dict[str, Weights]:
    *earlier, latest = (Weights.restore(model, run, span) for span in run.saved_steps())
    fresh = jax.jit(model.init)(jax.random.key(run.record["config"]["seed"]))
    stage1 = {"stage1": earlier[0]} if earlier else {}
    return {"untrained": dataclasses.replace(latest, params=fresh), **stage1, "latent": latest}


def macro_average(tables: Sequence[Rows]) -> Rows:
    """Every source counts equally. One in which a metric is undefined is left out of that metric."""

    def mean(row: str, metric: str) -> float | None:
        values = [value for table in tables if (value := table.get(row, {}).get(metric)) is not None]
        return float(np.mean(values)) if values else None

    def is_common(metric: str) -> bool:  # Robots differ in what an action's dimensions mean.
        return len(tables) == 1 or not metric.startswith(DIMENSION_PREFIX)

    fullest = max(tables, key=len)  # A source without actions has few rows.
    return {name: {metric: mean(name, metric) for metric in filter(is_common, row)} for name, row in fullest.items()}
