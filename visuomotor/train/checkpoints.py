"""Orbax checkpoints of one stage: a folder for each step, with the items `model` and `optimizer`."""

import contextlib
import shutil
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp
from etils import epath

from visuomotor.errors import UserError
from visuomotor.files import publish
from visuomotor.storage import is_remote, list_folder, on_disk, remove_folder
from visuomotor.train.step import TrainState, Tree

KEPT = 2
MARKER = "_CHECKPOINT_METADATA"  # Orbax's own file. In a bucket it is written last and removed first.

Save = Callable[[int, TrainState], None]


def whole_steps(folder: Path) -> list[int]:
    """On a disk, Orbax gives a step's folder its plain name only once it is complete."""
    names = filter(str.isdigit, list_folder(folder)[1])
    return sorted(int(name) for name in names if not is_remote(folder) or (folder / name / MARKER).exists())


def latest_step(folder: Path) -> int | None:
    return max(whole_steps(folder), default=None)


@contextlib.contextmanager
def saver(folder: Path, before_commit: Callable[[], None] = lambda: None) -> Iterator[Save]:
    """Yields a function that saves in the background. Saves that a kill interrupted are cleared away."""
    if not is_remote(folder):
        with _manager(folder) as manager:
            yield lambda step, train: _save(manager, step, train)
        return

    def upload(step: int) -> None:
        manager.wait_until_finished()
        before_commit()
        _prune(folder)
        publish(Path(scratch, str(step)), folder / str(step), MARKER)
        _prune(folder)

    def save(step: int, train: TrainState) -> None:
        sending.pop().result()
        _save(manager, step, train)
        sending.append(sender.submit(upload, step))

    # Orbax needs to rename folders, which S3 cannot, so a checkpoint is written to disk and then sent.
    with (
        tempfile.TemporaryDirectory(prefix="visuomotor-") as scratch,
        _manager(Path(scratch), kept=1) as manager,
        ThreadPoolExecutor(1) as sender,
    ):
        sending = [sender.submit(_prune, folder)]
        yield save
        sending.pop().result()


def _prune(folder: Path) -> None:
    kept = set(map(str, whole_steps(folder)[-KEPT:]))
    for name in filter(str.isdigit, set(list_folder(folder)[1]) - kept):
        remove_folder(folder / name, MARKER)


def remove_stage(folder: Path) -> None:
    """Oldest first, and each in a way that cannot leave half a checkpoint in use."""
    for step in whole_steps(folder):
        path = folder / str(step)
        remove_folder(path, MARKER) if is_remote(path) else shutil.rmtree(
            path.rename(path.with_name(f".{step}.removed"))
        )
    remove_folder(folder)


def _manager(folder: Path, kept: int = KEPT) -> ocp.CheckpointManager:
    options = ocp.CheckpointManagerOptions(max_to_keep=kept, cleanup_tmp_directories=True)
    # Orbax merges its OCDBT files through a glob that it does not escape, which loses them under a path with `[`.
    handler = ocp.StandardCheckpointHandler(use_ocdbt="[" not in str(folder))
    return ocp.CheckpointManager(folder, options=options, item_handlers=dict.fromkeys(("model", "optimizer"), handler))


def _save(manager: ocp.CheckpointManager, step: int, train: TrainState) -> None:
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
    with on_disk(step / name, folder=True) as item:
        try:
            with ocp.StandardCheckpointer() as checkpointer:
                if target is None:
                    here = jax.device_put(0, jax.local_devices()[0]).sharding
                    stored: Any = ocp.StandardCheckpointHandler().metadata(epath.Path(item))
                    target = jax.tree.map(
                        lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=here), stored.tree
                    )
                return checkpointer.restore(item, target)
        except Exception as error:  # Orbax wraps storage faults in a bare Exception.
            raise UserError(
                f"The checkpoint {step} cannot be read ({str(error)[:200]}). Copy it again, or remove that folder to "
                "go back to the checkpoint before it."
            ) from error
