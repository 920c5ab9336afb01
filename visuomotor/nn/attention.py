"""The one attention function, over XLA's products, cuDNN's kernel or the TPU's splash kernel."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from visuomotor.nn import placement
from visuomotor.nn.precision import matmul

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float, Int

    Queries = Float[Array, "batch queries heads dim"]
    Keys = Float[Array, "batch keys heads dim"]
    Bias = Float[Array, "#batch #heads #queries keys"]
    Windows = Int[np.ndarray, "windows size"]  # Each one's tokens, and -1 where it has no more.

# With fewer keys than this the scores are small, and a fused kernel has little to save.
_FEWEST_KEYS = {"cuda": 128, "tpu": 512}
_TPU_BLOCK = 128


def masking(visible: Bool[Array, "*shape"]) -> Float[Array, "*shape"]:
    """A mask as a bias on the logits."""
    return jnp.where(visible, 0.0, -1e30)


def attend(
    query: Queries, key: Keys, value: Keys, dtype: str, kernel: str = "auto", bias: Bias | None = None
) -> Queries:
    """Scaled dot-product attention, with a float32 softmax. Fused kernels need bfloat16, an accelerator and no bias."""
    platform, (batch, queries, heads, dim) = placement.platform(), query.shape
    is_wanted = kernel == "fused" or (kernel == "auto" and key.shape[1] >= _FEWEST_KEYS.get(platform, 0))
    if is_wanted and dtype == "bfloat16" and bias is None:
        operands = [jnp.repeat(x, heads // x.shape[2], axis=2).astype(jnp.bfloat16) for x in (query, key, value)]
        if platform == "tpu":
            return _on_each_device(splash, *operands)
        if platform == "cuda" and dim % 8 == 0 and dim <= 128 and _has_cudnn_attention():
            return evened(*operands)
    if platform == "cpu" and queries == 1:
        return _one_query(query, key, value, bias)
    grouped = batch, key.shape[2], -1  # Neighbouring heads that share their keys go through one product.
    query = query.transpose(0, 2, 1, 3).reshape(*grouped, dim) * dim**-0.5
    logits = matmul(query, key.transpose(0, 2, 3, 1), dtype, wide=True).reshape(batch, heads, queries, -1)
    if bias is not None:
        logits += bias
    weights = jnp.exp(logits - jax.lax.stop_gradient(logits.max(-1, keepdims=True)))
    # Dividing afterwards saves a pass over the weights, the largest array here.
    mixed = matmul(weights.reshape(*grouped, key.shape[1]), value.transpose(0, 2, 1, 3), dtype)
    return (mixed.reshape(batch, heads, queries, -1) / weights.sum(-1, keepdims=True)).transpose(0, 2, 1, 3)


def _one_query(query: Queries, key: Keys, value: Keys, bias: Bias | None) -> Queries:
    """For generation on a CPU: in float32 and with the keys on the left, so that they are not copied."""
    (batch, _, heads, dim), count = query.shape, key.shape[1]
    key, value = (x.swapaxes(1, 2).reshape(-1, count, dim).astype(jnp.float32) for x in (key, value))
    query = query.reshape(len(key), -1, dim).astype(jnp.float32) * dim**-0.5
    logits = jax.lax.optimization_barrier(key @ jax.lax.optimization_barrier(query.mT)).mT
    weights = jax.nn.softmax(logits.reshape(batch, heads, 1, count) + (0 if bias is None else bias))
    return (weights.reshape(len(key), -1, count) @ value).reshape(batch, 1, heads, dim)


def in_windows(
    attention: Callable[..., Queries], windows: Windows, query: Queries, key: Keys, value: Keys, bias: Bias
) -> Queries:
    """Tokens attend within their window alone. `bias` has one value for each key."""
    batch, size = len(query), windows.shape[1]
    operands = (x[:, windows].reshape(-1, size, *x.shape[2:]) for x in (query, key, value))
    bias = (bias[:, 0, 0, windows] + masking(jnp.asarray(windows >= 0))).reshape(-1, 1, 1, size)
    places = np.argsort(windows, axis=None)[-query.shape[1] :]
    return attention(*operands, bias=bias).reshape(batch, -1, *query.shape[2:])[:, places]


def evened(query: Queries, key: Keys, value: Keys, *, implementation: Literal["cudnn", "xla"] = "cudnn") -> Queries:
    """JAX differentiates cuDNN's kernel only at even lengths, so an odd one gets one more token, which is masked."""
    counts = {"query_seq_lengths": query.shape[1], "key_value_seq_lengths": key.shape[1]}
    is_odd = any(count % 2 for count in counts.values())
    lengths: Any = {name: jnp.full(len(query), count, jnp.int32) for name, count in counts.items() if is_odd}
    padded = (jnp.pad(x, [(0, 0), (0, x.shape[1] % 2), (0, 0), (0, 0)]) for x in (query, key, value))
    return jax.nn.dot_product_attention(*padded, **lengths, implementation=implementation)[:, : query.shape[1]]


def _has_cudnn_attention() -> bool:
    """It came with Ampere, so Colab's T4 lacks it."""
    device = jax.local_devices()[0]
    return "NVIDIA" in device.device_kind and float(device.compute_capability) >= 8


def _on_each_device(function: Callable[..., Queries], query: Queries, key: Keys, value: Keys) -> Queries:
    """XLA cannot split a Pallas kernel, so each device runs it on its own clips and heads."""
    if placement.is_split():
        spec = placement.spec_of(query.shape, placement.BATCH, None, placement.TENSOR)
        function = jax.shard_map(function, in_specs=spec, out_specs=spec, check_vma=False)
    return function(query, key, value)


def splash(query: Queries, key: Keys, value: Keys, interpret: bool = False) -> Queries:
    """The kernel takes whole blocks, so the tokens are padded and the padding is masked."""
    from jax.experimental.pallas.ops.tpu import splash_attention as kernels

    def padded(x: Keys) -> Float[Array, "batch heads tokens dim"]:
        return jnp.pad(x, [(0, 0), (0, -x.shape[1] % _TPU_BLOCK), (0, 0), (0, 0)]).swapaxes(1, 2)

    q, k, v = padded(query * query.shape[-1] ** -0.5), padded(key), padded(value)
    mask = kernels.MultiHeadMask([kernels.FullMask((q.shape[2], k.shape[2]))] * q.shape[1])
    segments = kernels.SegmentIds(jnp.zeros(q.shape[2], int), (jnp.arange(k.shape[2]) >= key.shape[1]).astype(int))
    run = kernels.make_splash_mha_single_device(mask, interpret=interpret)
    return jax.vmap(functools.partial(run, segment_ids=segments))(q, k, v).swapaxes(1, 2)[:, : query.shape[1]]
