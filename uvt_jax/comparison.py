"""The success of policies on the same goals, with paired intervals."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float

from visuomotor.files import write_json
from visuomotor.report.page import Section, write_page
from visuomotor.report.table import Table
from visuomotor.sim.evaluation import wilson

FORMAT_VERSION = 1
METRICS = ("success_early", "success")
BASELINE = "actions"
_RESAMPLES = 10_000
_PAPER = {
    "actions (LIBERO)": (0.797, 0.946),
    "uvt (LIBERO)": (0.882, 0.967),
    "actions (Spatial)": (0.788, 0.962),
    "aux_codes (Spatial)": (0.864, 0.958),
    "aux_latent (Spatial)": (0.832, 0.968),
    "uvt (Spatial)": (0.950, 0.986),
}
_METHOD = (
    "success_early is that of a run with a tenth of the steps. Every policy meets the same unseen goals, with pixels, "
    "the hand's state and the instruction; blind has no pixels. Brackets hold 95% intervals: Wilson's for a success, "
    "and for a gain those of 10,000 resamples of the goals. They leave out how much a training run varies."
)

Episodes = Sequence[Mapping[str, Any]]


def paired_gain(differences: Float[np.ndarray, "seeds goals"]) -> tuple[float, list[float]]:
    """The mean, and its 95% interval from resampling the seeds, and the goals within each."""
    rng, (seeds, goals) = np.random.default_rng(0), differences.shape
    values = np.array([-1, 0, 1])
    shares = (differences[..., None] == values).mean(1)[rng.integers(seeds, size=(_RESAMPLES, seeds))]
    means = (rng.multinomial(goals, shares) @ values).mean(1) / goals
    return float(differences.mean()), np.quantile(means, [0.025, 0.975]).tolist()


def gains(successes: Mapping[str, Mapping[str, np.ndarray]]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Each row's gains over the baseline and their intervals, from successes of [seeds, goals] by row and metric."""
    found = {
        row: {metric: paired_gain(own[metric].astype(int) - successes[BASELINE][metric]) for metric in METRICS}
        for row, own in successes.items()
        if row != BASELINE and BASELINE in successes
    }
    means, intervals = (
        {row: {key: pair[n] for key, pair in own.items()} for row, own in found.items()} for n in (0, 1)
    )
    return means, intervals


def findings(means: Mapping[str, Any], intervals: Mapping[str, Any]) -> list[str]:
    def sentence(metric: str, when: str, paper: float) -> str:
        low, high = intervals["uvt"][metric]
        verdict = "beats" if low > 0 else "falls short of" if high < 0 else "cannot be told from"
        return (
            f"{when}, uvt {verdict} actions: {100 * means['uvt'][metric]:+.1f} points [{100 * low:+.1f}, "
            f"{100 * high:+.1f}]. The paper has {paper:+.1f}."
        )

    return list(map(sentence, METRICS, ("Early", "At the end"), (8.5, 2.1))) if "uvt" in means else []


def write(folder: Path, title: str, outcomes: Mapping[tuple[str, str], Episodes]) -> dict[str, Any]:
    """results.json, comparison.json and report.html, from the episodes of each row and metric."""
    successes = {
        row: {m: np.array([[one["success"] for one in outcomes[row, m]]]) for m in METRICS} for row, _ in outcomes
    }
    rows = {row: {m: float(x.mean()) for m, x in own.items()} for row, own in successes.items()}
    intervals = {row: {m: wilson(int(x.sum()), x.size) for m, x in own.items()} for row, own in successes.items()}
    means, spreads = gains(successes)
    tasks = np.array([one["task"] for one in next(iter(outcomes.values()))])
    by_task = {
        row: {str(task): own["success"][0, tasks == task].mean() for task in np.unique(tasks)}
        for row, own in successes.items()
    }
    results = {
        "format_version": FORMAT_VERSION,
        "headline_metrics": list(METRICS),
        "findings": findings(means, spreads),
    }
    results |= {"rows": rows, "shown_intervals": intervals, "gains": means, "gain_intervals": spreads, "tasks": by_task}
    results["successes"] = {
        row: {m: "".join(map(str, x[0].astype(int))) for m, x in own.items()} for row, own in successes.items()
    }
    write_json(folder / "comparison.json", results)
    write_json(folder / "results.json", rows)
    paper = Table.from_rows({row: dict(zip(METRICS, values, strict=True)) for row, values in _PAPER.items()}, METRICS)
    sections = [
        Section("Success", [*findings(means, spreads), Table.from_rows(rows, METRICS, intervals), _METHOD]),
        Section("Gain over raw actions", [Table.from_rows(means, METRICS, spreads)]),
        Section("Final success by task", [Table.from_rows(by_task, np.unique(tasks).tolist())]),
        Section("The paper's figures, with VLA-Adapter at 10k and 100k steps", [paper]),
    ]
    write_page(folder / "report.html", title, sections)
    return results
