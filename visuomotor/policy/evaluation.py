"""A policy's error on held-out episodes, into eval.json and report.html."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Float

from visuomotor import cluster, hosts
from visuomotor.backbones.features import features_at_hand
from visuomotor.data.clips import ClipSource, Picks
from visuomotor.data.sources import Paths
from visuomotor.errors import UserError
from visuomotor.nn.calls import in_calls
from visuomotor.policy import scores
from visuomotor.policy.chunks import Chunks
from visuomotor.policy.config import PolicyConfig
from visuomotor.policy.inference import Network
from visuomotor.policy.observations import Observations
from visuomotor.progress import progress
from visuomotor.report import run as run_report
from visuomotor.report.page import Picture, Plot, Section, plots, write_page
from visuomotor.report.table import Table
from visuomotor.settings import validate
from visuomotor.storage import PathLike, any_path
from visuomotor.train.reopening import opened_with, sources_of
from visuomotor.train.run_folder import Run

METRICS = ("action_l1", "action_nmse")
_ROWS_PER_CALL = {True: 4, False: 64}  # By whether the backbone is a VLM.
_SHOWN_DIMENSIONS = 8
_METHOD = (
    "Errors are over each chunk's real steps, with actions scaled to [-1, 1]. NMSE is the squared error over that of "
    "mean_action, the mean of the training actions. A low error need not mean success, which rollouts measure."
)

Chunked = Float[np.ndarray, "samples horizon action"]


def evaluate(
    workdir: PathLike, data: Paths | None = None, grids: bool = False, overrides: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Evaluates a run's latest weights and returns what eval.json holds. Give `data` if the datasets have moved."""
    if grids:
        raise UserError("--grids is a study of tokenizers, and this run is a policy.")
    with cluster.together(any_path(workdir)):
        (run := opened_with(workdir, overrides, ["eval_samples"])).latest()
        return evaluate_run(run, sources_of(run, validate(PolicyConfig, run.record["config"]).data, 1, data))


def evaluate_run(run: Run, sources: Sequence[ClipSource]) -> dict[str, Any]:
    run = run.pinned()
    return hosts.first(lambda: _evaluated(Offline(Network(run), sources)))


class Offline:
    """A policy on recorded steps, read as training reads them."""

    def __init__(self, network: Network, sources: Sequence[ClipSource]) -> None:
        self.network, self.sources, self.splits = network, sources, network.run.splits()
        (robots, scales), backbone = zip(*network.robots, strict=True), network.run.record["inputs"]["backbone"]
        self.chunks = Chunks(sources, scales, network.sizes.horizon)
        self._observations = Observations(
            sources,
            self.splits,
            robots,
            network.senses,
            network.sizes,
            functools.partial(features_at_hand, backbone=backbone),
        )

    def predict(self, picks: Picks) -> Chunked:
        """Normalised."""

        def chunks(rows: np.ndarray) -> Chunked:
            predicted = self.network(self._observations(picks.take(rows)))
            advance(len(set(rows)))
            return predicted

        with progress("Evaluating", count := len(picks.source), "samples") as advance:
            return in_calls(chunks, _ROWS_PER_CALL[self.network.model.has_vlm], np.arange(count))


def errors(
    predicted: Chunked, actions: Chunked, mask: Bool[np.ndarray, "samples horizon action"], mean: Any
) -> dict[str, float]:
    wrong, spread = ((np.broadcast_to(x, actions.shape) - actions)[mask].astype(np.float64) for x in (predicted, mean))
    return dict(
        zip(METRICS, (np.abs(wrong).mean(), np.square(wrong).sum() / max(np.square(spread).sum(), 1e-12)), strict=True)
    )


def _evaluated(offline: Offline) -> dict[str, Any]:
    run, scored, sections = offline.network.run, [], []
    for picks, score in scores.held_out(run, offline.sources, offline.network.config.eval_samples):
        number = int(picks.source[0])
        mean, (actions, mask) = offline.chunks.mean(number, offline.splits[number].train), offline.chunks(picks)
        predictions = {"mean_action": mean, "policy": offline.predict(picks)}
        scored.append(own := score({name: errors(values, actions, mask, mean) for name, values in predictions.items()}))
        pictures = _episode_plots(picks, predictions["policy"], actions, mask)
        sections.append(Section(f"Source: {own.name}", [Table.from_rows(own.rows, METRICS), *pictures]))
    results = scores.write_results(run, scored, METRICS, _finding)
    summary = Section("Summary", [*results["findings"], Table.from_rows(results["rows"], METRICS), _METHOD])
    curves = run_report.training(run, {"Loss": ["loss"], "Its terms": ["actions", "latent", "target", "decoded"]})
    write_page(
        run.path / "report.html", f"Policy {run.path.name}", [summary, curves, *sections, run_report.settings(run)]
    )
    return results


def _finding(rows: scores.Rows) -> str:
    ours, control = (rows[name]["action_l1"] for name in ("policy", "mean_action"))
    verdict = "below" if ours < control else "no better than"
    return f"The policy's held-out action error, {ours:.3f}, is {verdict} the mean action's, {control:.3f}."


def _episode_plots(picks: Picks, predicted: Chunked, actions: Chunked, mask: np.ndarray) -> list[Picture]:
    rows = np.flatnonzero(picks.episode == picks.episode[0])
    steps = picks.start[rows].tolist()
    panels = [
        Plot(
            f"dimension {dim}",
            "step",
            {"recorded": (steps, actions[rows, 0, dim]), "policy": (steps, predicted[rows, 0, dim])},
        )
        for dim in np.flatnonzero(mask.any((0, 1)))[:_SHOWN_DIMENSIONS]
    ]
    caption = f"The first action of each chunk in held-out episode {picks.episode[0]}."
    return [plots(panels[begin : begin + 4], caption) for begin in range(0, len(panels), 4)]
