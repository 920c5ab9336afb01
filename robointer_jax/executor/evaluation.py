"""An executor's open-loop score on held-out episodes, with its planner's plans and with the true ones."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from robointer_jax.executor import scores
from robointer_jax.executor.config import ExecutorConfig
from robointer_jax.executor.inference import Network
from robointer_jax.executor.steps import Plans, Steps
from robointer_jax.planner.config import MOVABLE
from robointer_jax.planner.evaluation import spread
from robointer_jax.sources import Data, reopen_data
from visuomotor import cluster, hosts
from visuomotor.data.clips import Picks
from visuomotor.data.columns import Parts
from visuomotor.data.sources import Paths
from visuomotor.errors import UserError
from visuomotor.nn.calls import in_calls
from visuomotor.policy.chunks import Chunks
from visuomotor.policy.scores import Rows, Score, write_results
from visuomotor.progress import progress
from visuomotor.report import run as run_report
from visuomotor.report.page import Section, write_page
from visuomotor.report.table import Table
from visuomotor.settings import validate
from visuomotor.storage import PathLike, any_path
from visuomotor.train.reopening import opened_with
from visuomotor.train.run_folder import Run

METHOD = (
    "A chunk passes a threshold if each of its steps has a mean absolute error under it, with actions scaled to "
    "[-1, 1]. ols is the share of chunks that pass, and mols its mean over the thresholds. mean_action is the mean of "
    "the training actions, and oracle the executor on the true plans."
)
_AT_ONCE = 32


def evaluate(
    workdir: PathLike, data: Paths | None = None, grids: bool = False, overrides: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Evaluates a run's latest weights and returns what eval.json holds. Give `data` if it has moved."""
    if grids:
        raise UserError("--grids is a study of tokenizers, and this run is an executor.")
    with cluster.together(any_path(workdir)):
        (run := opened_with(workdir, overrides, ["eval_samples", "tolerance", *MOVABLE])).latest()
        return evaluate_run(run, reopen_data(run, validate(ExecutorConfig, run.record["config"]), data))


def evaluate_run(run: Run, data: Data) -> dict[str, Any]:
    run = run.pinned()
    return hosts.alone(lambda: _evaluated(Network(run), data))


class Offline:
    """An executor on every `every`-th step of some of a source's held-out episodes."""

    def __init__(self, network: Network, data: Data, number: int) -> None:
        self.network, config, split = network, network.config, network.run.splits()[number]
        self.steps = Steps(data, number, split, network.robots[number][0], network.sizes, network.reader)
        each = self.steps.source.dataset.lengths[split.held_out].mean() / config.every
        self.parts = Parts(
            self.steps.source, np.array(spread(split.held_out, int(config.eval_samples / each) + 1)), config.every
        )
        episodes, steps = self.parts.stored(self.parts.episodes)
        first, stop = self.steps.source.windows
        self.picks = Picks(np.full(len(steps), number), episodes, steps).take(
            (first[episodes] < steps + config.every) & (steps < stop[episodes])
        )

    def predict(self, plans: Plans | None = None, origin: Any = None) -> scores.Chunks:
        """On the true plans, unless others are given. A step's number seeds its noise."""
        states = self.steps.states(self.parts, plans, origin) if self.network.config.is_frozen else None
        foresight = self.network.foresight
        glimpses = self.steps.glimpses(self.parts, foresight, plans, origin) if foresight else None

        def chunks(rows: np.ndarray) -> scores.Chunks:
            batch = self.steps.batch(picks := self.picks.take(rows), states, plans, glimpses)
            batch |= {"states": self.network.reader.read(batch.pop("prompt"))} if "prompt" in batch else {}
            batch.pop("targets", None)
            advance(len(set(rows)))
            return self.network(batch | {"seed": picks.start.astype(np.int32)})

        with progress("Evaluating", count := len(self.picks.start), "samples") as advance:
            return in_calls(chunks, _AT_ONCE, np.arange(count))

    def predictions(self) -> dict[str, scores.Chunks]:
        network, config, found = self.network, self.network.config, {}
        if not (config.has_plan or config.foresight.reads_trace):
            return {"policy": self.predict()}
        if network.can_plan:
            name = network.planning.name or [network.run.record["id"], network.step]
            plans, origin = self.steps.planned(self.parts, network.planning, name)
            for episode in self.parts.episodes.tolist():  # Counts the malformed ones, even if no column needs them.
                plans(episode, 0)
            found["policy"] = self.predict(plans, origin)
        return found | ({"oracle": self.predict()} if config.has_plan else {})


def _evaluated(network: Network, data: Data) -> dict[str, Any]:
    run, config, scored, by_episode = network.run, network.config, [], dict[str, list[Any]]()
    chunks = Chunks(data.sources, [scale for _, scale in network.robots], config.horizon)
    for number, split in enumerate(run.splits()):
        if not len(split.held_out):
            continue
        network.counts.clear()
        offline, rows, name = Offline(network, data, number), {}, data.sources[number].dataset.name
        (actions, mask), episodes = chunks(offline.picks), offline.picks.episode
        for row, predicted in ({"mean_action": chunks.mean(number, split.train)} | offline.predictions()).items():
            passed = scores.passes(predicted, actions, mask, config.tolerance)
            rows[row] = scores.summary(passed) | {"action_l1": float(np.abs(predicted - actions)[mask].mean())}
            sums = [
                [passed[episodes == one].mean(1).sum(), int((episodes == one).sum())] for one in np.unique(episodes)
            ]
            by_episode.setdefault(row, []).extend(sums)
        if network.counts["plans"]:
            rows["policy"]["malformed"] = network.counts["malformed_plans"] / network.counts["plans"]
        scored.append(Score(name, len(np.unique(episodes)), len(episodes), rows))
    results = write_results(run, scored, scores.METRICS, _finding, episode_sums=by_episode)
    tables = [
        Section(f"Source: {one.name}", [Table.from_rows(one.rows, results["headline_metrics"])]) for one in scored
    ]
    summary = Section(
        "Summary", [*results["findings"], Table.from_rows(results["rows"], results["headline_metrics"]), METHOD]
    )
    curves = run_report.training(run, {"Loss": ["actions", "text"]})
    write_page(
        run.path / "report.html", f"Executor {run.path.name}", [summary, curves, *tables, run_report.settings(run)]
    )
    return results


def _finding(rows: Rows) -> str:
    return (
        "The mean open-loop scores are: " + ", ".join(f"{name} {row['mols']:.3f}" for name, row in rows.items()) + "."
    )
