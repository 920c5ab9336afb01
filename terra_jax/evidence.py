"""Temporal evidence: a sequence of increments summarised by its net change and its first temporal mode.

These functions take NumPy or JAX arrays, with time on axis 1.
"""

from __future__ import annotations

import functools
import math
import operator
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    import jax
    import numpy as np
    from jaxtyping import Float

A = TypeVar("A", "np.ndarray", "jax.Array")


def increments(features: Float[A, "batch frames ..."]) -> Float[A, "batch frames-1 ..."]:
    features = features.astype("float32")
    return features[:, 1:] - features[:, :-1]


def net(sequence: Float[A, "batch steps ..."]) -> Float[A, "batch ..."]:
    """N(Y): the sum over time."""
    return _mode(sequence, 0)


def dynamics(sequence: Float[A, "batch steps ..."]) -> Float[A, "batch ..."]:
    """A1(Y): the first non-constant DCT-II mode, positive where the change comes early."""
    return _mode(sequence, 1)


def _mode(sequence: Float[A, "batch steps ..."], order: int) -> Float[A, "batch ..."]:
    steps = sequence.shape[1]
    return _weighted_sum(sequence, [math.cos(math.pi * order * (k + 0.5) / steps) for k in range(steps)])


def _weighted_sum(sequence: Float[A, "batch steps ..."], weights: list[float]) -> Float[A, "batch ..."]:
    """Written out, so that it fuses with its neighbours and accelerators keep it in float32."""
    return functools.reduce(operator.add, (weight * sequence[:, k] for k, weight in enumerate(weights)))


def effect(sequence: Float[A, "batch steps ..."], modes: int = 2) -> Float[A, "batch modes ..."]:
    """[N(Y), A1(Y)], or another number of DCT-II modes."""
    return sequence.__array_namespace__().stack([_mode(sequence, order) for order in range(modes)], axis=1)
