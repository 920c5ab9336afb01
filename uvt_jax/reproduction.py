"""`visuomotor reproduce uvt` and `uvt_flow`: the paper's comparison of targets, in Meta-World on two cores."""

import dataclasses
import functools
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from uvt_jax import comparison
from visuomotor import cluster, hosts
from visuomotor.data.selectors import split_names
from visuomotor.data.sources import Paths
from visuomotor.errors import UserError
from visuomotor.policy import training
from visuomotor.policy.config import PolicyConfig
from visuomotor.policy.inference import load_policy
from visuomotor.presets import find_system, load_config
from visuomotor.reproducing import claim, recorded, take_settings
from visuomotor.settings import bounded, flatten
from visuomotor.sim.evaluation import evaluate
from visuomotor.sim.recording import Recording
from visuomotor.sim.settings import Rollout
from visuomotor.storage import PathLike, any_path

log = logging.getLogger(__name__)

RECORDING = Recording(("button-press-topdown", "coffee-button", "plate-slide", "window-open"), max_steps=120, seed=20)
VALIDATION_GOALS = 1000  # The seed of the goals on which settings were chosen. No comparison may report them.
ROWS: dict[str, dict[str, Any]] = {
    "actions": {"target.kind": "actions"},
    "aux_codes": {"target.kind": "aux_codes", "tokenizer": "codes"},
    "aux_latent": {"target.kind": "aux_latent", "tokenizer": "latents"},
    "uvt": {"target.kind": "uvt", "tokenizer": "latents"},  # At this scale, codes say little of the action.
    "terra": {"target.kind": "terra", "tokenizer": "latents"},
    "blind": {"target.kind": "actions", "observation.cameras": "none"},
    "uvt_codes": {"target.kind": "uvt", "tokenizer": "codes"},  # Only on request.
}
STEPS = {"regression": 2000, "flow": 3000}  # A flow takes longer to learn.
_SHARED: dict[str, Any] = {"data.held_out_fraction": 0.1, "data.stride": 2}


@dataclasses.dataclass(frozen=True)
class Budget:
    """The comparison's own settings."""

    steps: int = bounded(STEPS["regression"], ge=10, le=10**9)
    tokenizer_steps: int = bounded(1200, ge=3, le=10**9)
    episodes: int = bounded(40, ge=2, le=100_000)
    rollouts: int = bounded(25, ge=1, le=100_000)
    max_steps: int = bounded(150, ge=1, le=500)
    rows: str = ",".join(list(ROWS)[:-1])


def reproduce(
    head: str, workdir: PathLike, seed: int = 0, data: Paths = (), overrides: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Trains and rolls out every row, and returns what comparison.json holds. Called again, it resumes."""
    folder, settings = any_path(workdir), {"steps": STEPS[head], **(overrides or {})}
    budget = take_settings(Budget, settings)
    if data or not 0 <= seed < VALIDATION_GOALS:
        raise UserError(
            f"This comparison records its own data. Give no --data, and a --seed from 0 to {VALIDATION_GOALS - 1}."
        )
    tokenizers, policies = configs(head, budget, seed, folder, settings)
    with cluster.together(folder):
        if hosts.group.count > 1:
            raise UserError("This comparison runs on one host.")
        claim(
            folder,
            {"head": head, "seed": seed}
            | {key: getattr(budget, key) for key in ("steps", "tokenizer_steps", "episodes")},
        )
        path = recorded("metaworld_policy", dataclasses.replace(RECORDING, episodes=budget.episodes))
        for name, config in tokenizers.items():
            log.info(f"Tokenizer of {name}")
            with find_system(config.system).trained(config, [path], folder / "tokenizers" / name):
                pass
        goals, outcomes = Rollout(episodes=budget.rollouts, max_steps=budget.max_steps, seed=seed, videos=0), {}
        for (row, metric), config in policies.items():
            log.info(f"Row {row}, {config.steps:,} steps")
            with training.trained(config, [path], run := _run(folder, row, metric)):
                outcomes[row, metric] = evaluate(load_policy(run), goals, run / "rollouts")["episodes"]
        return comparison.write(folder, f"UVT's comparison under the {head} head, seed {seed}", outcomes)


with_regression, with_flow = (functools.partial(reproduce, head) for head in ("regression", "flow"))


def _run(folder: Path, row: str, metric: str) -> Path:
    return folder / "runs" / (row + metric.removeprefix("success"))


def configs(
    head: str, budget: Budget, seed: int, folder: Path, overrides: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[tuple[str, str], PolicyConfig]]:
    """The tokenizers, and each row's policies, in the order of training. What defines a row cannot be overridden."""
    wanted = split_names(budget.rows)
    if unknown := [name for name in wanted if name not in ROWS] or [""] * (not wanted):
        raise UserError(f"There is no row named '{unknown[0]}'. Choose from: {', '.join(ROWS)}.")
    if fixed := [key for key in overrides if key in ("seed", "head.kind", "target.kind", "tokenizer", "target.vae")]:
        raise UserError(f"The comparison sets '{fixed[0]}' itself.")
    policies, own = {}, {key: value for key, value in overrides.items() if not key.startswith("text.")}
    for row in (name for name in ROWS if name in wanted):
        values: dict[str, Any] = _SHARED | own | ROWS[row] | {"seed": seed, "head.kind": head}
        values |= {"tokenizer": str(folder / "tokenizers" / values["tokenizer"])} if "tokenizer" in values else {}
        for metric, steps in zip(comparison.METRICS, (budget.steps // 10, budget.steps), strict=True):
            policies[row, metric] = training.settings_of(load_config("uvt/small", values | {"steps": steps}))
            values |= {"target.vae": str(_run(folder, row, metric) / "vae")} if values["target.kind"] == "uvt" else {}
    needed = {ROWS[row].get("tokenizer") for row in wanted}
    return {name: _tokenizer(name, budget, overrides) for name in ("codes", "latents") if name in needed}, policies


def _tokenizer(name: str, budget: Budget, overrides: Mapping[str, Any]) -> Any:
    """Like the paper's pretrained model, it is the same for every seed and head. It shares the policies' features."""
    third = budget.tokenizer_steps // 3
    codes = {"steps": third, "refine_steps": budget.tokenizer_steps - third, "optimizer.learning_rate": 2e-3}
    recipes: dict[str, tuple[str, dict[str, Any]]] = {
        "codes": ("univla/small", codes | {"data.stride": 8, "features.grid": 4}),
        "latents": ("terra/plus", {"refine_steps": budget.tokenizer_steps}),
    }
    preset, own = recipes[name]
    known = dict(flatten(load_config(preset).to_dict()))
    shared = {
        key: value
        for key, value in overrides.items()
        if key in known and key.startswith(("features.", "text.", "data."))
    }
    values = load_config(preset, _SHARED | own | {key: value for key, value in shared.items() if key != "data.stride"})
    return find_system(values.system).settings_of(values)
