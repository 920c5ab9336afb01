"""A compiled function of independent rows, over any number of them."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np


def in_calls(function: Callable[..., Any], size: int, *arrays: np.ndarray) -> Any:
    """Every call has `size` rows, so that no other size is compiled. The last is padded with its last row."""
    count, results = len(arrays[0]), []
    for start in range(0, count, size):
        rows = np.minimum(np.arange(start, start + size), count - 1)
        results.append(function(*(array[rows] for array in arrays)))
    return jax.tree.map(lambda *parts: np.concatenate(parts)[:count], *results)
