"""TERRA's objectives as tasks for the trainer.

A batch has `features` [batch, frames, cells, channels]. For EAT it comes from one source, and also has each clip's
`source` and `episode`, and `augmented`, the features of its augmented pixels.
"""

from __future__ import annotations

import dataclasses
import functools
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import optax

from terra_jax import evidence
from terra_jax.config import INCREMENTS, RefineConfig
from terra_jax.interface import Batch, Params, State
from terra_jax.losses import cosine_distance, info_nce, squared_mmd
from terra_jax.model import Terra
from visuomotor.nn.placement import mapped
from visuomotor.nn.precision import matmul

if TYPE_CHECKING:
    from jaxtyping import Array, Float, Int, PRNGKeyArray, Scalar

    from terra_jax.interface import Increments, Latents, Start
    from visuomotor.train.step import Metrics

_PROJECTION_SEED = 0
_CONTRAST_DIM = 128
_CLIPS_PER_RELATION = 4  # A relation takes four decodings, so L_rel decodes one batch's worth.


@dataclasses.dataclass(frozen=True)
class Reconstruction:
    """L_self alone. The state is the model's constants, such as `sigma`, the RMS of the training increments."""

    model: Terra

    def init(self, key: PRNGKeyArray) -> tuple[Params, State]:
        return self.model.init(key), self.model.constants()

    def loss(
        self, params: Params, state: State, batch: Batch, key: PRNGKeyArray
    ) -> tuple[Scalar, tuple[State, Metrics]]:
        loss, _, _ = _reconstruct(self.model, params, state, self.model.whitened(state, batch["features"]))
        return loss, (state, {"self": loss})

    def count(self, batch: Batch) -> int:
        return len(batch["features"])


@dataclasses.dataclass(frozen=True)
class _InMicrobatches:
    """The networks, a few clips at a time. EAT's terms relate clips to each other, so they need the whole batch."""

    model: Terra

    def encode(self, tokenizer: Params, features: Any, sigma: Scalar) -> Latents:
        return mapped(lambda some: self.model.encode(tokenizer, some, sigma), self.model.compute.microbatches, features)

    def decode(self, decoder: Params, start: Start, latents: Latents) -> Increments:
        return mapped(functools.partial(self.model.decode, decoder), self.model.compute.microbatches, start, latents)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _decode_twice(decode: Any, decoder: Params, start: Start, latents: Latents) -> tuple[Increments, Increments]:
    """One decoding as two values, of which the second's gradient stops at the latents."""
    return (decode(decoder, start, latents),) * 2


def _decode_forward(decode: Any, decoder: Params, start: Start, latents: Latents) -> Any:
    increments, pull = jax.vjp(lambda params, codes: decode(params, start, codes), decoder, latents)
    return (increments, increments), pull


_decode_twice.defvjp(_decode_forward, lambda _, pull, grads: (pull(grads[0] + grads[1])[0], None, pull(grads[0])[1]))


def _reconstruct(
    model: Terra | _InMicrobatches, params: Params, state: State, features: Any
) -> tuple[Scalar, Latents, Increments]:
    """L_self, the latents, and the real increments in units of sigma."""
    latents = model.encode(params["tokenizer"], features, state["sigma"])
    real = evidence.increments(features) / state["sigma"]
    return jnp.square(model.decode(params["decoder"], features[:, 0], latents) - real).mean(), latents, real


@dataclasses.dataclass(frozen=True)
class Eat:
    """Effect-Anchored Transport. Calibration sets the descriptor's `mean` and `variance` and the MMD's `spread`."""

    model: Terra
    config: RefineConfig
    sources: int
    batch_size: int

    def init(self, key: PRNGKeyArray) -> tuple[Params, State]:
        params, state = Reconstruction(self.model).init(key)
        config, shape, values = self.config, self.model.config, self.model.cells * self.model.inner_channels
        descriptor_key, mmd_key = jax.random.split(jax.random.key(_PROJECTION_SEED))
        if config.contrast_weight:
            inputs = shape.latent_tokens * shape.latent_dim
            params["contrast"] = _random_projection(jax.random.fold_in(key, 2), inputs, _CONTRAST_DIM)
        slots = config.queue_batches * self.batch_size
        return params, state | {
            "ema": params["tokenizer"],
            "queue": jnp.zeros((self.sources, slots, shape.latent_tokens, shape.latent_dim)),
            "queued_batches": jnp.zeros(self.sources, jnp.int32),
            "descriptor": _random_projection(descriptor_key, shape.modes * values, config.descriptor_dim),
            "mean": jnp.zeros(config.descriptor_dim),
            "variance": jnp.ones(config.descriptor_dim),
            "mmd": _random_projection(mmd_key, INCREMENTS * values, config.mmd_dim),
            "spread": jnp.ones(()),
        }

    def loss(
        self, params: Params, state: State, batch: Batch, key: PRNGKeyArray
    ) -> tuple[Scalar, tuple[State, Metrics]]:
        terms, state = self.terms(params, state, batch, key)
        weights = {"self": 1.0} | {name: getattr(self.config, f"{name}_weight") for name in terms if name != "self"}
        used = {name: term for name, term in terms.items() if weights[name]}  # XLA then drops the others.
        return jnp.array([weights[name] * term for name, term in used.items()]).sum(), (state, used)

    def terms(self, params: Params, state: State, batch: Batch, key: PRNGKeyArray) -> tuple[Metrics, State]:
        """The unweighted terms, and the state after this step's EMA update and queue push."""
        model, sigma, source = _InMicrobatches(self.model), state["sigma"], batch["source"][0]
        features = self.model.whitened(state, batch["features"])
        decode = functools.partial(model.decode, params["decoder"])
        recipient_key, relation_key = jax.random.split(key)

        online = jax.lax.stop_gradient(params["tokenizer"])
        ema = optax.incremental_update(online, state["ema"], 1 - self.config.ema_decay)
        targets = model.encode(ema, features, sigma)
        state = push(state | {"ema": ema}, source, targets)

        loss_self, latents, real = _reconstruct(model, params, state, features)
        recipients = choose_recipients(batch["episode"], recipient_key)
        starts, elsewhere = features[:, 0], features[:, 0][recipients]
        transported, generated = _decode_twice(model.decode, params["decoder"], elsewhere, latents)

        relations = max(1, len(features) // _CLIPS_PER_RELATION)
        a, b = sample_pairs(state, source, len(features), relations, relation_key)
        transport = {
            "effect": cosine_distance(self.describe(state, transported), self.describe(state, real)),
            "relation": self._relation(decode, state, starts[:relations], elsewhere[:relations], a, b),
            "distribution": squared_mmd(self.project(state, generated), self.project(state, real), state["spread"]),
        }
        has_recipients = (batch["episode"] != batch["episode"][0]).any()
        terms = {"self": loss_self} | {name: jnp.where(has_recipients, term, 0) for name, term in transport.items()}
        if "augmented" in batch:
            seen_otherwise = model.encode(params["tokenizer"], self.model.whitened(state, batch["augmented"]), sigma)
            terms["invariance"] = cosine_distance(seen_otherwise, targets)
        if self.config.contrast_weight:
            views = (matmul(z.reshape(len(z), -1), params["contrast"], "float32") for z in (latents, seen_otherwise))
            terms["contrast"] = info_nce(*views)
        return terms, state

    def _relation(self, decode: Any, state: State, u: Start, v: Start, a: Latents, b: Latents) -> Scalar:
        """Whether two latents differ in the same way from two start states."""
        effects = self.describe(state, decode(jnp.concatenate([u, u, v, v]), jnp.concatenate([a, b, a, b])))
        ua, ub, va, vb = jnp.split(effects, 4)
        return cosine_distance(ua - ub, va - vb)

    def describe(self, state: State, increments: Increments) -> Float[Array, "batch descriptor_dim"]:
        """Psi of increments given in units of sigma."""
        return (self.project_effect(state, increments) - state["mean"]) / (jnp.sqrt(state["variance"]) + 1e-5)

    def project_effect(self, state: State, increments: Increments) -> Float[Array, "batch descriptor_dim"]:
        flat = evidence.effect(increments, self.model.config.modes).reshape(len(increments), -1)
        return state["sigma"] * matmul(flat, state["descriptor"], self.model.dtype, wide=True)

    def project(self, state: State, increments: Increments) -> Float[Array, "batch mmd_dim"]:
        return matmul(increments.reshape(len(increments), -1), state["mmd"], self.model.dtype, wide=True)


def _random_projection(key: PRNGKeyArray, inputs: int, outputs: int) -> Float[Array, "inputs outputs"]:
    return jax.random.normal(key, (inputs, outputs)) * outputs**-0.5


def choose_recipients(episodes: Int[Array, " batch"], key: PRNGKeyArray) -> Int[Array, " batch"]:
    """For each clip, a uniform choice among the batch's clips from other episodes."""
    draws = jax.random.uniform(key, (len(episodes), len(episodes)))
    return jnp.where(episodes[:, None] != episodes, draws, -1).argmax(-1)


def push(state: State, source: Int[Array, ""], latents: Latents) -> State:
    """Writes a batch over the oldest one in its source's queue."""
    queue, counts = state["queue"], state["queued_batches"]
    slot = counts[source] % (queue.shape[1] // len(latents)) * len(latents)
    queue = jax.lax.dynamic_update_slice(queue, latents[None], (source, slot, 0, 0))
    return state | {"queue": queue, "queued_batches": counts.at[source].add(1)}


def sample_pairs(
    state: State, source: Int[Array, ""], batch_size: int, pairs: int, key: PRNGKeyArray
) -> tuple[Latents, Latents]:
    """Pairs of different entries from the filled part of a source's queue."""
    queue = state["queue"]
    filled = jnp.minimum(state["queued_batches"][source], queue.shape[1] // batch_size) * batch_size
    first, gap = jax.random.randint(key, (2, pairs), jnp.array([[0], [1]]), filled)
    return queue[source, first], queue[source, (first + gap) % filled]
