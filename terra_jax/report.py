"""The content of a tokenizer's report.html."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from terra_jax.protocol import DIMENSION_PREFIX, READER_METRICS, RECONSTRUCTION, TRANSPORT_METRICS, Rows, unit_rows
from visuomotor.backbones.dinov2_import import RANDOM
from visuomotor.data.clips import ClipSource, Picks, read_clips
from visuomotor.report.page import Picture, Plot, Section, filmstrip, plots, write_page
from visuomotor.report.table import Table
from visuomotor.settings import flatten
from visuomotor.train.metrics import read_metrics
from visuomotor.train.run_folder import Run

_UNREADABLE = 0.95  # NMSE
_NEGLIGIBLE = 0.005
_EXAMPLES = 4
_FRAME_SIZE = 112
_ROWS = (
    "first_frame is a 256-d PCA of the first frame's features: what the scene alone gives away. pca is a 256-d PCA of "
    "the temporal evidence. untrained is this tokenizer with random weights, stage1 is it before refinement, and "
    "latent is the result. real_increments is the transport reader on real clips."
)
_RECONSTRUCTION = "The decoder's squared error on held-out feature increments, over that of predicting no change."
_TARGETS = (
    "action is the chunk of actions between the first frame and the last, net its sum, and first its first step. seq "
    "is its sum between each pair of frames, and profile the first temporal mode of seq."
)


def findings(run: Run, rows: Rows) -> list[str]:
    """The comparisons that say whether the tokenizer is any good."""
    questions = [
        ("The latent adds to the first frame", "first_frame_and_latent", "first_frame", "action_nmse"),
        ("It beats an untrained tokenizer", "latent", "untrained", "action_nmse"),
        ("It beats a PCA of the evidence", "latent", "pca", "action_nmse"),
        ("Refinement improved the latent", "latent", "stage1", "action_nmse"),
        ("Refinement improved far transport", "latent", "stage1", "transport_nmse_q4"),
    ]
    lines = ["NMSE on held-out episodes: lower is better, and 1 is no better than guessing the mean."]
    for claim, row, control, metric in questions:
        ours, theirs = (rows.get(name, {}).get(metric) for name in (row, control))
        if ours is not None and theirs is not None:
            lines.append(f"{claim}: {_verdict(ours, theirs)} ({ours:.3f} against {theirs:.3f}).")
    if "real_increments" not in rows:
        lines.append("No source has actions, so only reconstruction is scored, and 1 is predicting no change.")
    elif (rows["real_increments"]["action_nmse"] or 0) > _UNREADABLE:
        lines.append(
            "The transport reader can hardly read real clips, so its scores say little. Hold out more episodes."
        )
    if run.record["config"]["features"]["backbone"] == RANDOM:
        lines.append("The backbone is random, so these figures only show that the pipeline runs.")
    return [*lines, note] if (note := run.unfinished()) else lines


def _verdict(ours: float, theirs: float) -> str:
    if abs(ours - theirs) < _NEGLIGIBLE:
        return "about the same"
    return "no" if ours > theirs else "yes" if ours < 1 else "lower, but no better than the mean"


def neighbours(
    sources: Sequence[ClipSource], picks: Picks, latents: Float[np.ndarray, "clips tokens dim"]
) -> list[list[Picture]]:
    """Evenly spaced clips, not the best matches, each beside the nearest latent in another episode."""
    directions = unit_rows((latents - latents.mean(0)).reshape(len(latents), -1))

    def picture(clip: int, note: str) -> Picture:
        dataset, episode = sources[picks.source[clip]].dataset, picks.episode[clip]
        caption = f"{dataset.name}, episode {episode}, step {picks.start[clip]}: {dataset[episode].instruction[:120]}"
        frames = read_clips(sources, picks.take(slice(clip, clip + 1)), _FRAME_SIZE)[0]
        return filmstrip(frames, caption.removesuffix(": ") + note)

    pairs = []
    for clip in np.unique(np.linspace(0, len(latents), _EXAMPLES + 3, dtype=int)[1 : _EXAMPLES + 1]):
        similarity = np.where(picks.episode != picks.episode[clip], directions @ directions[clip], -np.inf)
        pairs.append([picture(clip, ""), picture(int(similarity.argmax()), f" (cosine {similarity.max():.2f})")])
    return pairs


def write_report(run: Run, results: dict[str, Any], gallery: Sequence[list[Picture]]) -> None:
    rows, sources = results["rows"], results["sources"]
    sizes = "; ".join("{name}: {held_out_episodes:,} episodes, {held_out_clips:,} clips".format(**s) for s in sources)
    quartiles = ["nearest", "2", "3", "farthest"]
    lines = {
        name: (quartiles, [row[metric] for metric in TRANSPORT_METRICS])
        for name, row in rows.items()
        if TRANSPORT_METRICS[0] in row
    }
    transport = (
        "A donor's latent is decoded in the first frame of another episode. A reader fitted only on real increments "
        "then reads the donor's actions from the result. A flat, low line means that a latent keeps its meaning."
    )
    pairs = "Each held-out clip on the left, with the clip of another episode whose latent is nearest to its own."
    settings = Table(["key", "value"], [[key, repr(value)] for key, value in flatten(run.record["config"])])
    sections = [Section("Summary", [*results["findings"], f"Step {results['step']:,}. Held out: {sizes}."])]
    if lines:
        plot = plots([Plot("Donor-action NMSE", "quartile of recipient distance", lines)], "Transport by quartile.")
        sections.append(Section("Reading actions", [Table.from_rows(rows, READER_METRICS), _ROWS, _TARGETS]))
        sections.append(Section("Transport", [transport, Table.from_rows(rows, TRANSPORT_METRICS), plot]))
    sections += [
        Section("Reconstruction", [_RECONSTRUCTION, Table.from_rows(rows, [RECONSTRUCTION])]),
        Section("Training", _curves(run)),
        Section("Clips that share a latent", [pairs, *gallery]),
        *(_source_section(source, results["headline_metrics"] if len(sources) > 1 else []) for source in sources),
        Section("Settings", [settings]),
    ]
    write_page(run.path / "report.html", f"TERRA tokenizer: {run.path.name}", sections)


def _source_section(source: dict[str, Any], metrics: Sequence[str]) -> Section:
    rows = source["rows"]
    dims = [metric for metric in rows["latent"] if metric.startswith(DIMENSION_PREFIX)]
    if not dims:
        return Section(f"Source: {source['name']}", ["It has no actions.", Table.from_rows(rows, [RECONSTRUCTION])])
    by_dim = Table(["action_nmse by dimension", *map(str, range(len(dims)))], Table.from_rows(rows, dims).body)
    return Section(f"Source: {source['name']}", [Table.from_rows(rows, metrics), by_dim] if metrics else [by_dim])


def _curves(run: Run) -> list[Picture | str]:
    rows = read_metrics(run.path)

    def lines(*names: str) -> dict[str, tuple[list[float], list[float]]]:
        logged = {name: [row for row in rows if name in row] for name in names}
        return {name: ([r["step"] for r in some], [r[name] for r in some]) for name, some in logged.items() if some}

    panels = [
        Plot("Self-reconstruction", "step", lines("self")),
        Plot("EAT terms", "step", lines("effect", "relation", "distribution", "invariance")),
    ]
    drawn = [panel for panel in panels if panel.lines]
    return [plots(drawn, "Losses on the training batch of each logged step.") if drawn else "No steps were logged."]
