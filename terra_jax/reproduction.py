"""`visuomotor reproduce terra`: the paper's comparison of tokenizers, on two cores."""

import dataclasses
import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from terra_jax import findings, report
from terra_jax.evaluation import sources_of, untrained, with_findings
from terra_jax.inference import of_run
from terra_jax.metrics import NUISANCE_DROP, READER_METRICS, TRANSPORT_METRICS
from terra_jax.reproduction_rows import START, Budget, row_configs
from terra_jax.scoring import Scoring
from terra_jax.systems import AnyConfig
from terra_jax.training import outlines, trained
from visuomotor import cluster, hosts
from visuomotor.data.sources import Paths, open_sources
from visuomotor.errors import UserError
from visuomotor.files import write_json
from visuomotor.report.page import Section
from visuomotor.report.table import Table
from visuomotor.reproducing import claim, recorded, take_settings
from visuomotor.sim.recording import Recording
from visuomotor.storage import PathLike, any_path
from visuomotor.train import costs
from visuomotor.train.mesh import abstract_mesh
from visuomotor.train.run_folder import open_run

log = logging.getLogger(__name__)

# Sources that differ in their camera and their tasks. The last camera rides on the arm.
VARIANTS = {
    "metaworld_close": Recording(("button-press-topdown", "drawer-close", "window-close"), camera="corner", seed=12),
    "metaworld_grasp": Recording(("pick-place", "push", "basketball"), camera="corner4", seed=10),
    "metaworld_open": Recording(("door-open", "window-open", "faucet-open"), camera="corner3", seed=11),
    "metaworld_wrist": Recording(("reach", "pick-place", "drawer-open"), camera="behindGripper", zoom=1.0, seed=13),
}
_STEPS_PER_EPISODE = 80

_PAPER_METRICS = (*READER_METRICS, NUISANCE_DROP, TRANSPORT_METRICS[-1])
_PAPER = {
    "lapa": (0.819, None, None, None, None, None, None),
    "univla": (0.785, 0.763, 0.778, 0.875, 0.785, 0.230, None),
    "net_only": (0.817, 0.703, 0.790, 0.983, 0.800, 0.336, None),
    "stage1": (0.807, 0.734, 0.767, 0.909, 0.807, 0.224, None),
    "reconstruction": (0.784, 0.732, 0.760, 0.909, 0.807, 0.226, 0.893),
    "eat_no_inv": (0.764, 0.700, 0.733, 0.915, 0.784, 0.197, None),
    "eat": (0.723, 0.671, 0.717, 0.909, 0.764, 0.179, 0.806),
}
CLAIMS = [
    *(
        (f"EAT beats {row} on action NMSE", "eat", row, "action_nmse")
        for row in ("reconstruction", "lapa", "univla", "untrained")
    ),
    ("The dynamics component lowers profile NMSE", "stage1", "net_only", "profile_nmse"),
    ("EAT lowers far-quartile transport NMSE", "eat", "reconstruction", "transport_nmse_q4"),
    ("EAT lowers the nuisance drop", "eat", "reconstruction", NUISANCE_DROP),
    *(
        (f"L_{term} lowers action NMSE", "eat", f"eat_no_{term}", "action_nmse")
        for term in ("effect", "rel", "dist", "inv")
    ),
    *((f"plus beats {row} on action NMSE", "plus", row, "action_nmse") for row in ("eat", "pca")),
]


def reproduce(
    workdir: PathLike, seed: int = 0, data: Paths = (), overrides: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Trains every row, scores them side by side, and returns what comparison.json holds. Called again, it resumes."""
    folder, settings = any_path(workdir), dict(overrides or {})
    budget = take_settings(Budget, settings)
    configs = row_configs(budget, seed, folder / "runs", settings)
    given = [data] if isinstance(data, str | os.PathLike) else list(data)
    with cluster.together(folder):
        _require_actions(given, next(iter(configs.values())), budget)
        hosts.first(lambda: claim(folder, {"seed": seed, "steps": budget.steps, "refine_steps": budget.refine_steps}))
        paths = [*simulated_sources(budget.episodes), *given]
        for name, config in configs.items():
            log.info(f"Row {name}")
            with trained(config, paths, folder / "runs" / name):
                pass
        results = _scored(folder, configs, budget.grids)
        if hosts.is_first():
            paper = Table.from_rows(
                {k: dict(zip(_PAPER_METRICS, v, strict=True)) for k, v in _PAPER.items()}, _PAPER_METRICS
            )
            work = Table.from_rows(results["rows"], ["updates", "training_tflop"])
            sections = [Section("The paper's figures, on 29 sources", [paper]), Section("Training budget", [work])]
            write_json(folder / "comparison.json", results)
            write_json(folder / "results.json", results["rows"])
            report.write_comparison(folder / "report.html", f"TERRA's comparison, seed {seed}", results, sections)
        return results


def simulated_sources(episodes: int) -> list[Path]:
    """With this many episodes of each task."""
    variants = VARIANTS.items() if episodes else ()
    return [
        recorded(name, dataclasses.replace(one, episodes=episodes, max_steps=_STEPS_PER_EPISODE))
        for name, one in variants
    ]


def _require_actions(paths: Sequence[PathLike], config: AnyConfig, budget: Budget) -> None:
    if not paths and not budget.episodes:
        raise UserError("With episodes=0 nothing is simulated. Give datasets with --data.")
    by_name = {key: getattr(config.data, key) for key in ("sources", "weights")}
    own: Any = {
        key: {name: one for name, one in table.items() if name not in VARIANTS} for key, table in by_name.items()
    }
    for source in open_sources(paths, dataclasses.replace(config.data, **own), config.FRAMES) if paths else ():
        if not source.dataset.action_dim:
            raise UserError(
                f"{source.dataset.name} has no actions, so no reader can score it. Give datasets with actions, or "
                f"name its fields with --config.data.sources.{source.dataset.name}.action."
            )


def _scored(folder: Path, configs: Mapping[str, AnyConfig], grids: bool) -> dict[str, Any]:
    runs = {name: open_run(folder / "runs" / name).pinned() for name in configs}
    tokenizers = {name: of_run(run) for name, run in runs.items() if name != START}
    first = runs.get(START) or next(iter(runs.values()))
    sources = sources_of(first)
    scored, _ = Scoring(first, sources, {"untrained": untrained(of_run(first))} | tokenizers, grids).results()
    work = {name: _work(config, len(sources)) for name, config in configs.items()}
    for name in tokenizers:
        parts = [work[name], *([work[START]] if configs[name].init_from else [])]
        scored["rows"][name] |= {key: sum(part[key] for part in parts) for key in work[name]}
    lines = [findings.SCALE, *findings.answers(scored, CLAIMS), *findings.cautions(scored, tokenizers)]
    return with_findings(scored, lines)


def _work(config: AnyConfig, sources: int) -> dict[str, float]:
    """Counted from the steps' matrix products."""
    stages, mesh = [stage for stage in outlines(config, sources) if stage.steps], abstract_mesh((1, 1, 1))
    flops = [one.steps * costs.product_flops(costs.needed(one.trace(mesh, "cpu").jaxpr)) for one in stages]
    return {"updates": sum(stage.steps for stage in stages), "training_tflop": sum(flops) / 1e12}
