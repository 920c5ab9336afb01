"""The content of the reports on one tokenizer and on several."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from terra_jax import metrics
from terra_jax.interface import Encoding
from terra_jax.metrics import DIMENSION_PREFIX, READER_METRICS, RECONSTRUCTION, TRANSPORT_METRICS, Rows
from terra_jax.transport import unit_rows
from visuomotor.data.clips import ClipSource, Picks, read_clips
from visuomotor.report import run as run_report
from visuomotor.report.page import Picture, Plot, Section, filmstrip, plots, write_page
from visuomotor.report.table import Table
from visuomotor.train.run_folder import Run

_EXAMPLES = 4
_FRAME_SIZE = 112
_CONTROLS = (
    "first_frame is a 256-d PCA of the first frame's features: what the scene alone gives away. pca is a 256-d PCA of "
    "the temporal evidence. real_increments is the transport reader on real clips. Codes are read as one-hot vectors."
)
_OWN_ROWS = (
    "untrained is this tokenizer with random weights, stage1 is it before any refinement, and latent is the result."
)
_TARGETS = (
    "action is the chunk of actions between the first frame and the last, net its sum, and first its first step. seq "
    "is its sum over each quarter, and profile the first temporal mode of seq."
)
_TRANSPORT = (
    "A donor's latent is decoded in the first frame of another episode. A reader fitted only on real increments then "
    "reads the donor's actions from the result. A flat, low line means that a latent keeps its meaning. "
    "context_sensitivity is how much the decoded effect changes from one such frame to another."
)
_DISTRACTOR = (
    "A patch of unrelated video travels round the border, blended in at four severities. The readers have seen only "
    "clean clips. nuisance_drop is the share of 1 - net NMSE that the opaque patch takes away."
)
_LATENTS = (
    "Reconstruction is the decoder's squared error on held-out increments, over that of copying the first frame. If "
    "another episode's latent, `shuffled`, does as well, the decoder ignores the latent."
)
_CURVES = {
    "Self-reconstruction": ["self"],
    "EAT terms": ["effect", "relation", "distribution", "invariance", "contrast"],
    "Codebook": [metrics.CODE_PERPLEXITY, metrics.CODES_USED],
}
_LATENT_METRICS = RECONSTRUCTION, metrics.SHUFFLED, metrics.EFFECTIVE_RANK, metrics.CODES_USED, metrics.CODE_PERPLEXITY


def write_report(run: Run, results: dict[str, Any], gallery: Sequence[list[Picture]]) -> None:
    pairs = "Each held-out clip on the left, with the clip of another episode whose latent is nearest to its own."
    sections = [
        _summary(results, f"Step {results['step']:,}. {_OWN_ROWS}"),
        *_score_sections(results),
        run_report.training(run, _CURVES),
        Section("Clips that share a latent", [pairs, *gallery]),
        *_source_sections(results),
        run_report.settings(run),
    ]
    write_page(run.path / "report.html", f"Tokenizer {run.path.name} ({run.record['config']['system']})", sections)


def write_comparison(path: Path, title: str, results: dict[str, Any], first: Sequence[Section] = ()) -> None:
    write_page(path, title, [_summary(results), *first, *_score_sections(results), *_source_sections(results)])


def _summary(results: dict[str, Any], *more: str) -> Section:
    sizes = ("{name}: {held_out_episodes:,} episodes, {held_out_clips:,} clips".format(**s) for s in results["sources"])
    return Section("Summary", [*results["findings"], *more, f"Held out: {'; '.join(sizes)}."])


def _score_sections(results: dict[str, Any]) -> list[Section]:
    grids = {name: row for name, row in results["rows"].items() if name.startswith("grid_")}
    rows = {name: row for name, row in results["rows"].items() if name not in grids}

    def table(rows: Rows, *wanted: str) -> Table:
        present = [metric for metric in wanted if any(metric in row for row in rows.values())]
        return Table.from_rows(rows, present, results["intervals"])

    def plot(title: str, x_label: str, ticks: Sequence[Any], series: Sequence[str]) -> Plot:
        lines = {name: (ticks, [row[metric] for metric in series]) for name, row in rows.items() if series[0] in row}
        return Plot(title, x_label, {name: line for name, line in lines.items() if name != "untrained"})

    def severities(target: str) -> list[str]:
        return [metrics.distracted(target, level) for level in metrics.SEVERITIES]

    sections = []
    if "pca" in rows:
        spread = ["Brackets hold 95% intervals, from 2,000 resamples of the sources."] if results["intervals"] else []
        reading = table(rows, *READER_METRICS, metrics.WITH_FIRST_FRAME)
        quartiles = plot(
            "Donor-action NMSE", "recipient's distance", ["nearest", "2", "3", "farthest"], TRANSPORT_METRICS
        )
        moved = table(rows, *TRANSPORT_METRICS, metrics.CONTEXT_SENSITIVITY)
        sections.append(Section("Reading actions", [reading, *spread, _CONTROLS, _TARGETS]))
        sections.append(Section("Transport", [_TRANSPORT, moved, plots([quartiles], "Transport by quartile.")]))
    if metrics.NUISANCE_DROP in rows.get("pca", {}):
        panels = [plot(f"{name} NMSE", "severity", metrics.SEVERITIES, severities(name)) for name in ("action", "net")]
        drops = table(rows, *severities("net")[::3], metrics.NUISANCE_DROP)
        sections.append(Section("Distractor", [_DISTRACTOR, drops, plots(panels, "NMSE by severity.")]))
    if grids:
        study = table(grids, "net_nmse", *severities("net")[::3], metrics.NUISANCE_DROP)
        sections.append(Section("Spatial grid", ["The pca control, on ever fewer cells.", study]))
    return [*sections, Section("Latents", [_LATENTS, table(rows, *_LATENT_METRICS)])]


def _source_sections(results: dict[str, Any]) -> list[Section]:
    def section(name: str, rows: Rows) -> Section:
        dims = [metric for metric in rows.get("pca", ()) if metric.startswith(DIMENSION_PREFIX)]
        if not dims:
            return Section(f"Source: {name}", ["It has no actions.", Table.from_rows(rows, [RECONSTRUCTION])])
        by_dim = Table(["action_nmse by dimension", *map(str, range(len(dims)))], Table.from_rows(rows, dims).body)
        own = [Table.from_rows(rows, results["headline_metrics"])] if len(results["sources"]) > 1 else []
        return Section(f"Source: {name}", [*own, by_dim])

    return [section(source["name"], source["rows"]) for source in results["sources"]]


def neighbours(sources: Sequence[ClipSource], picks: Picks, encodings: Mapping[str, Encoding]) -> list[list[Picture]]:
    """Evenly spaced clips, not the best matches, each beside the nearest latent in another episode."""
    latents = encodings["latent"].latents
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
