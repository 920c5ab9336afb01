"""What a VAE keeps of held-out chunks and their dynamics, into eval.json and report.html."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from uvt_jax import vae as functions
from uvt_jax.inference import Vae, of_run
from uvt_jax.tasks import dynamics_of
from visuomotor import cluster, hosts
from visuomotor.data.clips import ClipSource, Picks
from visuomotor.data.columns import Column
from visuomotor.data.sources import Paths
from visuomotor.errors import UserError
from visuomotor.policy import scores
from visuomotor.policy.chunks import Chunks
from visuomotor.policy.labels import LatentActions, read_labels
from visuomotor.report import run as run_report
from visuomotor.report.page import Picture, Plot, Section, plots, scatters, write_page
from visuomotor.report.table import Table
from visuomotor.storage import PathLike, any_path
from visuomotor.train.reopening import opened_with, sources_of

METRICS = ("action_l1", "code_accuracy", "latent_nmse", "total_variation", "direction_changes")
_POINTS = 600
_METHOD = (
    "Chunks are scaled to [-1, 1] and decoded from the posterior's mean. total_variation is the mean change between a "
    "chunk's neighbouring steps, and direction_changes the share of steps at which a dimension turns round."
)

Chunked = Float[np.ndarray, "chunks horizon action"]


class _Sample(NamedTuple):
    actions: Chunked
    mask: Bool[np.ndarray, "chunks horizon action"]
    targets: Float[np.ndarray, "chunks dim"]
    decoded: Chunked
    groups: list[str]


def evaluate(
    workdir: PathLike, data: Paths | None = None, grids: bool = False, overrides: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Evaluates a run's latest weights and returns what eval.json holds. Give `data` if the datasets have moved."""
    if grids:
        raise UserError("--grids is a study of tokenizers, and this run is a VAE.")
    with cluster.together(any_path(workdir)):
        vae = of_run(opened_with(workdir, overrides, ["eval_samples", "tokenizer"]))
        return evaluate_run(vae, sources_of(vae.run, vae.config.data, 1, data), vae.tokenizer())


def evaluate_run(vae: Vae, sources: Sequence[ClipSource], labels: LatentActions) -> dict[str, Any]:
    chunks = Chunks(sources, vae.run.action_ranges(), vae.config.horizon)
    columns = labels.columns(chunks, vae.run.splits())
    return hosts.first(lambda: _evaluated(vae, chunks, columns))


def smoothness(chunks: Chunked, mask: Bool[np.ndarray, "chunks horizon action"]) -> dict[str, float]:
    changes = np.diff(chunks, axis=1)
    values = np.abs(changes)[mask[:, 1:]], (changes[:, 1:] * changes[:, :-1] < 0)[mask[:, 2:]]
    return {name: float(some.mean()) for name, some in zip(METRICS[3:], values, strict=True) if some.size}


def _scored(vae: Vae, chunks: Chunks, columns: Sequence[Column], picks: Picks) -> tuple[dict[str, Any], _Sample]:
    (actions, mask), labels = chunks(picks), read_labels(columns, picks)[0]
    targets: Any = vae.encode(actions, mask, labels)
    decoded, guess = (
        np.asarray(functions.decode(vae.params[f"{name}_decoder"], targets)) for name in ("action", "dynamics")
    )
    row = {"action_l1": float(np.abs(decoded - actions)[mask].mean())}
    if labels.dtype.kind == "i":
        row["code_accuracy"] = float((guess.argmax(-1) == labels).mean())
    else:
        latents = np.asarray(dynamics_of(vae.state, labels))  # type: ignore[arg-type]
        row["latent_nmse"] = float(np.square(guess - latents).sum() / max(np.square(latents).sum(), 1e-12))
    dataset = chunks.sources[picks.source[0]].dataset
    groups = [dataset.name if len(columns) > 1 else dataset[number].instruction[:40] for number in picks.episode]
    if len(set(groups)) == 1 == len(columns):
        groups = [f"quarter {n + 1} of the episode" for n in 4 * picks.start // dataset.lengths[picks.episode]]
    rows = {"recorded": smoothness(actions, mask), "decoded": row | smoothness(decoded, mask)}
    return rows, _Sample(actions, mask, targets, decoded, groups)


def _evaluated(vae: Vae, chunks: Chunks, columns: Sequence[Column]) -> dict[str, Any]:
    run, scored, samples = vae.run, [], []
    for picks, score in scores.held_out(run, chunks.sources, vae.config.eval_samples):
        rows, sample = _scored(vae, chunks, columns, picks)
        scored.append(score(rows))
        samples.append(sample)
    results = scores.write_results(run, scored, METRICS, _finding)
    table = Table.from_rows(results["rows"], results["headline_metrics"])
    sections = [Section("Summary", [*results["findings"], table, _METHOD])]
    if samples:
        whole = _Sample(*(np.concatenate(part) for part in zip(*samples, strict=True)))  # type: ignore[arg-type]
        sections += [Section("Targets against raw actions", _maps(whole)), Section("Smoothness", [_roughest(whole)])]
    sections += [
        run_report.training(run, {"Reconstruction": ["actions", "dynamics"], "KL": ["kl"]}),
        run_report.settings(run),
    ]
    write_page(run.path / "report.html", f"UVT's VAE {run.path.name}", sections)
    return results


def _finding(rows: scores.Rows) -> str:
    row = rows["decoded"]
    codes = f", and code accuracy {row['code_accuracy']:.2%}" if "code_accuracy" in row else ""
    return f"Held-out action L1 is {row['action_l1']:.3f}{codes}. UVT's authors expect under 0.05 and over 99%."


def _maps(sample: _Sample) -> list[Picture | str]:
    from sklearn.manifold import TSNE

    rows = np.unique(np.linspace(0, len(sample.actions) - 1, _POINTS).astype(int))
    spaces = {"Unified targets": sample.targets[rows], "Raw chunks": sample.actions[rows].reshape(len(rows), -1)}
    if len(rows) < 4 or any(points.shape[1] < 2 or not np.ptp(points, axis=0).any() for points in spaces.values()):
        return ["There are too few distinct held-out chunks to map."]
    embed = TSNE(perplexity=min(30, (len(rows) - 1) / 3), max_iter=500, random_state=0).fit_transform
    panels = {name: embed(points) for name, points in spaces.items()}
    return [scatters(panels, np.array(sample.groups)[rows], "t-SNE of held-out chunks.")]


def _roughest(sample: _Sample) -> Picture:
    variation = (np.abs(np.diff(sample.actions, axis=1)) * sample.mask[:, 1:]).sum(1)
    ranked, panels = np.argsort(-variation.max(1), kind="stable"), []
    for row in ranked[: max(3, len(ranked) // 10) : max(1, len(ranked) // 30)][:3]:
        steps = np.flatnonzero(sample.mask[row, :, dim := variation[row].argmax()])
        lines = {"recorded": sample.actions[row, steps, dim], "decoded": sample.decoded[row, steps, dim]}
        panels.append(
            Plot(f"dimension {dim}", "step", {name: (steps.tolist(), y.tolist()) for name, y in lines.items()})
        )
    return plots(panels, "Three of the roughest tenth of held-out chunks, by total variation.")
