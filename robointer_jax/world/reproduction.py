"""`visuomotor reproduce world`: what each kind of control adds to a world model, in Meta-World."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from robointer_jax.gains import paired_gain, verdict
from robointer_jax.planner.reproduction import RECORDING
from robointer_jax.settings import Perturbation
from robointer_jax.simulated import write_exact
from robointer_jax.sources import Data
from robointer_jax.world import evaluation, steering, stored, training, trials
from robointer_jax.world.config import WorldConfig
from robointer_jax.world.predicting import Predictor
from robointer_jax.world.trials import CEILING, LAST_FRAME, Scores, Trial
from visuomotor import cluster
from visuomotor.data.sources import Paths
from visuomotor.errors import UserError
from visuomotor.files import digest, read_json, write_json
from visuomotor.presets import load_config
from visuomotor.report.page import Section
from visuomotor.report.table import Table
from visuomotor.reproducing import begin_simulated, recorded, take_settings, write_comparison
from visuomotor.settings import bounded
from visuomotor.storage import PathLike, any_path
from visuomotor.train.run_folder import Run

log = logging.getLogger(__name__)

BASE, STEERED, EXACT = "base", "seg_trace", "seg_trace_unperturbed"
ROWS = {"no_control": "text", "actions": "text,actions", "trace": "text,trace", STEERED: "text,trace,points"}
# With noise in the actions, since a frame would otherwise tell a scripted expert's whole future.
_RECORDING = dataclasses.replace(RECORDING, noise=0.5, seed=31)
_UNPERTURBED = {f"control.perturbation.{field.name}": 0.0 for field in dataclasses.fields(Perturbation)}
_NOISY = Perturbation(*(2 * value for value in dataclasses.astuple(Perturbation())))
_METHOD = (
    "Every row continues one base model, which saw each condition about half of the time, for the same number of steps "
    "on its own conditions. Brackets hold 95% intervals over the held-out episodes."
)


@dataclasses.dataclass(frozen=True)
class Budget:
    """The comparison's own settings."""

    episodes: int = bounded(45, ge=2, le=100_000)
    base_steps: int = bounded(4000, ge=0, le=10**9)
    row_steps: int = bounded(600, ge=0, le=10**9)


def configs(
    rows: Sequence[str], budget: Budget, runs: Path, seed: int, overrides: Mapping[str, Any]
) -> dict[str, WorldConfig]:
    """The base, then the rows that continue it."""
    if fixed := [key for key in overrides if key in ("seed", "steps", "conditions", "init_from")]:
        raise UserError(f"The comparison sets '{fixed[0]}' itself.")

    def config(dropout: float, own: Mapping[str, Any]) -> WorldConfig:
        chances = {f"dropout.{name}": dropout for name in ("actions", "control", "points")} | {"dropout.ending": 0.0}
        return training.settings_of(load_config("world/small", {**chances, **overrides, **own}))

    found = {BASE: config(0.4, _UNPERTURBED | {"steps": budget.base_steps, "seed": seed})}
    shared = {"init_from": str(runs / BASE), "steps": budget.row_steps, "seed": (seed + 1) % 2**31}
    shared["optimizer.learning_rate"] = found[BASE].optimizer.learning_rate / 2
    for name in rows:
        found[name] = config(
            0.0, shared | {"conditions": ROWS.get(name, ROWS[STEERED])} | (_UNPERTURBED if name == EXACT else {})
        )
    return found


def train_rows(wanted: Mapping[str, WorldConfig], budget: Budget, runs: Path) -> tuple[dict[str, Run], Data]:
    path = recorded("metaworld_annotated", dataclasses.replace(_RECORDING, episodes=budget.episodes), write_exact)
    found = {}
    for name, config in wanted.items():
        log.info(f"World model {name}")
        with training.trained(config, [path], runs / name) as (run, data):
            found[name] = run
    return found, data


def reproduce(
    workdir: PathLike, seed: int = 0, data: Paths = (), overrides: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Trains and scores every row, and returns what comparison.json holds. Called again, it resumes."""
    folder, settings = any_path(workdir), dict(overrides or {})
    budget = take_settings(Budget, settings)
    wanted = configs([*ROWS, EXACT], budget, folder / "runs", seed, settings)
    with cluster.together(folder):
        begin_simulated(folder, data, {"comparison": "world", "seed": seed} | dataclasses.asdict(budget))
        runs, opened = train_rows(wanted, budget, folder / "runs")
        base = Predictor(stored.of_run(runs.pop(BASE)))
        worlds = {name: Predictor(stored.of_run(run), base.codec) for name, run in runs.items()}
        if not (horizons := trials.horizons(base, opened, 0, runs[STEERED].splits()[0].held_out)):
            raise UserError("No clip is held out. Raise --config.episodes, in a new workdir.")
        trained = runs[STEERED].splits()[0].train
        return _compared(
            folder, seed, worlds, horizons, lambda: steering.gripper_locator(opened, trained, base.config.image_size)
        )


def _remembered(folder: Path, worlds: Mapping[str, Predictor], name: str, work: Callable[[], Any]) -> Any:
    """Scoring takes as long as training, so it resumes too."""
    config, metric = worlds[STEERED].config, trials.perceptual(worlds[STEERED].config)
    recipe = [world.stored.fingerprint for world in worlds.values()], bool(metric)
    key = digest(recipe, dataclasses.asdict(config.eval), dataclasses.asdict(config.sampling))
    if not (file := folder / "runs" / "scores" / f"{name}-{key}.json").exists():
        write_json(file, work())
    return read_json(file)


def _compared(
    folder: Path,
    seed: int,
    worlds: Mapping[str, Predictor],
    horizons: dict[str, Trial],
    locator: Callable[[], steering.Locator],
) -> dict[str, Any]:
    remembered, short = functools.partial(_remembered, folder, worlds), horizons[""]

    def scored(name: str, trial: Trial, film: trials.Film) -> Scores:
        return remembered(name, functools.partial(trial.score, name, film))

    def films(trial: Trial) -> dict[str, trials.Film]:
        own = {name: trial.predicted(worlds[name]) for name in ROWS}
        return {LAST_FRAME: trial.last_frame, **own, CEILING: trial.ceiling}

    found = {
        name: trials.prefixed([(at, scored(at + name, one, films(one)[name])) for at, one in horizons.items()])
        for name in films(short)
    }
    findings = [
        verdict(STEERED, other, *_gain(trial, *(found[row][key] for row in (STEERED, other))), f"dB in {key}")
        for at, trial in horizons.items()
        for other in (LAST_FRAME, "actions")
        if (key := f"{at}moving_psnr") in found[other]
    ]
    noise, losses = {}, {}
    for name in (STEERED, EXACT):
        changes = {"": lambda one: one, "_noisy": lambda one: one._replace(perturbation=_NOISY)}
        both = [scored(name + kind, short, short.predicted(worlds[name], change)) for kind, change in changes.items()]
        exact, noisy = (np.array(one.get("moving_psnr", one["psnr"]), float) for one in both)
        losses[name] = exact - noisy
        noise[name] = {"exact": np.nanmean(exact), "noisy": np.nanmean(noisy), "loss": np.nanmean(losses[name])}
    saved = _gain(short, losses[EXACT], losses[STEERED])
    findings.append(verdict("Training with perturbations", "without", *saved, "dB kept under noisy controls"))
    steered = {name: worlds[name] for name in ("trace", "no_control")}
    followed = remembered("steering", lambda: steering.under_other_traces(short, steered, locator()))
    if followed:
        findings.append(
            "Given another episode's trace, the gripper ends {to_other_trace:.1f} pixels from its end, and "
            "{to_own_trace:.1f} from its own trace's.".format(**followed["trace"])
        )
    rows = {name: trials.means(own) for name, own in found.items()}
    pictures = [
        picture
        for trial in horizons.values()
        for picture in evaluation.strips(
            trial, {name: films(trial)[name] for name in ("no_control", "actions", STEERED)}
        )
    ]
    sections = [
        Section("Method", [evaluation.METHOD, _METHOD, Table.from_rows(rows, evaluation.ALL)]),
        Section("Predictions", pictures),
        Section("Another episode's trace", [steering.METHOD, Table.from_rows(followed, steering.METRICS)]),
        Section(
            "Noisy controls",
            ["moving_psnr, under twice the usual perturbation.", Table.from_rows(noise, ["exact", "noisy", "loss"])],
        ),
    ]
    results = {"headline_metrics": [name for name in evaluation.HEADLINES if name in rows[STEERED]], "rows": rows}
    results |= {"findings": findings, "noisy_controls": noise, "other_traces": followed}
    return write_comparison(folder, f"The world model, seed {seed}", results, sections)


def _gain(trial: Trial, ours: Sequence[Any], theirs: Sequence[Any]) -> tuple[float, list[float]]:
    """Over the clips that have the metric."""
    values = np.array([ours, theirs], float)
    groups = [(trial.picks.episode == episode) & ~np.isnan(values[0]) for episode in np.unique(trial.picks.episode)]
    return paired_gain(*([[own[group].sum(), group.sum()] for group in groups if group.any()] for own in values))
