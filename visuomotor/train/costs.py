"""What a program costs, read from its jaxpr, and what the devices can do. Only JAX is needed here."""

import collections
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Literal
from jax.interpreters.partial_eval import dce_jaxpr

from visuomotor.hardware import chip_of
from visuomotor.nn.precision import matmul

# XLA fuses other operations into these, so only their operands and results take memory.
_UNFUSED = ("dot_general", "conv_general_dilated", "scan", "while", "cond", "pallas_call", "shard_map")


def needed(closed: Any) -> Any:
    """A jaxpr without the equations whose results are unused."""
    return dce_jaxpr(closed.jaxpr, [True] * len(closed.jaxpr.outvars), instantiate=True)[0]


def _inner(equation: Any) -> Iterator[Any]:
    candidates = (getattr(value, "jaxpr", value) for value in equation.params.values())
    return (value for value in candidates if hasattr(value, "eqns"))


def has_kernels(jaxpr: Any) -> bool:
    return any(one.primitive.name == "pallas_call" or any(map(has_kernels, _inner(one))) for one in jaxpr.eqns)


def product_flops(jaxpr: Any, repeated: bool = False) -> float:
    """FLOPs of the products and convolutions outside fused kernels. Rematerialised ones count only with `repeated`."""
    total = 0.0
    for equation in jaxpr.eqns:
        if not repeated and "rematted_computation" in str(equation.source_info.name_stack):
            continue
        if equation.primitive.name == "dot_general":
            (contracted, _), _ = equation.params["dimension_numbers"]
            depth = math.prod(equation.invars[0].aval.shape[axis] for axis in contracted)
            total += 2 * depth * equation.outvars[0].aval.size
        elif equation.primitive.name == "conv_general_dilated":
            kernel, features = equation.invars[1].aval, equation.params["dimension_numbers"].rhs_spec[0]
            total += 2 * kernel.size / kernel.shape[features] * equation.outvars[0].aval.size
        elif equation.primitive.name != "pallas_call":
            turns = equation.params["length"] if equation.primitive.name == "scan" else 1
            total += turns * sum(product_flops(inner, repeated) for inner in _inner(equation))
    return total


def working_bytes(jaxpr: Any, size_of: Callable[[Any], int]) -> int:
    """The most that a program holds at once besides its arguments, if it runs in the order that it was written."""
    equations = list(_flattened(jaxpr, {}))
    kept = {var for equation, inputs, _ in equations if equation.primitive.name in _UNFUSED for var in inputs}
    sources: dict[Any, set[Any]] = {}  # The buffers that must exist for a value to be had.
    last_used: dict[Any, int] = {}
    sizes, born, scratch = {}, {}, collections.Counter[int]()
    for moment, (equation, inputs, outputs) in enumerate(equations):
        read = set().union(*(sources.get(var, ()) for var in inputs))
        last_used |= dict.fromkeys(read, moment)
        scratch[moment] = max((working_bytes(inner, size_of) for inner in _inner(equation)), default=0)
        for var, typed in zip(outputs, equation.outvars, strict=True):
            is_view = equation.primitive.name in ("reshape", "squeeze", "transpose") and len(read) <= 1
            is_buffer = equation.primitive.name in _UNFUSED or equation.primitive.name.startswith("reduce")
            sources[var] = {var} if is_buffer or (var in kept and not is_view) or len(read) > 2 else read
            if var in sources[var]:
                sizes[var], born[var], last_used[var] = size_of(typed.aval), moment, moment
    changes = collections.Counter[int]()
    for var, size in sizes.items():
        changes.update({born[var]: size, last_used[var] + 1: -size})
    held, most = 0, 0
    for moment in range(len(equations)):
        held += changes[moment]
        most = max(most, held + scratch[moment])
    return most


def _flattened(jaxpr: Any, names: dict[Any, Any]) -> Iterator[tuple[Any, list[Any], list[Any]]]:
    """Each equation with names for its operands and results, through nested calls but not into loops."""
    for equation in jaxpr.eqns:
        inputs = [None if isinstance(var, Literal) else names.get(var) for var in equation.invars]
        inner = next(_inner(equation), None)
        if inner is None or equation.primitive.name in _UNFUSED or len(inner.invars) != len(inputs):
            names |= {var: object() for var in equation.outvars}
            yield equation, inputs, [names[var] for var in equation.outvars]
        else:
            yield from _flattened(inner, local := dict(zip(inner.invars, inputs, strict=True)))
            results = (None if isinstance(var, Literal) else local.get(var) for var in inner.outvars)
            names |= dict(zip(equation.outvars, results, strict=True))


def measured_flops(dtype: str, side: int, repeats: int) -> float:
    """One device's best rate on a square product, of values that vary: a GPU is faster on constants."""
    x = jnp.sin(jnp.arange(side**2, dtype=jnp.float32)).reshape(side, side).astype(dtype)
    product, best = jax.jit(matmul, static_argnums=2), math.inf
    for _ in range(1 + repeats):
        began = time.perf_counter()
        product(x, x, dtype).block_until_ready()
        best = min(best, time.perf_counter() - began)
    return 2 * side**3 / best


def peak_flops(dtype: str) -> float:
    """Of all the job's devices: the maker's bfloat16 figure, or else a quick measurement."""
    if chip := chip_of(jax.local_devices()[0].device_kind):
        return chip.tflops * 1e12 * jax.device_count()
    if jax.default_backend() == "cpu":  # A host's CPU devices share its cores.
        return measured_flops(dtype, 1024, 5) * jax.process_count()
    return measured_flops(dtype, 4096, 5) * jax.device_count()
