"""A planner's answers on held-out episodes and questions, into eval.json and report.html."""

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from robointer_jax import plans
from robointer_jax.planner import scores
from robointer_jax.planner.config import MOVABLE, PlanConfig, PlannerConfig
from robointer_jax.planner.examples import Examples, interleaved, open_examples, question_of
from robointer_jax.planner.inference import AT_ONCE, Planner
from robointer_jax.planner.model import of_run, seen_by
from robointer_jax.vqa import scoring
from robointer_jax.vqa.reader import has_split, read_vqa
from visuomotor import cluster, hosts
from visuomotor.backbones.speaker import Question
from visuomotor.data.images import read_image
from visuomotor.data.sources import Paths
from visuomotor.errors import UserError
from visuomotor.policy.scores import Rows, Score, write_results
from visuomotor.progress import progress
from visuomotor.report import run as run_report
from visuomotor.report.page import Picture, Section, filmstrip, write_page
from visuomotor.report.table import Table
from visuomotor.settings import validate
from visuomotor.storage import PathLike, any_path
from visuomotor.train.reopening import opened_with
from visuomotor.train.run_folder import Run

T = TypeVar("T")

METRICS = (*scores.METRICS, *scoring.METRICS[:-1])
METHOD = (
    "A box is right if its IoU is over 0.1. DTW is a sum of pixels over the trace's ten points. A malformed answer is "
    "wrong, and each of its points is the image's diagonal away. prior is the training set's mean plan, and "
    "prior_by_task the mean for each instruction: neither sees the image."
)
_AVERAGED, _SHOWN = 4096, 6


def evaluate(
    workdir: PathLike, data: Paths | None = None, grids: bool = False, overrides: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Evaluates a run's latest weights and returns what eval.json holds. Give `data` if it has moved."""
    if grids:
        raise UserError("--grids is a study of tokenizers, and this run is a planner.")
    with cluster.together(any_path(workdir)):
        (run := opened_with(workdir, overrides, ["eval_samples", *MOVABLE])).latest()
        config, paths = validate(PlannerConfig, run.record["config"]), [one["path"] for one in run.record["data"]]
        sets = open_examples(data or paths, config, run.record["form"], seen_by(run))
        if [one.table.fingerprint for one in sets] != list(run.record["inputs"]["data"].values()):
            raise UserError(
                f"This is not the data that {run.path} was trained on. Give it with --data, in the same order."
            )
        return evaluate_run(run, sets)


def evaluate_run(run: Run, sets: Sequence[Examples]) -> dict[str, Any]:
    run = run.pinned()
    return hosts.first(lambda: _evaluated(run, sets))


def spread(items: Sequence[T] | np.ndarray, most: int) -> list[Any]:
    count = min(most, len(items))
    return [items[number * len(items) // count] for number in range(count)]


def answered(planner: Planner, items: Sequence[T], question: Callable[[T], Question]) -> list[str]:
    texts: list[str] = []
    with progress("Answering", len(items), "questions") as advance:
        for first in range(0, len(items), AT_ONCE):
            texts += (some := planner.answers(list(map(question, items[first : first + AT_ONCE]))))
            advance(len(some))
    return texts


class HeldOutPlans:
    """Evenly spaced frames of a source's held-out episodes."""

    def __init__(self, examples: Examples, config: PlanConfig, most: int) -> None:
        assert examples.source
        self.examples, self.config = examples, config
        self.rows = [examples.table.row(int(number)) for number in spread(examples.held_out, most)]
        annotations = [examples.source.read(row["annotation"]) for row in self.rows]
        self.truths = [
            (one.at(row["frame"])._asdict(), one.size) for one, row in zip(annotations, self.rows, strict=True)
        ]
        trained: dict[str, list[Any]] = collections.defaultdict(list)
        for row in (examples.table.row(int(number)) for number in spread(examples.train, _AVERAGED)):
            trained[row["prompt"]].append(plans.parsed(row["answer"], config))
        self.prior = scores.mean_plan([plan for some in trained.values() for plan in some], config)
        self._by_task = {prompt: scores.mean_plan(some, config) for prompt, some in trained.items()}

    def controls(self) -> Rows:
        by_task = [self._by_task.get(row["prompt"], self.prior) for row in self.rows]
        return {"prior": self.score([self.prior] * len(self.rows)), "prior_by_task": self.score(by_task)}

    def planned(self, planner: Planner, more: str = "") -> list[plans.Plan | None]:
        """`more` follows each question."""
        texts = answered(
            planner,
            self.rows,
            lambda row: question_of(row | {"prompt": row["prompt"] + more}, self.examples.images(row)),
        )
        return [plans.parsed(text, self.config) for text in texts]

    def score(self, said: Sequence[plans.Plan | None]) -> dict[str, float]:
        return scores.score_plans(said, self.truths, self.config)

    def pictures(self, said: Sequence[plans.Plan | None]) -> list[Picture]:
        shown = spread(range(len(self.rows)), _SHOWN)
        images = [self.examples.images(self.rows[number])[0] for number in shown]
        strips = {"Annotated": [self.truths[n][0] for n in shown], "Planned": [said[n] or {} for n in shown]}
        return [filmstrip(np.stack(list(map(plans.drawn, images, some))), title) for title, some in strips.items()]


def _evaluated(run: Run, sets: Sequence[Examples]) -> dict[str, Any]:
    config = validate(PlannerConfig, run.record["config"])
    planner, scored, sections = Planner(of_run(run), config.dtype), [], []
    for one in sets if config.eval_samples else ():
        if one.source and len(one.held_out):
            held_out = HeldOutPlans(one, config.plan, config.eval_samples)
            rows = held_out.controls() | {"planner": held_out.score(said := held_out.planned(planner))}
            scored.append(Score(one.name, len({row["episode"] for row in held_out.rows}), len(said), rows))
            sections.append(
                Section(f"Plans: {one.name}", [Table.from_rows(rows, scores.METRICS), *held_out.pictures(said)])
            )
        elif not one.source and has_split(one.path, "val"):
            items = spread(list(read_vqa(one.path, "val", planner.habits.form)), config.eval_samples)
            texts = answered(planner, items, lambda item: interleaved(item.prompt, list(map(read_image, item.images))))
            rows = scoring.score_vqa(
                items, {f"{item.task.name}:{item.id}": text for item, text in zip(items, texts, strict=True)}
            )
            scored.append(
                Score(one.name, 0, len(items), {name: row for name, row in rows.items() if name.startswith("all ")})
            )
            sections.append(Section(f"Questions: {one.name}", [Table.from_rows(rows, scoring.METRICS)]))
    results = write_results(run, scored, METRICS, finding)
    summary = Section(
        "Summary", [*results["findings"], Table.from_rows(results["rows"], results["headline_metrics"]), METHOD]
    )
    curves = run_report.training(run, {"Loss": ["loss"], "Tokens that are right": ["token_accuracy"]})
    write_page(
        run.path / "report.html", f"Planner {run.path.name}", [summary, curves, *sections, run_report.settings(run)]
    )
    return results


def finding(rows: Rows) -> str:
    if "planner" not in rows:
        return "The rows are means over the held-out questions of each kind."
    ours, prior = rows["planner"], rows["prior"]
    pairs = [
        f" Its {name} is {ours[name]:.3g}, and the prior's {prior[name]:.3g}."
        for name in ("box_accuracy", "trace_dtw")
        if name in ours
    ]
    return f"Of the planner's held-out plans, {ours['parsed']:.1%} parse.{''.join(pairs)}"
