"""LoRA (Hu et al. 2021). `Dense` adds the product of the two factors wherever they lie beside its kernel."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp

if TYPE_CHECKING:
    from jaxtyping import Array, PRNGKeyArray

    Leaves = dict[tuple[str, ...], Array]  # As Flax's `flatten_dict` gives them.

DOWN, UP = "lora_down", "lora_up"


def adapters(key: PRNGKeyArray, leaves: Leaves, rank: int) -> Leaves:
    """Factors for each kernel among the leaves. Their product starts at zero."""
    kernels = {path[:-1]: leaf.shape for path, leaf in leaves.items() if path[-1] == "kernel"}
    # One draw for all, since each further one takes long to compile.
    draws, factors, taken = jax.random.normal(key, (sum(shape[0] for shape in kernels.values()), rank)), {}, 0
    for layer, (inputs, features) in kernels.items():
        factors[*layer, DOWN] = draws[taken : (taken := taken + inputs)] * inputs**-0.5
        factors[*layer, UP] = jnp.zeros((rank, features))
    return factors


def divided(
    key: PRNGKeyArray, pretrained: Leaves, is_tuned: Callable[[tuple[str, ...]], bool], tuning: str, rank: int
) -> tuple[Leaves, Leaves]:
    """What trains and what is fixed, under the tuning `frozen`, `lora` or `full`."""
    tuned = {path: leaf for path, leaf in pretrained.items() if tuning != "frozen" and is_tuned(path)}
    trained = adapters(key, tuned, rank) if tuning == "lora" else tuned
    return trained, {path: leaf for path, leaf in pretrained.items() if path not in trained}


def merged(leaves: Leaves) -> Leaves:
    """With the factors multiplied into their kernels."""
    plain = {path: leaf for path, leaf in leaves.items() if path[-1] not in (DOWN, UP)}
    for layer in (path[:-1] for path in leaves if path[-1] == DOWN):
        change = jnp.matmul(leaves[*layer, DOWN], leaves[*layer, UP], precision="highest")
        plain[*layer, "kernel"] = plain[*layer, "kernel"] + change
    return plain
