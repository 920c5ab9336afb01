"""A policy's weights: those that a run starts from, and a finished run's, checked leaf by leaf."""

import logging
import re
from typing import Any

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.sharding import Mesh

from visuomotor.backbones.vlm import EXPERT, EXPERT_ACTION
from visuomotor.nn import lora
from visuomotor.nn.placement import platform
from visuomotor.nn.trees import joined
from visuomotor.policy.backbones import Observation
from visuomotor.policy.model import AVERAGE, PRETRAINED, PolicyModel
from visuomotor.policy.targets import CONSTANTS, Params
from visuomotor.train.fit import as_described, require_fit
from visuomotor.train.mesh import fits_one_device, local_mesh, placed, shard_state
from visuomotor.train.run_folder import Run
from visuomotor.train.step import Task

log = logging.getLogger(__name__)

# Layers whose size or presence follows the robot or the target. Only these may start anew under `init_from`.
_OF_THE_DATA = re.compile(r"camera_\d+(_cells)?|state|body|places|(?!time_)\w+_(in|out)|probe|queries|readouts")
_OF_THE_TARGET = re.compile(r"gate|(scene|conditions)_(key|value)")  # In each block of the regression head.


def feature_scaling(sample: Observation) -> Params:
    """Each cell's mean, so that what stays in place is taken out, and each channel's spread around it."""
    scalings = {}
    for slot in range(sample["filmed"].shape[1]):
        if len(features := sample["cameras"][sample["filmed"][:, slot], slot].astype(np.float32)):
            variance = features.var(0).mean(0)
            scalings[f"camera_{slot}"] = {
                "mean": features.mean(0),
                "spread": np.sqrt(variance + 0.01 * variance.mean() + 1e-8),
            }
    return {CONSTANTS: scalings}


def in_use(params: Params, state: Params) -> Params:
    """A run's variables, with its moving average, if it keeps one, in place of the weights that train."""
    return joined(state.get(AVERAGE, params), {name: tree for name, tree in state.items() if name != AVERAGE})


def read_variables(run: Run, model: Task) -> Params:
    """The latest checkpoint's, in the host's memory, with any LoRA factors multiplied in."""
    stored, wanted = in_use(*run.model(run.latest()[0], "cpu")), in_use(*jax.eval_shape(model.init, jax.random.key(0)))
    return unflatten_dict(lora.merged(flatten_dict(as_described(run, stored, wanted))))


def on_devices(variables: Params, dtype: str) -> tuple[Params, Mesh | None]:
    """An accelerator gets a VLM's kernels in their products' dtype. If one is too small, the host's share them."""

    def kept(path: tuple[str, ...], leaf: Any) -> np.ndarray:
        is_cast = platform() != "cpu" and path[:2] == PRETRAINED and path[-1] == "kernel"
        return np.asarray(leaf, dtype if is_cast else None)

    variables = unflatten_dict({path: kept(path, leaf) for path, leaf in flatten_dict(variables).items()})
    if fits_one_device(sum(leaf.nbytes for leaf in jax.tree.leaves(variables))):
        return jax.device_put(variables), None
    return jax.tree.map(placed, variables, shard_state(variables, mesh := local_mesh())), mesh


def inherited(parent: Run, fresh: Params, same_labels: bool) -> Params:
    """The variables of `fresh` that start from the parent's."""
    theirs = lora.merged(flatten_dict(in_use(*parent.model(parent.latest()[0], "cpu"))))
    ours = {path: leaf for path, leaf in flatten_dict(fresh).items() if path[-1] not in (lora.DOWN, lora.UP)}
    unfit = [path for path in ours if path not in theirs or theirs[path].shape != ours[path].shape]
    layers = {path[:2] for path in unfit if path[0] == "target" or _OF_THE_DATA.fullmatch(path[1])}
    layers |= {path[:2] for path in ours if path[0] == "target" and not same_labels}
    layers |= {path[:3] for path in unfit if path[0] == "head" and _OF_THE_TARGET.fullmatch("".join(path[2:3]))}
    kept = {path: leaf for path, leaf in ours.items() if not {path[:2], path[:3]} & layers}
    require_fit(parent, theirs, kept)
    if layers:
        log.info(f"These layers do not come from {parent.path}: {', '.join(sorted(map('/'.join, layers)))}.")
    return jax.device_get(unflatten_dict({path: theirs[path] for path in kept}))


def pretrained(params: Params, model: PolicyModel) -> Params:
    """A published expert's first and last layers also serve any other target that is as wide as its actions."""
    start = unflatten_dict({PRETRAINED: params})
    if not (model.is_flow and EXPERT in params):
        return start
    alike = [name for name, _, dim in model.head.groups if dim == EXPERT_ACTION]
    head = {name: part for name, part in params[EXPERT].items() if not name.startswith("actions_")}
    ends = {f"{name}_{end}": params[EXPERT][f"actions_{end}"] for name in alike for end in ("in", "out")}
    return start | {"head": head | ends}
