"""`visuomotor reproduce planner`: SmolVLM before and after fine-tuning, on Meta-World's exact annotations."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from robointer_jax import plans
from robointer_jax.planner import evaluation, scores, training
from robointer_jax.planner.config import PlannerConfig
from robointer_jax.planner.inference import Planner
from robointer_jax.planner.model import open_model
from robointer_jax.simulated import write_exact
from visuomotor import cluster
from visuomotor.data.sources import Paths
from visuomotor.presets import load_config
from visuomotor.report.page import Section
from visuomotor.report.table import Table
from visuomotor.reproducing import begin_simulated, recorded, take_settings, write_comparison
from visuomotor.settings import bounded
from visuomotor.sim.recording import Recording
from visuomotor.storage import PathLike, any_path

# Without noise in the actions, since the open-loop score would otherwise be 0 for any policy.
RECORDING = Recording(
    ("button-press-topdown", "drawer-open", "pick-place", "window-open"), noise=0.0, max_steps=120, seed=30
)
_EXAMPLE = " Answer with JSON alone, with x and y from 0 to {}, like this: {}"


@dataclasses.dataclass(frozen=True)
class Budget:
    episodes: int = bounded(60, ge=2, le=100_000)


def demonstrations(episodes: int) -> Path:
    return recorded("metaworld_annotated", dataclasses.replace(RECORDING, episodes=episodes), write_exact)


def planner_config(seed: int, overrides: Mapping[str, Any]) -> PlannerConfig:
    return training.settings_of(load_config("robointer/planner_small", {**overrides, "seed": seed}))


def reproduce(
    workdir: PathLike, seed: int = 0, data: Paths = (), overrides: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Trains and scores the planner, and returns what comparison.json holds. Called again, it resumes."""
    folder, settings = any_path(workdir), dict(overrides or {})
    budget, config = take_settings(Budget, settings), planner_config(seed, settings)
    with cluster.together(folder):
        begin_simulated(folder, data, {"comparison": "planner", "seed": seed, "episodes": budget.episodes})
        with training.trained(config, [demonstrations(budget.episodes)], folder / "runs" / "planner") as (run, sets):
            held_out = evaluation.HeldOutPlans(sets[0], config.plan, max(config.eval_samples, 1))
            tuned = open_model(run.path)
            said = held_out.planned(Planner(tuned, config.dtype))
        # The base model is shown an answer, since it could not guess their form.
        base = Planner(dataclasses.replace(open_model(config.vlm.model), habits=tuned.habits), config.dtype)
        example = _EXAMPLE.format(config.plan.units - 1, plans.written(held_out.prior, config.plan))
        rows = (
            {"base": held_out.score(held_out.planned(base, example))}
            | held_out.controls()
            | {"planner": held_out.score(said)}
        )
        fields = sorted({metric for metric in rows["planner"] if metric.endswith("box_iou")})
        sections = [
            Section("Method", [f"{len(said):,} frames of held-out episodes. {evaluation.METHOD}"]),
            Section("Each box", [Table.from_rows(rows, fields), *held_out.pictures(said)]),
        ]
        results = {"headline_metrics": [name for name in scores.METRICS if name in rows["planner"]], "rows": rows}
        return write_comparison(
            folder, f"The planner, seed {seed}", results | {"findings": [evaluation.finding(rows)]}, sections
        )
