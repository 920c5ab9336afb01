"""What every latent action model offers once it is trained. Only JAX is needed here."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

if TYPE_CHECKING:
    from jaxtyping import Array, Float, Int, PRNGKeyArray

    Features = Float[Array, "batch frames cells channels"]
    Start = Float[Array, "batch cells channels"]
    Increments = Float[Array, "batch increments cells channels"]
    Latents = Float[Array, "batch latent_tokens latent_dim"]
    Codes = Int[Array, "batch latent_tokens"]

Params = dict[str, Any]
State = dict[str, Any]
Batch = dict[str, Any]


class Encoding(NamedTuple):
    """The action, and what the decoder takes: the same, unless the model also encodes what the task leaves open."""

    latents: Any
    codes: Any  # Without columns if the latents are continuous.
    conditions: Any


class LatentActionModel(Protocol):
    """Hashable, and free of weights. `variables` is all that inference needs of a checkpoint."""

    @property
    def frames(self) -> int: ...

    @property
    def entries(self) -> int:
        """Of the codebook, or 0 if the latents are continuous."""

    def variables(self, params: Params, state: State) -> Params: ...

    def untrained(self, key: PRNGKeyArray, trained: Params | None = None) -> Params:
        """Variables with random weights, and any constants that `trained` measured on the data."""

    def infer(self, variables: Params, features: Features) -> Encoding: ...

    def predict(self, variables: Params, start: Start, conditions: Latents) -> Increments:
        """The changes from each frame's features to the next one's."""
