"""The persistent compilation cache."""

import jax
from jax.experimental.compilation_cache import compilation_cache

from visuomotor.files import local_cache


def use_compilation_cache() -> None:
    """Keeps compiled programs in our cache, unless the user has given JAX a folder."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(local_cache() / "xla"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
        compilation_cache.reset_cache()  # JAX otherwise keeps the choice that it made at its first compilation.
