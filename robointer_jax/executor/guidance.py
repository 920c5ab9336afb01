"""`visuomotor reproduce guidance`: whether a world model's predictions help an executor, in Meta-World."""

import dataclasses
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from robointer_jax.executor import evaluation, origins, scores, training
from robointer_jax.executor.config import TRACE, TRUTH, ExecutorConfig
from robointer_jax.gains import paired_gain, verdict
from robointer_jax.planner import training as planner_training
from robointer_jax.planner.model import open_model
from robointer_jax.planner.reproduction import demonstrations, planner_config
from robointer_jax.sources import open_data
from robointer_jax.world import reproduction as worlds
from visuomotor import cluster
from visuomotor.data.sources import Paths
from visuomotor.errors import UserError
from visuomotor.presets import load_config
from visuomotor.report.page import Section
from visuomotor.reproducing import begin_simulated, take_settings, write_comparison
from visuomotor.settings import bounded
from visuomotor.storage import PathLike, any_path

log = logging.getLogger(__name__)

NONE, WORLD = "none", "world"
_FOR_WORLDS = "world."  # Begins the settings that go to the world models.
_MODELS = ("trace", "no_control")
_TRACES = {"plan.fields": "trace", "vlm.answer_tokens": 80}
_METHOD = (
    "Each row is the vanilla executor with more tokens. no_control gets an unsteered world model's latents; plan_only "
    "a planner's trace; world the latents of a model that the same trace steers; and oracle the true future's. No "
    "other row sees anything of the future, in training either. gain is in mols, over none. Brackets hold 95% "
    "intervals over the held-out episodes, and leave out how much a training run varies."
)


@dataclasses.dataclass(frozen=True)
class Budget(worlds.Budget):
    """The comparison's own settings."""

    planner: str = ""
    planner_steps: int = bounded(300, ge=0, le=10**9)
    worlds: str = ""


def configs(models: Path, planner: str, seed: int, overrides: Mapping[str, Any]) -> dict[str, ExecutorConfig]:
    if fixed := [
        key for key in overrides if key in ("seed", "form", "foresight.world", "foresight.shows", "foresight.steered")
    ]:
        raise UserError(f"The comparison sets '{fixed[0]}' itself.")
    steered, unsteered = (str(models / name) for name in _MODELS)
    rows: dict[str, dict[str, Any]] = {
        NONE: {},
        "no_control": {"foresight.world": unsteered, "foresight.steered": False},
        "plan_only": {"foresight.shows": TRACE, "planner": planner},
        WORLD: {"foresight.world": steered, "planner": planner},
        "oracle": {"foresight.world": steered, "foresight.shows": TRUTH},
    }
    shared = {**_TRACES, "every": 9, **overrides, "seed": seed}
    return {
        name: training.settings_of(load_config("robointer/vanilla_small", shared | own)) for name, own in rows.items()
    }


def reproduce(
    workdir: PathLike, seed: int = 0, data: Paths = (), overrides: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Trains and scores every row, and returns what comparison.json holds. Called again, it resumes."""
    folder, settings = any_path(workdir), dict(overrides or {})
    budget, runs = take_settings(Budget, settings), folder / "runs"
    own = {key.removeprefix(_FOR_WORLDS): settings.pop(key) for key in list(settings) if key.startswith(_FOR_WORLDS)}
    own |= {key: value for key, value in settings.items() if key.startswith("data.")}
    models = any_path(budget.worlds) / "runs" if budget.worlds else runs / "worlds"
    imagining = worlds.configs(_MODELS, budget, models, seed, own)
    shared = {key: value for key, value in settings.items() if key.startswith(("vlm.", "plan.", "data."))}
    planning = planner_config(seed, _TRACES | shared | {"steps": budget.planner_steps})
    acting, results = configs(models, budget.planner or str(runs / "planner"), seed, settings), {}
    with cluster.together(folder):
        fixed = {key: value for key, value in dataclasses.asdict(budget).items() if key not in ("planner", "worlds")}
        begin_simulated(folder, data, {"comparison": "guidance", "seed": seed} | fixed)
        path = demonstrations(budget.episodes)
        if budget.planner:  # The rows that use it must be scored on the same episodes as the rest.
            shown = open_data([path], acting[WORLD])
            splits = shown.splits(acting[WORLD], np.zeros(0, np.uint64))
            origins.require_unseen(open_model(budget.planner).seen, splits, shown, "Leave --config.planner out.")
        else:
            with planner_training.trained(planning, [path], runs / "planner"):
                pass
        if not budget.worlds:
            worlds.train_rows(imagining, budget, models)
        for name, config in acting.items():
            log.info(f"Row {name}")
            with training.trained(config, [path], runs / name) as (run, opened):
                results[name] = evaluation.evaluate_run(run, opened)
        if not results[NONE]["rows"]:
            raise UserError("No episode is held out. Raise --config.episodes, in a new workdir.")
        return _compared(folder, seed, results)


def _compared(folder: Path, seed: int, results: Mapping[str, Any]) -> dict[str, Any]:
    def gain(first: str, second: str) -> tuple[float, list[float]]:
        return paired_gain(*(results[name]["episode_sums"]["policy"] for name in (first, second)))

    pairs = [(WORLD, NONE), (WORLD, "no_control"), (WORLD, "plan_only"), ("oracle", WORLD)]
    found = {
        "headline_metrics": ["mols", "gain", *scores.METRICS[1:]],
        "findings": [verdict(*pair, *gain(*pair), "mols") for pair in pairs],
        "rows": {name: one["rows"]["policy"] | {"gain": gain(name, NONE)[0]} for name, one in results.items()},
        "shown_intervals": {name: {"gain": gain(name, NONE)[1]} for name in results},
    }
    return write_comparison(folder, f"Guidance, seed {seed}", found, [Section("Method", [evaluation.METHOD, _METHOD])])
