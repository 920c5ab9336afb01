"""What a head is trained to predict, and how that becomes actions. Other packages add targets by subclassing."""

from __future__ import annotations

import abc
import dataclasses
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
import optax

from visuomotor.nn.layers import Dense, masked_mean
from visuomotor.policy.config import Sizes, TargetConfig
from visuomotor.policy.heads import Groups

if TYPE_CHECKING:
    from jaxtyping import Array, Float, PRNGKeyArray, Scalar

    from visuomotor.policy.heads import Values

Params = dict[str, Any]
# An observation, with `actions` and `action_mask` [batch, horizon, action], and any `label` and `label_mask` [batch].
Batch = dict[str, Any]
CONSTANTS = "constants"  # Variables under this name are measured on the data, and never trained.


class Estimate(NamedTuple):
    """A head's attempt at a batch in training."""

    values: Values  # Under the flow head, after one step from the noisy values.
    errors: Values  # Of what the head predicts: the values, or their velocity.
    penalty: Callable[[Array], Array]  # The head's own loss on an error.
    summary: Float[Array, "batch width"]  # The mean of the backbone's queries.


def latent_scaling(latents: np.ndarray) -> Params:
    return {"mean": latents.mean(0), "spread": np.array(np.sqrt(latents.var(0).mean() + 1e-12))}


def mean_over(kind: str, values: Array, batch: Batch) -> Scalar:
    """Over the real actions or labels."""
    mask = batch[f"{kind}_mask"]
    return masked_mean(values, mask.reshape(mask.shape + (1,) * (values.ndim - mask.ndim)), batch[f"{kind}_density"][0])


@dataclasses.dataclass(frozen=True)
class Actions:
    """The chunk itself."""

    LABELS: ClassVar[str] = ""  # What it needs for each step besides the chunk, such as `codes` or `latents`.
    READOUTS: ClassVar[int] = 0  # If set, the backbone has this many queries, and the head reads nothing else.

    config: TargetConfig
    sizes: Sizes

    @property
    def groups(self) -> Groups:
        return (("actions", self.sizes.horizon, self.sizes.action),)

    def init(self, key: PRNGKeyArray, width: int) -> Params:
        return {}

    def measure(self, labels: np.ndarray) -> Params:
        """The variables that a sample of training labels decides."""
        return {}

    def clean(self, variables: Params, batch: Batch) -> Values:
        return {"actions": batch["actions"]}

    def loss(self, variables: Params, estimate: Estimate, batch: Batch) -> tuple[Scalar, dict[str, Scalar]]:
        loss = mean_over("action", estimate.penalty(estimate.errors["actions"]), batch)
        return loss, {"actions": loss}

    def actions(self, variables: Params, values: Values) -> Float[Array, "batch horizon action"]:
        return values["actions"]


@dataclasses.dataclass(frozen=True)
class WithLabel(Actions, abc.ABC):
    """The chunk, and a term on the latent action of the frames that it spans."""

    @abc.abstractmethod
    def label_losses(self, variables: Params, estimate: Estimate, batch: Batch) -> Float[Array, "batch ..."]: ...

    def loss(self, variables: Params, estimate: Estimate, batch: Batch) -> tuple[Scalar, dict[str, Scalar]]:
        loss, metrics = super().loss(variables, estimate, batch)
        latent = mean_over("label", self.label_losses(variables, estimate, batch), batch)
        return loss + self.config.latent_weight * latent, metrics | {"latent": latent}


@dataclasses.dataclass(frozen=True)
class WithLatent(WithLabel):
    """Latents are standardised, since a tokenizer leaves their scale open."""

    LABELS = "latents"

    def init(self, key: PRNGKeyArray, width: int) -> Params:
        return {CONSTANTS: {"mean": jnp.zeros(self.sizes.label), "spread": jnp.ones(())}}

    def measure(self, labels: np.ndarray) -> Params:
        return {CONSTANTS: latent_scaling(labels)}

    def latent(self, variables: Params, batch: Batch) -> Float[Array, "batch tokens dim"]:
        return (batch["label"] - variables[CONSTANTS]["mean"]) / variables[CONSTANTS]["spread"]


def _probe(shape: tuple[int, ...], key: PRNGKeyArray, width: int) -> Params:
    return {"probe": Dense(math.prod(shape)).init(key, jnp.zeros(width))["params"]}


def _probed(shape: tuple[int, ...], variables: Params, estimate: Estimate) -> Array:
    outputs: Any = Dense(math.prod(shape)).apply({"params": variables["probe"]}, estimate.summary)
    return outputs.reshape(-1, *shape)


@dataclasses.dataclass(frozen=True)
class AuxiliaryCodes(WithLabel):
    """A separate head classifies the codes."""

    LABELS = "codes"

    def init(self, key: PRNGKeyArray, width: int) -> Params:
        return _probe((*self.sizes.label, self.sizes.entries), key, width)

    def label_losses(self, variables: Params, estimate: Estimate, batch: Batch) -> Float[Array, "batch tokens"]:
        logits = _probed((*self.sizes.label, self.sizes.entries), variables, estimate)
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"])


@dataclasses.dataclass(frozen=True)
class AuxiliaryLatent(WithLatent):
    """A separate head regresses the latent."""

    def init(self, key: PRNGKeyArray, width: int) -> Params:
        return super().init(key, width) | _probe(self.sizes.label, key, width)

    def label_losses(self, variables: Params, estimate: Estimate, batch: Batch) -> Float[Array, "batch tokens dim"]:
        return jnp.square(_probed(self.sizes.label, variables, estimate) - self.latent(variables, batch))
