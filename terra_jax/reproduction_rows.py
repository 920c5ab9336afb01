"""The rows of TERRA's comparison, as configs with the same number of updates."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from terra_jax.systems import AnyConfig, read_config
from visuomotor.data.selectors import split_names
from visuomotor.errors import UserError
from visuomotor.presets import load_config
from visuomotor.settings import bounded, flatten

START = "start"  # The first stage that the refined rows share. It is no row itself.
REPORTED_FOLDS = 3  # Of four. Settings were chosen on the last.
_SHARED = {"eval_clips": 700, "checkpoint_every": 300}
_ABLATED = {"effect": "effect", "rel": "relation", "dist": "distribution", "inv": "invariance"}

# Each was chosen from the same number of trials, by benchmarks/recipe.py.
RATES = {
    "lapa": 2e-3,
    "univla": 2e-3,
    "net_only": 1e-3,
    "stage1": 1e-3,
    "reconstruction": 3e-4,
    "eat_no_effect": 1e-3,
    "eat_no_rel": 1e-3,
    "eat_no_dist": 1e-3,
    "eat_no_inv": 1e-3,
    "eat": 1e-3,
    "plus": 2e-3,
}


@dataclasses.dataclass(frozen=True)
class Budget:
    """The comparison's own settings."""

    steps: int = bounded(900, ge=2, le=10**9)
    refine_steps: int = bounded(300, ge=1, le=10**9)
    episodes: int = bounded(24, ge=0, le=100_000)
    rows: str = ",".join(RATES)
    grids: bool = True


def row_configs(budget: Budget, seed: int, runs: Path, overrides: Mapping[str, Any]) -> dict[str, AnyConfig]:
    """In the order of training. An override goes to every row that has its key, unless that key defines the row."""
    recipes, wanted = _recipes(budget, runs), split_names(budget.rows)
    if unknown := [name for name in wanted if name not in RATES] or [""] * (not wanted):
        raise UserError(f"There is no trained row named '{unknown[0]}'. Choose from: {', '.join(RATES)}.")
    needs_start = any("init_from" in recipes[name][1] for name in wanted)
    configs, unused = {}, dict(overrides)
    for name in [*[START] * needs_start, *(name for name in recipes if name in wanted)]:
        preset, settings = recipes[name]
        defaults = dict(flatten(load_config(preset).to_dict()))
        own = {key: value for key, value in overrides.items() if key in defaults or key.startswith("data.")}
        unused = {key: value for key, value in unused.items() if key not in own}
        common = _SHARED | {"seed": seed, "data.fold": seed % REPORTED_FOLDS}
        defining = {key: value for key, value in settings.items() if not key.endswith(("steps", "learning_rate"))}
        configs[name] = read_config(load_config(preset, common | settings | own | defining).to_dict())
        if configs[name].FRAMES == 2:
            configs[name] = _over_the_same_span(configs[name], own)
    if unused:
        raise UserError(f"No row has the config key '{next(iter(unused))}'. `visuomotor presets NAME` lists the keys.")
    return configs


def _recipes(budget: Budget, runs: Path) -> dict[str, tuple[str, dict[str, Any]]]:
    total = budget.steps + budget.refine_steps
    whole = {"steps": total, "refine_steps": 0}
    branch = {"steps": 0, "refine_steps": budget.refine_steps, "init_from": str(runs / START)}
    recipes: dict[str, tuple[str, dict[str, Any]]] = {
        "lapa": ("lapa/small", {"steps": total}),
        "univla": ("univla/small", {"steps": total // 3, "refine_steps": total - total // 3}),
        "net_only": ("terra/small", whole | {"model.modes": 1}),
        "stage1": ("terra/small", whole),
        "reconstruction": ("terra/small", branch | {"refine.objective": "reconstruction"}),
        **{f"eat_no_{term}": ("terra/small", branch | {f"refine.{key}_weight": 0}) for term, key in _ABLATED.items()},
        "eat": ("terra/small", branch),
        "plus": ("terra/plus", {"steps": 0, "refine_steps": total}),
    }
    rated = {
        name: (preset, own | {f"{'optimizer' if own['steps'] else 'refine'}.learning_rate": RATES[name]})
        for name, (preset, own) in recipes.items()
    }
    start = {"steps": budget.steps, "refine_steps": 0, "optimizer.learning_rate": RATES["stage1"]}
    return {START: ("terra/small", start)} | rated


def _over_the_same_span(config: Any, overrides: Mapping[str, Any]) -> AnyConfig:
    """A stride that the user gave is TERRA's, and a pair spans four of those."""
    if "data.stride_seconds" in overrides:
        raise UserError("Rows round data.stride_seconds differently, so their clips would differ. Set data.stride.")
    stride = config.data.stride * (4 if "data.stride" in overrides else 1)
    return dataclasses.replace(config, data=dataclasses.replace(config.data, stride=stride))
