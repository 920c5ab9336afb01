"""Public names that import on first use, so that `--help` is quick and models load on a host with only JAX."""

import importlib
from collections.abc import Callable
from typing import Any


def lazy_exports(**modules: str) -> Callable[[str], Any]:
    """A module-level `__getattr__` that finds each name in the module given for it."""

    def find(name: str) -> Any:
        if name not in modules:
            raise AttributeError(f"no attribute {name!r}; the public names are {', '.join(sorted(modules))}")
        return getattr(importlib.import_module(modules[name]), name)

    return find
