"""Where an executor's VLM, planner and world model come from, and the copies that make its run folder whole."""

import dataclasses
import re
from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from robointer_jax.annotated import Seen
from robointer_jax.executor.config import VANILLA, ExecutorConfig
from robointer_jax.executor.inference import PLANNER, WORLD
from robointer_jax.planner.model import DESCRIPTION, PlannerModel, on_host, open_model
from robointer_jax.sources import Data
from robointer_jax.world.stored import StoredWorld, open_world
from visuomotor.backbones import hub
from visuomotor.backbones.pretrained import Pretrained, in_folder
from visuomotor.data.splits import Split
from visuomotor.errors import UserError
from visuomotor.files import read_json, staged
from visuomotor.nn import lora
from visuomotor.nn.trees import Params, joined
from visuomotor.settings import differences, validate
from visuomotor.storage import any_path, remove_folder
from visuomotor.train.fit import require_fit
from visuomotor.train.run_folder import Run

_OF_THE_ROBOT = re.compile(
    "actions_in|actions_out|places|state|foresight_.*"
)  # Layers that may start anew under `init_from`.


class Origin(NamedTuple):
    vlm: Pretrained
    fingerprint: str
    planner: PlannerModel | None  # If one is to be copied into the run.
    seen: Seen  # By any of them.
    world: StoredWorld | None
    foresight: dict[str, str]  # Names the models whose outputs are trained on.


def find_origin(config: ExecutorConfig, before: Run | None, parent: Run | None) -> Origin:
    """A run that resumes needs no network, nor a planner's folder that is gone. One that is there may have changed."""
    stored = validate(ExecutorConfig, before.record["config"]) if before and before.saved_steps() else None
    is_used = config.form != VANILLA or config.foresight.reads_trace
    is_gone = stored and config.planner and stored.planner == config.planner and not any_path(config.planner).exists()
    planner = _planner(config) if config.planner and is_used and not is_gone else None
    world = _world(config, before if stored and stored.foresight.world == config.foresight.world else None)
    if not config.starts_as_planner:
        model = None if stored and stored.vlm.model == config.vlm.model else open_model(config.vlm.model)
    elif config.planner:
        model = planner
    else:
        raise UserError(f"The form {config.form} starts from a planner. Set --config.planner to its run or export.")
    imagined = Seen(world.trained_ids if world else np.zeros(0, np.uint64))
    ids, places = zip(imagined, *(one.seen for one in (planner, model) if one), strict=True)
    seen, copied = Seen(np.unique(np.concatenate(ids)), min(places)), planner if config.asked_fields else None
    names = {"world": world.fingerprint} if world else {}
    if config.foresight.reads_trace:
        names["planner"] = (
            planner.fingerprint if planner else cast(Run, before).record["inputs"]["foresight"]["planner"]
        )
    if not model:
        assert before
        return Origin(in_folder(before.backbone), before.record["inputs"]["backbone"], copied, seen, world, names)
    if parent:
        _require_alike(parent, config, model.fingerprint)
    return Origin(model.vlm, model.fingerprint, copied, seen, world, names)


def _world(config: ExecutorConfig, before: Run | None) -> StoredWorld | None:
    if not (name := config.foresight.world):
        return None
    return open_world(before.backbone / WORLD if before and not any_path(name).exists() else name)


def _require_alike(parent: Run, config: ExecutorConfig, backbone: str) -> None:
    """What the weights' shapes would not show."""
    if (system := parent.record["config"].get("system")) != config.system:
        raise UserError(f"init_from is a run of {system}. Give an executor's, and a planner's as --config.planner.")
    theirs = validate(ExecutorConfig, parent.record["config"])
    there = {"head": dataclasses.asdict(theirs.head), "backbone": parent.record["inputs"]["backbone"]}
    free = ["head.draws", "head.dropout", "head.guidance", "head.sampling_steps"]
    free += [] if theirs.is_frozen else ["backbone"]
    if changes := differences(there, {"head": dataclasses.asdict(config.head), "backbone": backbone}, free):
        raise UserError(f"The weights of init_from, {parent.path}, do not fit this run. Match its settings:{changes}")


def _planner(config: ExecutorConfig) -> PlannerModel:
    model = open_model(config.planner)
    own = model.habits.plan.names if model.habits.plan else ()
    if lacking := [name for name in config.asked_fields if name not in own]:
        raise UserError(
            f"The planner {config.planner} does not write {', '.join(lacking)}. Its fields are: "
            f"{','.join(own) or 'none'}. Set --config.plan.fields to some of those, or give another planner."
        )
    return model


def require_unseen(seen: Seen, splits: Sequence[Split], data: Data, remedy: str) -> None:
    """For splits that were decided without this planner."""
    held_out = [source.dataset.ids[split.held_out] for source, split in zip(data.sources, splits, strict=False)]
    if leaked := np.isin(np.concatenate(held_out), data.seen(seen)).sum():
        raise UserError(f"The planner has trained on {leaked:,} of the held-out episodes. {remedy}")


def keep(origin: Origin, run: Run, config: ExecutorConfig) -> None:
    """A VLM that is tuned has its weights in the checkpoints."""
    if not hub.has_model(run.backbone):
        with staged(run.backbone, exclusive=True, last="config.json") as draft:
            (origin.vlm.write if config.is_frozen else origin.vlm.describe_in)(draft, config.vlm.image_size)
    kept = read_json(folder / DESCRIPTION).get("origin") if hub.has_model(folder := run.backbone / PLANNER) else None
    if origin.planner and origin.planner.fingerprint != kept:
        remove_folder(folder, "config.json")
        with staged(folder, exclusive=True, last="config.json") as draft:
            origin.planner.write(draft)
    if origin.world and not hub.has_model(folder := run.backbone / WORLD):
        with staged(folder, exclusive=True, last="config.json") as draft:
            origin.world.write(draft)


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
