"""Joins a job's hosts, under a watch and with a cache that they share."""

import contextlib
import logging
import os
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
from jax._src import cloud_tpu_init, distributed, xla_bridge

from visuomotor import hosts, preemption
from visuomotor.errors import Interrupted, UserError
from visuomotor.files import cache_root, write_text
from visuomotor.host_watch import Watch
from visuomotor.storage import is_remote, remove_file

log = logging.getLogger(__name__)

SHARED_CACHE = "visuomotor-cache"
_VISIBLE_WITHIN_SECONDS = 10


def _timeout() -> int:
    """How long a host may be silent."""
    return _number("VISUOMOTOR_HOST_TIMEOUT", 60)


def _number(name: str, default: int | None = None) -> int:
    if not (text := os.environ.get(name, "").strip()) and default is not None:
        return default
    if not text.isdecimal():
        raise UserError(f"The environment variable {name} is '{text}'. Set it to a whole number.")
    return int(text)


def _launch_settings() -> dict[str, Any] | None:
    """The arguments for `jax.distributed.initialize`, or None for a job of one process."""
    if address := os.environ.get("JAX_COORDINATOR_ADDRESS"):
        count, index = _number("JAX_NUM_PROCESSES"), _number("JAX_PROCESS_ID")
        if index >= count or ":" not in address:
            raise UserError("JAX_COORDINATOR_ADDRESS must be HOST:PORT, and JAX_PROCESS_ID below JAX_NUM_PROCESSES.")
        settings = {"num_processes": count, "process_id": index, "cluster_detection_method": "deactivate"}
        is_loopback = address.startswith(("127.", "localhost:", "[::1]"))
        return settings | {"coordinator_bind_address": address if is_loopback else None} if count > 1 else None
    if (tasks := _number("SLURM_STEP_NUM_TASKS", 1)) > 1:
        return {"cluster_detection_method": "slurm", "local_device_ids": _own_gpus(tasks) or None}
    # GKE and Colab list the hosts. On a plain TPU VM only JAX's own detection can tell.
    workers = os.environ.get("TPU_WORKER_HOSTNAMES")
    may_be_pod = workers is None or "," in workers or "MEGASCALE_COORDINATOR_ADDRESS" in os.environ
    is_fresh_tpu = cloud_tpu_init.running_in_cloud_tpu_vm and not xla_bridge.backends_are_initialized()
    return {} if is_fresh_tpu and may_be_pod else None


def _own_gpus(tasks: int) -> list[int]:
    """A Slurm task's share of the GPUs that it sees. JAX would take just the one with the task's number."""
    seen = len([name for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if name])
    on_node = _number("SLURM_GPUS_ON_NODE", seen)
    each = on_node // -(-tasks // _number("SLURM_STEP_NUM_NODES", 1))
    if 0 < seen < on_node or not each:  # Slurm has already given each task its own.
        return list(range(seen))
    return [_number("SLURM_LOCALID") * each + gpu for gpu in range(each)]


def join() -> hosts.Group:
    """A program that has called `jax.distributed.initialize` itself keeps its own arrangement."""
    if not jax.distributed.is_initialized() and (settings := _launch_settings()) is not None:
        if xla_bridge.backends_are_initialized():
            raise UserError("JAX was used before the hosts were joined. Call jax.distributed.initialize() first.")
        jax.config.update("jax_enable_preemption_service", False)  # It would swallow SIGTERM outside training.
        log.info("Waiting up to 5 minutes for the job's other hosts.")
        jax.distributed.initialize(**settings, heartbeat_timeout_seconds=2 * _timeout())
    if (expected := _number("VISUOMOTOR_DEVICES", 0)) not in (0, jax.device_count()):
        raise UserError(
            f"The job has {jax.device_count()} {jax.default_backend()} device(s) on {jax.process_count()} host(s), and "
            f"VISUOMOTOR_DEVICES asks for {expected}. Check that JAX's accelerator build is installed on every host."
        )
    if jax.process_count() > 1 and not jax.distributed.is_initialized():
        raise UserError("JAX was used before the hosts were joined. Call jax.distributed.initialize() first.")
    # Host 0 is the one with the store. On a TPU, `jax.process_index` counts in another order.
    return hosts.Group(distributed.global_state.client, distributed.global_state.process_id, jax.process_count())


@contextlib.contextmanager
def together(workdir: Path) -> Iterator[None]:
    """The block that all of a job's hosts run. With several, an exception that leaves it ends every host's process."""
    with contextlib.ExitStack() as stack:
        group = join()
        stack.enter_context(preemption.stoppable())
        # A job that has shrunk to one host still finds what its larger self built.
        beside = workdir.parent / SHARED_CACHE
        if not os.environ.get("VISUOMOTOR_CACHE") and (group.count > 1 or beside.is_dir()):
            os.environ["VISUOMOTOR_CACHE"] = str(beside)
            stack.callback(os.environ.pop, "VISUOMOTOR_CACHE")
        if group.count > 1:
            stack.enter_context(_watched(group))
            require_shared(cache_root(), "the cache", "Set VISUOMOTOR_CACHE to a bucket or a shared file system.")
        yield


def require_shared(folder: Path, what: str, remedy: str) -> None:
    if hosts.group.count == 1:
        return

    def leave_token() -> str:
        write_text(folder / (name := f".seen-{uuid.uuid4().hex}"), "")
        return name

    token, deadline = folder / hosts.first(leave_token), time.monotonic() + _VISIBLE_WITHIN_SECONDS
    while not (seen := token.exists()) and time.monotonic() < deadline:
        time.sleep(0.2)
        for above in () if is_remote(folder) else [*reversed(folder.parents), folder]:
            with contextlib.suppress(OSError):  # NFS remembers that a name was absent until its folder is opened again.
                os.scandir(above).close()
    blind = [host for host, sees in enumerate(hosts.gather(seen)) if not sees]
    hosts.first(lambda: remove_file(token))
    if blind:
        raise UserError(f"Host {blind[0]} does not see what host 0 writes in {what}, {folder}. {remedy}")


@contextlib.contextmanager
def _watched(group: hosts.Group) -> Iterator[None]:
    watch, logs = Watch(group, _timeout()), [logging.getLogger(name) for name in ("visuomotor", "terra_jax")]
    levels = [one.level for one in logs]
    hosts.group = group
    for one in logs if group.index else ():  # The first host speaks for all.
        one.setLevel(logging.ERROR)
    watch.start()
    try:
        yield
        hosts.barrier()
    except BaseException as error:
        # A collective fails at once when a peer has gone, and says little.
        cause = (
            error if isinstance(error, UserError | Interrupted | KeyboardInterrupt) else watch.silent_host() or error
        )
        watch.fail(cause)
        raise cause from (error if cause is not error else None)
    else:
        watch.done.set()
    finally:
        hosts.group = hosts.Group()
        for one, level in zip(logs, levels, strict=True):
            one.setLevel(level)
