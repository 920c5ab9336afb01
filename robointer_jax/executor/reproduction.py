"""`visuomotor reproduce executors`: the paper's forms and its ablation of the plan's fields, in Meta-World."""

import dataclasses
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from robointer_jax.executor import evaluation, scores, training
from robointer_jax.executor.config import FORMS, TE_MODULAR, VANILLA, ExecutorConfig
from robointer_jax.gains import paired_gain, verdict
from robointer_jax.planner import training as planner_training
from robointer_jax.planner.reproduction import Budget as PlannerBudget
from robointer_jax.planner.reproduction import demonstrations, planner_config
from visuomotor import cluster
from visuomotor.data.selectors import split_names
from visuomotor.data.sources import Paths
from visuomotor.errors import UserError
from visuomotor.policy.inference import load_policy
from visuomotor.presets import load_config
from visuomotor.report.page import Section
from visuomotor.report.table import Table
from visuomotor.reproducing import begin_simulated, take_settings, write_comparison
from visuomotor.settings import bounded
from visuomotor.sim.evaluation import evaluate
from visuomotor.sim.settings import Rollout
from visuomotor.storage import PathLike, any_path

log = logging.getLogger(__name__)

BLIND, ORACLE, MEAN = "blind", "oracle", "mean_action"
CONDITIONS = {"in_distribution": "none", "lighting": "lighting", "camera": "camera"}
_PAPER = dict(zip((*FORMS, ORACLE), (0.3086, 0.3218, 0.3340, 0.3543, 0.3439, 0.3861), strict=True))
_METHOD = (
    "blind is vanilla without images. Brackets hold 95% intervals, from 10,000 resamples of the held-out episodes or "
    "Wilson's for a success. They leave out how much a training run varies."
)


@dataclasses.dataclass(frozen=True)
class Budget(PlannerBudget):
    """The comparison's own settings."""

    planner: str = ""
    planner_steps: int = bounded(0, ge=0, le=10**9)
    rollouts: int = bounded(10, ge=0, le=100_000)
    max_steps: int = bounded(120, ge=1, le=500)
    ablation: bool = True
    rows: str = ",".join((BLIND, *FORMS))


def reproduce(
    workdir: PathLike, seed: int = 0, data: Paths = (), overrides: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Trains and scores every row, and returns what comparison.json holds. Called again, it resumes."""
    folder, settings = any_path(workdir), dict(overrides or {})
    budget = take_settings(Budget, settings)
    runs = configs(budget, seed, budget.planner or str(folder / "runs" / "planner"), settings)
    with cluster.together(folder):
        begin_simulated(folder, data, {"comparison": "executors", "seed": seed, "episodes": budget.episodes})
        path, results = demonstrations(budget.episodes), {}
        if not budget.planner:
            shared = {key: value for key, value in settings.items() if key.startswith(("vlm.", "plan.", "data."))}
            shared |= {"steps": budget.planner_steps} if budget.planner_steps else {}
            with planner_training.trained(planner_config(seed, shared), [path], folder / "runs" / "planner"):
                pass
        for name, config in runs.items():
            log.info(f"Row {name}")
            with training.trained(config, [path], folder / "runs" / name) as (run, opened):
                results[name] = evaluation.evaluate_run(run, opened)
        if not results[VANILLA]["rows"]:
            raise UserError("No episode is held out. Raise --config.episodes, in a new workdir.")
        return _compared(folder, seed, budget, results, runs[VANILLA].plan.names[-1])


def configs(budget: Budget, seed: int, planner: str, overrides: Mapping[str, Any]) -> dict[str, ExecutorConfig]:
    """What defines a row cannot be overridden."""
    wanted = {VANILLA, *split_names(budget.rows)}
    if unknown := sorted(wanted - {BLIND, *FORMS}):
        raise UserError(f"There is no row named '{unknown[0]}'. Choose from: {', '.join((BLIND, *FORMS))}.")
    if fixed := [key for key in overrides if key in ("seed", "form", "fields_read", "observation.cameras")]:
        raise UserError(f"The comparison sets '{fixed[0]}' itself.")

    def config(form: str, **own: Any) -> ExecutorConfig:
        return training.settings_of(load_config(f"robointer/{form}_small", {**overrides, "seed": seed, **own}))

    runs = {BLIND: config(VANILLA, **{"observation.cameras": "none"}), VANILLA: config(VANILLA)}
    runs |= {form: config(form, planner=planner) for form in FORMS[1:]}
    fields = runs[TE_MODULAR].plan.names[:-1] if budget.ablation and TE_MODULAR in wanted else ()
    ablated = {f"+{field}": config(TE_MODULAR, fields_read=count) for count, field in enumerate(fields, 1)}
    return {name: one for name, one in runs.items() if name in wanted} | ablated


def _compared(folder: Path, seed: int, budget: Budget, results: Mapping[str, Any], last: str) -> dict[str, Any]:
    places = {MEAN: (VANILLA, MEAN)} | {name: (name, "policy") for name in results if name[0] != "+"}
    steps = {VANILLA: places[VANILLA]} | {name: (name, ORACLE) for name in results if name[0] == "+"}
    if TE_MODULAR in results:
        places[ORACLE] = TE_MODULAR, ORACLE
        steps |= {f"+{last}": places[ORACLE]} if budget.ablation else {}

    def gain(place: tuple[str, str], other: tuple[str, str]) -> tuple[float, list[float]]:
        return paired_gain(*(results[run]["episode_sums"][row] for run, row in (place, other)))

    def table(chosen: Mapping[str, tuple[str, str]], others: list[tuple[str, str]]) -> tuple[Any, Any]:
        gains = {name: gain(place, other) for (name, place), other in zip(chosen.items(), others, strict=False)}
        rows = {name: results[run]["rows"][row] | {"gain": gains[name][0]} for name, (run, row) in chosen.items()}
        return rows, {name: {"gain": interval} for name, (_, interval) in gains.items()}

    rows, intervals = table(places, [places[VANILLA]] * len(places))
    ablation, ablation_intervals = table(steps, [steps[VANILLA], *steps.values()])
    best = max((name for name in FORMS[1:] if name in rows), key=lambda name: rows[name]["mols"], default=VANILLA)
    pairs = [(VANILLA, MEAN), (VANILLA, BLIND), (ORACLE, VANILLA), (best, VANILLA)]
    findings = [
        verdict(a, b, *gain(places[a], places[b]), "mols") for a, b in pairs if a != b and {a, b} <= set(places)
    ]
    if len(ablation) > 1:
        findings.append(
            f"The largest gain in the ablation is at {max(ablation, key=lambda name: ablation[name]['gain'])}."
        )
    success, spreads = _closed_loop(folder, seed, budget, dict.fromkeys((VANILLA, best)) if budget.rollouts else {})
    sections = [
        Section("Method", [evaluation.METHOD, _METHOD, "gain is in mols, over vanilla."]),
        Section(
            "True fields, added one at a time",
            [Table.from_rows(ablation, ["mols", "action_l1", "gain"], ablation_intervals)],
        ),
        Section("Closed-loop success", [Table.from_rows(success, list(CONDITIONS), spreads)]),
        Section("The paper's figures", [Table.from_rows({name: {"mols": x} for name, x in _PAPER.items()}, ["mols"])]),
    ]
    found = {"headline_metrics": ["mols", "gain", *scores.METRICS[1:]], "findings": findings, "rows": rows}
    found |= {"shown_intervals": intervals, "ablation": ablation, "ablation_intervals": ablation_intervals}
    found |= {
        "oracles": {
            name: one["rows"][ORACLE] for name, one in results.items() if name in FORMS and ORACLE in one["rows"]
        }
    }
    return write_comparison(
        folder, f"The executors, seed {seed}", found | {"success": success, "success_intervals": spreads}, sections
    )


def _closed_loop(folder: Path, seed: int, budget: Budget, forms: Mapping[str, Any]) -> tuple[Any, Any]:
    """Each form's success on unseen goals in each condition, and its interval."""
    rows, intervals = {form: {} for form in forms}, {form: {} for form in forms}  # type: ignore[var-annotated]
    for form in forms:
        policy = load_policy(run := folder / "runs" / form)
        for name, perturb in CONDITIONS.items():
            goals: Any = {"episodes": budget.rollouts, "max_steps": budget.max_steps, "seed": seed, "perturb": perturb}
            found = evaluate(policy, Rollout(videos=0, environments=8, **goals), run / "rollouts")
            rows[form][name], intervals[form][name] = (
                found[key]["all"]["success"] for key in ("rows", "shown_intervals")
            )
    return rows, intervals
