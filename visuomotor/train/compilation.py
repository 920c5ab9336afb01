"""The persistent compilation cache."""

import jax
from jax.experimental.compilation_cache import compilation_cache

from visuomotor import hosts
from visuomotor.files import cache_root, local_cache
from visuomotor.storage import is_remote


def use_compilation_cache() -> None:
    """Keeps compiled programs in our cache, unless the user has given JAX a folder."""
    # Only the first host writes entries. If it alone then skipped a compilation, XLA's GPU autotuner would wait for it.
    if hosts.group.count > 1 and is_remote(cache_root()):
        return
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(local_cache() / "xla"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
        compilation_cache.reset_cache()  # JAX otherwise keeps the choice that it made at its first compilation.
