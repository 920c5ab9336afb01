"""Less waiting for XLA: its persistent cache, compiling in the background, and not compiling what runs once."""

import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache

from visuomotor import hosts
from visuomotor.files import cache_root, local_cache
from visuomotor.storage import is_remote
from visuomotor.train.costs import needed
from visuomotor.workers import worker_count

Ahead = Callable[[Any], Callable[[], object]]


def use_compilation_cache() -> None:
    """Keeps compiled programs in our cache, unless the user has given JAX a folder."""
    # Only the first host writes entries. If it alone then skipped a compilation, XLA's GPU autotuner would wait for it.
    if hosts.group.count > 1 and is_remote(cache_root()):
        return
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(local_cache() / "xla"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.01)
        compilation_cache.reset_cache()  # JAX otherwise keeps the choice that it made at its first compilation.


@contextlib.contextmanager
def compiling_ahead() -> Iterator[Ahead]:
    """Yields a function that starts to compile a traced call, and gives a function that waits for that.

    XLA compiles a program mostly on one core. Several hosts must compile in step, and a GPU is timed as it is compiled
    for, so there each program is left to its first call.
    """
    if hosts.group.count > 1 or jax.default_backend() == "gpu":
        yield lambda traced: lambda: None
        return
    pool = ThreadPoolExecutor(worker_count(0))
    try:
        yield lambda traced: pool.submit(traced.lower().compile).result
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def op_by_op(jitted: Any, *arguments: Any) -> Any:
    """Runs only the operations that a result needs. An initialiser's mostly repeat, and each is compiled once."""
    closed = (traced := jitted.trace(*arguments)).jaxpr
    results = jax.core.eval_jaxpr(needed(closed), closed.consts, *jax.tree.leaves(arguments))
    return jax.tree.unflatten(jax.tree.structure(traced.out_info), results)
