"""Orbax checkpoints of one stage: a folder for each step, with the items `model` and `optimizer`."""

import contextlib
import functools
import logging
import re
import shutil
import sys
import tempfile
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp
from etils import epath

from visuomotor import hosts
from visuomotor.errors import UserError
from visuomotor.storage import copy_file, copy_files, is_remote, list_files, list_folder, on_disk, remove_folder
from visuomotor.train.step import TrainState, Tree

KEPT = 2
MARKER = "_CHECKPOINT_METADATA"  # Orbax's own file. In a bucket it is written last and removed first.
_ON_EVERY_HOST = re.compile(r"(^|/)(_[^/]*|commit_success\.txt)$")  # A bucket takes one write a second to a name.
_FULL_DISK = re.compile(r"No space left on device|Disk quota exceeded|File too large")

Save = Callable[[int, TrainState], None]


def whole_steps(folder: Path) -> list[int]:
    """On a disk, Orbax gives a step's folder its plain name only once it is complete."""
    names = filter(str.isdigit, list_folder(folder)[1])
    return sorted(int(name) for name in names if not is_remote(folder) or (folder / name / MARKER).exists())


def latest_step(folder: Path) -> int | None:
    return max(whole_steps(folder), default=None)


@contextlib.contextmanager
def saver(folder: Path, before_commit: Callable[[], None] = lambda: None) -> Iterator[Save]:
    """Yields a function that all hosts call to save in the background. Saves that a kill interrupted are cleared."""
    _quieten_orbax()
    if is_remote(folder):
        with tempfile.TemporaryDirectory(prefix="visuomotor-") as scratch:
            yield from _bucket_saver(folder, Path(scratch, folder.name), before_commit)
        return

    def save(step: int, train: TrainState) -> None:
        before_commit()
        with _writing(folder):
            _save(manager, step, train)

    # Orbax merges its OCDBT files through a glob that it does not escape, which loses them under a path with `[`.
    manager = _manager(folder, KEPT, merged="[" not in str(folder), first_host=0)
    try:
        yield save
    finally:
        with _writing(folder):
            manager.close()


def _bucket_saver(folder: Path, scratch: Path, before_commit: Callable[[], None]) -> Iterator[Save]:
    """Orbax needs to rename folders, which S3 cannot. So each host writes its own shards to disk, and sends them."""

    def send(step: int) -> None:
        with _writing(scratch):
            manager.wait_until_finished()
        own, target, name = scratch / str(step), folder / str(step), f"{attempt}/{step}"
        hosts.first(before_commit, f"{name}/checked")
        files = [file for file in list_files(own, hidden=True) if hosts.is_first() or not _ON_EVERY_HOST.search(file)]
        copy_files(own, target, [file for file in files if file != MARKER])
        hosts.barrier(f"{name}/sent")
        hosts.first(lambda: commit(own, target), f"{name}/committed")

    def commit(own: Path, target: Path) -> None:
        copy_file(own / MARKER, target / MARKER)
        _prune(folder)

    def save(step: int, train: TrainState) -> None:
        if sending:
            sending.pop().result()
        with _writing(scratch):
            _save(manager, step, train)
        sending.append(sender.submit(hosts.ending_the_job(send), step))

    hosts.first(lambda: _prune(folder))
    attempt, sending = hosts.first(lambda: uuid.uuid4().hex), list[Future[None]]()
    scratch.mkdir()
    is_alone = hosts.group.count == 1
    with (
        _manager(scratch, 1, merged=is_alone, first_host=0 if is_alone else None) as manager,
        ThreadPoolExecutor(1) as sender,
    ):
        try:
            yield save
        finally:
            for last in sending:
                last.result()


@functools.cache
def _quieten_orbax() -> None:
    """On a full disk, each array's write would print its own traceback above the one message that matters."""
    noise = re.compile(f"{_FULL_DISK.pattern}|new futures after|Event loop is closed")
    for name in ("absl", "asyncio"):
        logging.getLogger(name).addFilter(lambda record: not noise.search(f"{record.getMessage()} {record.exc_info}"))
    report = sys.unraisablehook
    sys.unraisablehook = lambda fault: None if str(fault.exc_value) == "Event loop is closed" else report(fault)


@contextlib.contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # TensorStore reports a full disk as a ValueError.
        if not (cause := _FULL_DISK.search(str(error))):
            raise
        raise UserError(
            f"A checkpoint could not be written in {folder}: {cause[0].lower()}. The one before it is whole. "
            "Make room, and run the same command to resume."
        ) from error


def _prune(folder: Path) -> None:
    kept = set(map(str, whole_steps(folder)[-KEPT:]))
    for name in filter(str.isdigit, set(list_folder(folder)[1]) - kept):
        remove_folder(folder / name, MARKER)


def remove_stage(folder: Path) -> None:
    """Oldest first, and each in a way that cannot leave half a checkpoint in use."""
    for step in whole_steps(folder):
        path = folder / str(step)
        if is_remote(path):
            remove_folder(path, MARKER)
        else:
            shutil.rmtree(path.rename(path.with_name(f".{step}.removed")))
    remove_folder(folder)


def _manager(folder: Path, kept: int, merged: bool, first_host: int | None) -> ocp.CheckpointManager:
    """Without a `first_host`, each host keeps a folder of its own."""
    sharing = ocp.options.MultiprocessingOptions(primary_host=first_host)
    options = ocp.CheckpointManagerOptions(
        max_to_keep=kept, cleanup_tmp_directories=True, create=first_host is not None, multiprocessing_options=sharing
    )
    handler = ocp.StandardCheckpointHandler(use_ocdbt=merged, multiprocessing_options=sharing)
    return ocp.CheckpointManager(folder, options=options, item_handlers=dict.fromkeys(("model", "optimizer"), handler))


def _save(manager: ocp.CheckpointManager, step: int, train: TrainState) -> None:
    items = {name: ocp.args.StandardSave(tree) for name, tree in _items(train).items()}
    manager.save(step, args=ocp.args.Composite(**items), force=True)


def restore(folder: Path, step: int, abstract: TrainState) -> TrainState:
    """The state in the shardings of `abstract`, whatever devices saved it."""
    model, optimizer = (_restore_item(folder / str(step), name, target) for name, target in _items(abstract).items())
    return TrainState(optimizer["step"], model["params"], model["state"], optimizer["moments"])


def restore_model(folder: Path, step: int, backend: str | None = None) -> tuple[Tree, Tree]:
    """The parameters and task state, on one device."""
    model = _restore_item(folder / str(step), "model", None, backend)
    return model["params"], model["state"]


def _items(train: TrainState) -> dict[str, Tree]:
    return {
        "model": {"params": train.params, "state": train.state},
        "optimizer": {"step": train.step, "moments": train.optimizer},
    }


def _restore_item(step: Path, name: str, target: Tree | None, backend: str | None = None) -> Any:
    """Through the bare handler, which waits for no other host."""
    handler = ocp.StandardCheckpointHandler()
    with on_disk(step / name, folder=True) as item:
        try:
            if target is None:
                here = jax.device_put(0, jax.local_devices(backend=backend)[0]).sharding
                stored: Any = handler.metadata(epath.Path(item))
                target = jax.tree.map(
                    lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=here), stored.tree
                )
            return handler.restore(epath.Path(item), args=ocp.args.StandardRestore(target))
        except Exception as error:  # Orbax wraps storage faults in a bare Exception.
            raise UserError(
                f"The checkpoint {step} cannot be read ({str(error)[:200]}). Copy it again, or remove that folder to "
                "go back to the checkpoint before it."
            ) from error
