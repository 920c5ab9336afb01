"""The multimodal VAE and UVT's two losses, as plain functions of plain dicts. Only JAX's own stack is needed here.

Actions are scaled to [-1, 1]. Dynamics are integer codes, or standardised continuous latents.
"""

from __future__ import annotations

import itertools
import math
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import optax

from visuomotor.nn.layers import masked_mean
from visuomotor.nn.precision import matmul

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float, PRNGKeyArray, Scalar, Shaped

    Chunks = Float[Array, "batch horizon action"]
    Mask = Bool[Array, "batch horizon action"]
    Dynamics = Shaped[Array, "batch ..."]
    Targets = Float[Array, "batch dim"]

Params = dict[str, Any]
_FIRST_LOG_VARIANCE = {"action": -2.0, "dynamics": 1.0}  # So that actions begin with 95% of the weight.


def init_vae(
    key: PRNGKeyArray, chunk: tuple[int, int], dynamics: tuple[int, int], dim: int = 32, hidden: int = 256
) -> Params:
    """`chunk` is (horizon, action). `dynamics` is (codes, codebook entries), or a latent's (tokens, dim)."""
    keys = map(jax.random.fold_in, itertools.repeat(key), itertools.count())
    sizes = {"action": chunk, "dynamics": dynamics}

    def linear(inputs: int, *outputs: int) -> Params:
        kernel, bias = jnp.split(
            jax.random.uniform(next(keys), (inputs + 1, *outputs), minval=-1) * inputs**-0.5, [inputs]
        )
        return {"kernel": kernel, "bias": bias[0]}

    def network(inputs: int, layers: int, *outputs: int) -> Params:
        return {f"hidden_{n}": linear(hidden if n else inputs, hidden) for n in range(layers)} | {
            "output": linear(hidden, *outputs)
        }

    params = {"action_decoder": network(dim, 2, *chunk), "dynamics_decoder": network(dim, 1, *dynamics)}
    for name, bias in _FIRST_LOG_VARIANCE.items():
        variance = {
            "kernel": 0.1 * jax.nn.initializers.xavier_uniform()(next(keys), (hidden, dim)),
            "bias": jnp.full(dim, bias, jnp.float32),
        }
        params[f"{name}_encoder"] = network(math.prod(sizes[name]), 2, dim) | {
            "log_variance": variance,
            "log_weight": jnp.zeros(()),
        }
    return params


def _linear(layer: Params, x: Float[Array, "batch inputs"]) -> Float[Array, "batch ..."]:
    kernel = layer["kernel"]
    return matmul(x, kernel.reshape(len(kernel), -1), "float32").reshape(len(x), *kernel.shape[1:]) + layer["bias"]


def _hidden(network: Params, x: Float[Array, "batch ..."]) -> Float[Array, "batch hidden"]:
    x = x.reshape(len(x), -1)
    for name in sorted(name for name in network if name.startswith("hidden_")):
        x = jax.nn.relu(_linear(network[name], x))
    return x


def _is_discrete(dynamics: Dynamics) -> bool:
    return jnp.issubdtype(dynamics.dtype, jnp.integer)


def posterior(params: Params, actions: Chunks, mask: Mask, dynamics: Dynamics) -> tuple[Targets, Targets]:
    """The mean and variance of the two experts' weighted product. There is no prior expert."""
    if _is_discrete(dynamics):
        dynamics = jax.nn.one_hot(dynamics, params["dynamics_decoder"]["output"]["bias"].shape[-1])
    precision = weighted = jnp.zeros(())
    for name, values in (("action", jnp.where(mask, actions, 0)), ("dynamics", dynamics)):
        hidden = _hidden(encoder := params[f"{name}_encoder"], values)
        own = jnp.exp(encoder["log_weight"]) / (jnp.exp(_linear(encoder["log_variance"], hidden)) + 1e-8)
        precision, weighted = precision + own, weighted + own * _linear(encoder["output"], hidden)
    return weighted / precision, 1 / precision


def encode(params: Params, actions: Chunks, mask: Mask, dynamics: Dynamics) -> Targets:
    """The unified target u: the posterior's mean."""
    return posterior(params, actions, mask, dynamics)[0]


def decode(decoder: Params, targets: Targets) -> Float[Array, "batch ..."]:
    """With `params["action_decoder"]`, a chunk. With `params["dynamics_decoder"]`, logits or a latent."""
    return _linear(decoder["output"], _hidden(decoder, targets))


def vae_loss(
    params: Params,
    actions: Chunks,
    mask: Mask,
    dynamics: Dynamics,
    key: PRNGKeyArray,
    dynamics_weight: float = 0.5,
    kl_weight: float | Scalar = 0.01,
) -> tuple[Scalar, dict[str, Scalar]]:
    """The loss and its three terms, each a mean over elements, on one sample of the posterior."""
    mean, variance = posterior(params, actions, mask, dynamics)
    sample = mean + jnp.sqrt(variance) * jax.random.normal(key, mean.shape)
    chunk, guess = (decode(params[f"{name}_decoder"], sample) for name in ("action", "dynamics"))
    penalty: Any = optax.softmax_cross_entropy_with_integer_labels if _is_discrete(dynamics) else optax.l2_loss
    terms = {
        "actions": _chunk_l1(chunk, actions, mask),
        "dynamics": penalty(guess, dynamics).mean(),
        "kl": 0.5 * (jnp.square(mean) + variance - 1 - jnp.log(variance)).mean(),
    }
    return terms["actions"] + dynamics_weight * terms["dynamics"] + kl_weight * terms["kl"], terms


def policy_loss(
    decoder: Params,
    predicted: Targets,
    targets: Targets,
    actions: Chunks,
    mask: Mask,
    decoded_weight: float = 0.5,
    norm: str = "l2",
    *,
    error: Targets | None = None,
    density: Scalar | None = None,
) -> tuple[Scalar, dict[str, Scalar]]:
    """The error on u, squared or with `norm="l1"` absolute, plus the L1 of the decoded chunk. Train `decoder` too.

    Under a flow head, `predicted` is the one-step estimate of u and `error` is that of the velocity. With gradient
    accumulation, `density` is the mean of the whole batch's mask.
    """
    error = predicted - targets if error is None else error
    terms = {
        "target": {"l2": jnp.square, "l1": jnp.abs}[norm](error).mean(),
        "decoded": _chunk_l1(decode(decoder, predicted), actions, mask, density),
    }
    return terms["target"] + decoded_weight * terms["decoded"], terms


def _chunk_l1(chunk: Chunks, actions: Chunks, mask: Mask, density: Scalar | None = None) -> Scalar:
    return masked_mean(jnp.abs(chunk - jnp.where(mask, actions, 0)), mask, density)
