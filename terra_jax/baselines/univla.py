"""UniVLA's two stages. The first is told the instruction, so that its codes take up what the task leaves open.

The second is not, and adds the task-centric codes, which are the latent action.
"""

from __future__ import annotations

import dataclasses
import functools
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

from terra_jax import evidence
from terra_jax.baselines.config import CODES, FRAMES, UnivlaNetworkConfig
from terra_jax.baselines.quantizer import Quantizer
from terra_jax.baselines.univla_network import Network
from terra_jax.interface import Batch, Encoding, Params, State
from visuomotor.config import ComputeConfig
from visuomotor.nn.placement import mapped

if TYPE_CHECKING:
    from jaxtyping import Array, PRNGKeyArray, Scalar

    from terra_jax.interface import Features, Increments, Latents, Start
    from visuomotor.train.step import Metrics


@dataclasses.dataclass(frozen=True)
class Univla:
    """The model and the task of stage 2 or, given the width of the text's states, the task of stage 1.

    `codebook` is the one that the stage learns. Stage 2 has the first one's in its state, as `irrelevant`.
    """

    config: UnivlaNetworkConfig
    quantizer: Quantizer
    cells: int
    channels: int
    dtype: str
    compute: ComputeConfig = dataclasses.field(default_factory=ComputeConfig)
    text_width: int = 0

    frames = FRAMES

    @property
    def entries(self) -> int:
        return self.quantizer.config.entries

    @property
    def _network(self) -> Network:
        kinds = ("irrelevant",) if self.text_width else ("task", "irrelevant")
        return Network(self.config, kinds, self.channels, self.quantizer.dim, self.dtype, self.compute)

    def init(self, key: PRNGKeyArray) -> tuple[Params, State]:
        features, keys = jnp.zeros((1, FRAMES, self.cells, self.channels)), jax.random.split(key, 3)
        text = [jnp.zeros((1, 1, self.text_width)), jnp.ones((1, 1), bool)] if self.text_width else []
        codebook, state = self.quantizer.init(keys[1])
        state |= {} if self.text_width else {"irrelevant": self.quantizer.init(keys[2])[0]}
        return {"network": self._network.init(keys[0], features, *text)["params"], "codebook": codebook}, state

    def loss(
        self, params: Params, state: State, batch: Batch, key: PRNGKeyArray
    ) -> tuple[Scalar, tuple[State, Metrics]]:
        features, parts, keys = batch["features"], self.compute.microbatches, jax.random.split(key, 3)
        text = [batch["text"], batch["text_mask"]] if self.text_width else []
        x = mapped(functools.partial(self._apply, "encode", params), parts, features, *text)
        latents, penalty, codes = self.quantizer.quantize(
            self.quantizer.codebook(params["codebook"], state), x[:, :CODES], keys[0]
        )
        if not self.text_width:
            irrelevant = self.quantizer.quantize(state["irrelevant"], x[:, CODES:], keys[1])
            latents, penalty = jnp.concatenate([latents, irrelevant.latents], axis=1), penalty + irrelevant.penalty
        predicted = mapped(functools.partial(self._apply, "decode", params), parts, features[:, 0], latents, *text)
        error = jnp.square(predicted - evidence.increments(features)).mean()
        state = state | self.quantizer.counted(params["codebook"], state, x[:, :CODES], codes, keys[2])
        return error + penalty, (state, {"self": error, "quantization": penalty} | self.quantizer.metrics(codes))

    def inherit(self, fresh: tuple[Params, State], first: tuple[Params, State]) -> tuple[Params, State]:
        """Stage 2 takes only the first one's codebook, which it freezes, and its queries."""
        (params, state), (old, old_state) = fresh, first
        network = params["network"] | {"queries_irrelevant": old["network"]["queries_irrelevant"]}
        return params | {"network": network}, state | {"irrelevant": old["codebook"] + old_state["offset"]}

    def variables(self, params: Params, state: State) -> Params:
        codebook = self.quantizer.codebook(params["codebook"], state)
        return params | {"codebook": codebook, "irrelevant": state["irrelevant"]}

    def untrained(self, key: PRNGKeyArray, trained: Params | None = None) -> Params:
        return self.variables(*self.init(key))

    def infer(self, variables: Params, features: Features) -> Encoding:
        task, irrelevant = jnp.split(self._apply("encode", variables, features), 2, axis=1)
        latents = variables["codebook"][codes := self.quantizer.codes(variables["codebook"], task)]
        others = variables["irrelevant"][self.quantizer.codes(variables["irrelevant"], irrelevant)]
        return Encoding(latents, codes, jnp.concatenate([latents, others], axis=1))

    def predict(self, variables: Params, start: Start, conditions: Latents) -> Increments:
        return self._apply("decode", variables, start, conditions)

    def _apply(self, method: str, params: Params, *inputs: Array) -> Any:
        return self._network.apply({"params": params["network"]}, *inputs, method=method)
