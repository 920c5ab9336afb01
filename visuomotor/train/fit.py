"""Whether a checkpoint's weights are those that a model needs, leaf by leaf."""

from collections.abc import Mapping
from typing import Any

from flax.traverse_util import flatten_dict

from visuomotor.errors import UserError
from visuomotor.nn.trees import Params
from visuomotor.train.run_folder import Run


def as_described(run: Run, stored: Params, wanted: Params, origin: str = "its run.json") -> Params:
    """The run's `stored` weights, if they have the shapes that `origin` gives."""
    theirs, ours = flatten_dict(stored), flatten_dict(wanted)
    unexpected = [f"{'/'.join(path)} is unexpected" for path in theirs if path not in ours]
    if faults := _misfits(theirs, ours) + unexpected:
        raise UserError(
            f"The checkpoint of step {run.latest()[1]:,} in {run.path} does not match {origin}: {_listed(faults)}."
        )
    return stored


def require_fit(parent: Run, theirs: Mapping[Any, Any], ours: Mapping[Any, Any]) -> None:
    if faults := _misfits(theirs, ours):
        raise UserError(
            f"The weights of init_from, {parent.path}, do not fit this run: {_listed(faults)}. "
            "Match its backbone and head."
        )


def _misfits(stored: Mapping[Any, Any], wanted: Mapping[Any, Any]) -> list[str]:
    return [
        f"{'/'.join(path)} "
        + (f"has the shape {stored[path].shape}, not {leaf.shape}" if path in stored else "is missing")
        for path, leaf in wanted.items()
        if path not in stored or stored[path].shape != leaf.shape
    ]


def _listed(faults: list[str]) -> str:
    return "; ".join(faults[:4]) + (f"; and {len(faults) - 4} more" if len(faults) > 4 else "")
