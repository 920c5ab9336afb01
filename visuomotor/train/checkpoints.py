"""Orbax checkpoints of one stage: a folder for each step, with the items `model` and `optimizer`."""

from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp
from etils import epath

from visuomotor.errors import UserError
from visuomotor.train.step import TrainState, Tree

KEPT = 2


def latest_step(folder: Path) -> int | None:
    """Orbax gives a step's folder its plain name only once it is complete."""
    return max((int(entry.name) for entry in folder.glob("*") if entry.name.isdigit()), default=None)


def open_manager(folder: Path) -> ocp.CheckpointManager:
    """Saves in the background. Opening it clears away saves that a kill interrupted."""
    options = ocp.CheckpointManagerOptions(max_to_keep=KEPT, cleanup_tmp_directories=True)
    # Orbax merges its OCDBT files through a glob that it does not escape, which loses them under a path with `[`.
    handler = ocp.StandardCheckpointHandler(use_ocdbt="[" not in str(folder))
    return ocp.CheckpointManager(folder, options=options, item_handlers=dict.fromkeys(("model", "optimizer"), handler))


def save(manager: ocp.CheckpointManager, step: int, train: TrainState) -> None:
    items = {name: ocp.args.StandardSave(tree) for name, tree in _items(train).items()}
    manager.save(step, args=ocp.args.Composite(**items), force=True)


def restore(folder: Path, abstract: TrainState) -> TrainState:
    """The latest state, in the shardings of `abstract`, whatever devices saved it."""
    model, optimizer = (_restore_item(folder, name, target) for name, target in _items(abstract).items())
    return TrainState(optimizer["step"], model["params"], model["state"], optimizer["moments"])


def restore_model(folder: Path) -> tuple[Tree, Tree]:
    """The latest parameters and task state, on one device."""
    model = _restore_item(folder, "model", None)
    return model["params"], model["state"]


def _items(train: TrainState) -> dict[str, Tree]:
    return {
        "model": {"params": train.params, "state": train.state},
        "optimizer": {"step": train.step, "moments": train.optimizer},
    }


def _restore_item(folder: Path, name: str, target: Tree | None) -> Any:
    step = folder / str(latest_step(folder))
    try:
        with ocp.StandardCheckpointer() as checkpointer:
            if target is None:
                here = jax.device_put(0, jax.local_devices()[0]).sharding
                stored: Any = ocp.StandardCheckpointHandler().metadata(epath.Path(step / name))
                target = jax.tree.map(
                    lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=here), stored.tree
                )
            return checkpointer.restore(step / name, target)
    except Exception as error:  # Orbax wraps storage faults in a bare Exception.
        raise UserError(
            f"The checkpoint {step} cannot be read ({str(error)[:200]}). Copy it again, or remove that folder to go "
            "back to the checkpoint before it."
        ) from error
