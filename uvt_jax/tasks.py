"""The VAE as a task for the trainer, and u as a policy's target."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

from uvt_jax import vae
from uvt_jax.config import NetworkConfig, VaeConfig
from visuomotor.policy.heads import Groups
from visuomotor.policy.targets import Actions, Batch, Estimate, Params
from visuomotor.train.outline import Outline

if TYPE_CHECKING:
    from jaxtyping import Array, Float, PRNGKeyArray, Scalar, Shaped

    from visuomotor.policy.heads import Values


@dataclasses.dataclass(frozen=True)
class VaeTask:
    config: NetworkConfig
    chunk: tuple[int, int]
    label: tuple[int, ...]
    entries: int

    def outline(self, config: VaeConfig) -> Outline:
        chunks = jax.ShapeDtypeStruct((config.batch_size, *self.chunk), jnp.float32)
        labels = jax.ShapeDtypeStruct((config.batch_size, *self.label), jnp.int32 if self.entries else jnp.float32)
        batch = {"actions": chunks, "action_mask": chunks.update(dtype=bool), "label": labels}
        return Outline("vae", config.steps, self, config.optimizer, 1, batch)

    def init(self, key: PRNGKeyArray) -> tuple[Params, Params]:
        dynamics = self.label[0], self.entries or self.label[1]
        state = {"updates": jnp.zeros((), jnp.int32), "mean": jnp.zeros(self.label), "spread": jnp.ones(())}
        return vae.init_vae(key, self.chunk, dynamics, self.config.dim, self.config.hidden), state

    def loss(self, params: Params, state: Params, batch: Batch, key: PRNGKeyArray) -> tuple[Scalar, tuple[Params, Any]]:
        kl_weight = self.config.kl_weight * jnp.minimum(state["updates"] / self.config.kl_warmup, 1)
        inputs = batch["actions"], batch["action_mask"], dynamics_of(state, batch["label"])
        loss, terms = vae.vae_loss(params, *inputs, key, self.config.dynamics_weight, kl_weight)
        return loss, (state | {"updates": state["updates"] + 1}, terms)


def dynamics_of(state: Params, labels: Shaped[Array, "batch ..."]) -> Shaped[Array, "batch ..."]:
    """Codes as they are, and latents standardised."""
    return labels if jnp.issubdtype(labels.dtype, jnp.integer) else (labels - state["mean"]) / state["spread"]


@dataclasses.dataclass(frozen=True)
class UnifiedTarget(Actions):
    """The head predicts u as one token, and the VAE's action decoder goes on training."""

    LABELS = "targets"

    @property
    def groups(self) -> Groups:
        return (("target", 1, self.sizes.label[0]),)

    def init(self, key: PRNGKeyArray, width: int) -> Params:
        sizes = self.sizes
        fresh = vae.init_vae(
            key, (sizes.horizon, sizes.action), (1, 1), sizes.label[0], sizes.decoder or NetworkConfig.hidden
        )
        return {"decoder": fresh["action_decoder"]}

    def clean(self, variables: Params, batch: Batch) -> Values:
        return {"target": batch["label"][:, None]}

    def loss(self, variables: Params, estimate: Estimate, batch: Batch) -> tuple[Scalar, dict[str, Scalar]]:
        predicted, error = (values["target"][:, 0] for values in (estimate.values, estimate.errors))
        known, config = (batch["label"], batch["actions"], batch["action_mask"]), self.config
        density = batch["action_density"][0]
        return vae.policy_loss(
            variables["decoder"], predicted, *known, config.decoded_weight, config.norm, error=error, density=density
        )

    def actions(self, variables: Params, values: Values) -> Float[Array, "batch horizon action"]:
        return vae.decode(variables["decoder"], values["target"][:, 0])
