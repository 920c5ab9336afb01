"""TERRA's policy target: four readout tokens, from which the latent action and the chunk are predicted together."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

from visuomotor.policy.heads import Groups
from visuomotor.policy.labels import with_latent_actions
from visuomotor.policy.targets import Batch, Estimate, Params, WithLatent

if TYPE_CHECKING:
    from jaxtyping import Array, Float

    from visuomotor.policy.heads import Values


@dataclasses.dataclass(frozen=True)
class LatentAndChunk(WithLatent):
    """On video every action is masked, and the latent alone is learned."""

    READOUTS = 4

    @property
    def groups(self) -> Groups:
        tokens, dim = self.sizes.label
        return (("latent", tokens, dim), *super().groups)

    def clean(self, variables: Params, batch: Batch) -> Values:
        return super().clean(variables, batch) | {"latent": self.latent(variables, batch)}

    def label_losses(self, variables: Params, estimate: Estimate, batch: Batch) -> Float[Array, "batch tokens dim"]:
        return estimate.penalty(estimate.errors["latent"])


KIND = with_latent_actions(LatentAndChunk)
