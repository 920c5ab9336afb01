"""Where an executor's VLM and planner come from, and the copies that make its run folder whole."""

import re
from typing import NamedTuple

import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from robointer_jax.executor.config import ExecutorConfig
from robointer_jax.executor.inference import PLANNER
from robointer_jax.executor.sources import Data
from robointer_jax.planner.model import PlannerModel, on_host, open_model
from visuomotor.backbones import hub
from visuomotor.backbones.pretrained import Pretrained, in_folder
from visuomotor.errors import UserError
from visuomotor.files import staged
from visuomotor.nn import lora
from visuomotor.nn.trees import Params, joined
from visuomotor.policy.weights import require_fit
from visuomotor.settings import validate
from visuomotor.storage import remove_folder
from visuomotor.train.run_folder import Run

_OF_THE_ROBOT = re.compile("actions_in|actions_out|places|state")  # Layers that may start anew under `init_from`.


class Origin(NamedTuple):
    vlm: Pretrained
    fingerprint: str
    planner: PlannerModel | None  # If one is to be copied into the run.
    seen: np.ndarray  # The ids of the episodes that either has trained on.


def find_origin(config: ExecutorConfig, before: Run | None, parent: Run | None) -> Origin:
    """A run that resumes with the same names needs neither the models that it began with nor a network."""
    stored = validate(ExecutorConfig, before.record["config"]) if before and before.saved_steps() else None
    is_kept = bool(before and hub.has_model(before.backbone / PLANNER)) and stored and stored.planner == config.planner
    needs_planner = config.has_plan and config.planner and not config.plans_itself
    planner = _planner(config) if needs_planner and not is_kept else None
    seen = planner.trained_ids if planner else np.zeros(0, np.uint64)
    if before and stored and _vlm_name(stored) == _vlm_name(config):
        return Origin(in_folder(before.backbone), before.record["inputs"]["backbone"], planner, seen)
    if parent and (system := parent.record["config"].get("system")) != config.system:
        raise UserError(f"init_from is a run of {system}. Give an executor's, and a planner's as --config.planner.")
    if not (name := _vlm_name(config)):
        raise UserError(f"The form {config.form} starts from a planner. Set --config.planner to its run or export.")
    model = _planner(config) if config.starts_as_planner else open_model(name)
    return Origin(model.vlm, model.fingerprint, planner, np.union1d(seen, model.trained_ids))


def _vlm_name(config: ExecutorConfig) -> str:
    return config.planner if config.starts_as_planner else config.vlm.model


def _planner(config: ExecutorConfig) -> PlannerModel:
    model = open_model(config.planner)
    own = model.habits.plan.names if model.habits.plan else ()
    if (
        config.has_plan
        and not config.plans_itself
        and (lacking := [name for name in config.plan.names if name not in own])
    ):
        raise UserError(
            f"The planner {config.planner} does not write {', '.join(lacking)}. Its fields are: "
            f"{','.join(own) or 'none'}. Set --config.plan.fields to some of those."
        )
    return model


def keep(origin: Origin, run: Run, config: ExecutorConfig, data: Data) -> None:
    """A VLM that is tuned has its weights in the checkpoints."""
    held_out = [source.dataset.ids[split.held_out] for source, split in zip(data.sources, run.splits(), strict=True)]
    if leaked := np.isin(np.concatenate(held_out), origin.seen).sum():
        raise UserError(f"The planner has trained on {leaked:,} of this run's held-out episodes. Choose a new workdir.")
    if not hub.has_model(run.backbone):
        with staged(run.backbone, exclusive=True, last="config.json") as draft:
            (origin.vlm.write if config.is_frozen else origin.vlm.describe_in)(draft, config.vlm.image_size)
    if origin.planner:
        remove_folder(run.backbone / PLANNER, "config.json")
        with staged(run.backbone / PLANNER, exclusive=True, last="config.json") as draft:
            origin.planner.write(draft)


def inherited(parent: Run, fresh: Params) -> Params:
    """The variables of `fresh` that start from the parent's. A VLM that the parent kept frozen starts as it is."""
    theirs = flatten_dict(on_host(lora.merged(flatten_dict(joined(*parent.model(parent.latest()[0], "cpu"))))))
    ours = {path: leaf for path, leaf in flatten_dict(fresh).items() if path[-1] not in (lora.DOWN, lora.UP)}
    anew = {path[:2] for path, leaf in ours.items() if path not in theirs or theirs[path].shape != leaf.shape}
    is_tuned = [any(path[0] == "vlm" for path in leaves) for leaves in (theirs, ours)]
    if is_tuned == [True, False]:
        raise UserError(f"init_from, {parent.path}, tuned its VLM, which a frozen one would lose. Set vlm.tuning.")
    kept = {
        path: leaf
        for path, leaf in ours.items()
        if (is_tuned[0] if path[0] == "vlm" else not (path[:2] in anew and _OF_THE_ROBOT.fullmatch(path[1])))
    }
    require_fit(parent, theirs, kept)
    return unflatten_dict({path: theirs[path] for path in kept})
