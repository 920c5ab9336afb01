"""An executor as pure functions of its variables, and as a task for the trainer."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

from robointer_jax.executor.config import ExecutorConfig
from robointer_jax.executor.networks import Dit, QFormer
from robointer_jax.planner.task import answer_losses, blank_weights, prompt_shapes
from visuomotor.backbones.vlm import PADDING, Vlm, VlmShape
from visuomotor.nn import diffusion
from visuomotor.nn.layers import masked_mean
from visuomotor.nn.precision import resolve_dtype
from visuomotor.nn.transformer import Trace
from visuomotor.nn.trees import Params, joined
from visuomotor.policy.config import Sizes
from visuomotor.train.outline import Outline

if TYPE_CHECKING:
    from jaxtyping import Array, Float, PRNGKeyArray, Scalar

    from visuomotor.nn.diffusion import Levels, Values

# `visible` [batch, tokens], `state` and `dimensions`, and either the VLM's `states` or its `prompt`; with foresight, a
# `glimpse`. In training also `actions` and `action_mask`, and `targets` if the VLM learns to plan.
Batch = dict[str, Any]


def states_of(trace: Trace, layer: int) -> Float[Array, "batch tokens width"]:
    """At unit length, since a few of a decoder's tokens are thousands of times longer than the rest."""
    x = trace.states[layer - 1] if layer else trace.final
    return x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + 1e-6)


@dataclasses.dataclass(frozen=True, eq=False)
class ExecutorModel:
    """A frozen VLM is not among its variables: its states are cached."""

    config: ExecutorConfig
    sizes: Sizes  # `frame` has the tiles of a row, and a tile's height and width.
    shape: VlmShape
    layout: Params

    def _networks(self) -> tuple[QFormer, Dit]:
        dtype = resolve_dtype(self.config.dtype)
        return QFormer(self.config.head, dtype, self.config.foresight.patch), Dit(
            self.config.head, dtype, self.config.compute
        )

    def outline(self) -> Outline:
        config, sizes, rows = self.config, self.sizes, self.config.batch_size
        shapes: dict[str, Any] = {
            "visible": ((sizes.text,), bool),
            "state": ((sizes.state,), jnp.float32),
            "dimensions": ((sizes.action,), bool),
            "actions": ((sizes.horizon, sizes.action), jnp.float32),
            "action_mask": ((sizes.horizon, sizes.action), bool),
        }
        shapes |= {"states": ((sizes.text, self.shape.width), jnp.float16)} if config.is_frozen else {}
        shapes |= {"glimpse": (sizes.glimpse, jnp.float16)} if sizes.glimpse else {}
        shapes |= {"targets": ((config.vlm.answer_tokens,), jnp.int32)} if config.plans_itself else {}
        batch: Batch = {name: jax.ShapeDtypeStruct((rows, *shape), dtype) for name, (shape, dtype) in shapes.items()}
        if not config.is_frozen:
            (tiles, height, width), axes = sizes.frame, len(self.shape.block.rotary_sections) or 1
            batch["prompt"] = prompt_shapes(rows, sizes.text, tiles, (height, width), axes)
        return Outline("executor", config.steps, self, config.optimizer, config.compute.microbatches, batch)

    def init(self, key: PRNGKeyArray) -> tuple[Params, Params]:
        """A VLM's weights are zeros here, to be loaded."""
        keys, sizes, width, (qformer, dit) = jax.random.split(key, 3), self.sizes, self.shape.width, self._networks()
        inputs = jnp.zeros((1, 1, width)), jnp.ones((1, 1), bool), jnp.zeros((1, sizes.state))
        summary, first = qformer.init_with_output(
            keys[0], *inputs, jnp.zeros((1, *sizes.glimpse)) if sizes.glimpse else None
        )
        second = dit.init(
            keys[1], summary, jnp.ones(1, bool), jnp.zeros((1, sizes.horizon, sizes.action)), jnp.zeros(1)
        )
        params = {"qformer": first["params"], "dit": second["params"]}
        state = {"scaling": {"mean": jnp.zeros(width), "spread": jnp.ones(width)}}
        if self.config.is_frozen:
            return params, state
        trained, fixed = blank_weights(keys[2], {"vlm": self.layout}, self.config.vlm)
        return params | trained, state | fixed

    def count(self, batch: Batch) -> int:
        return len(batch["actions"])

    def weighed(self, batch: Batch) -> Batch:
        masks = {"action": batch["action_mask"]} | ({"text": batch["targets"] != PADDING} if "targets" in batch else {})
        return batch | {f"{kind}_density": jnp.full(len(mask), mask.mean()) for kind, mask in masks.items()}

    def loss(self, params: Params, state: Params, batch: Batch, key: PRNGKeyArray) -> tuple[Scalar, tuple[Params, Any]]:
        variables, head, metrics = joined(params, state), self.config.head, {}
        if not self.config.is_frozen:
            vlm = Vlm(self.shape, resolve_dtype(self.config.dtype), self.config.compute)
            trace: Any = vlm.apply({"params": variables["vlm"]}, batch["prompt"], method=Vlm.trace)
            batch = batch | {"states": states_of(trace, head.layer)}
        if "targets" in batch:
            losses = vlm.apply({"params": variables["vlm"]}, trace.final, batch["targets"], method=answer_losses)[0]
            metrics["text"] = masked_mean(losses, batch["targets"] != PADDING, batch["text_density"][0])

        own = self._summary(variables, batch), jnp.where(batch["action_mask"], batch["actions"], 0)
        rows = *own, batch["action_mask"], batch["dimensions"][:, None]
        summary, actions, mask, dimensions = (x.repeat(head.draws, 0) for x in rows)
        keys, count = jax.random.split(key, 3), len(actions)
        noise = jax.random.normal(keys[0], actions.shape) * dimensions
        levels = jax.random.randint(keys[1], (count,), 0, diffusion.LEVELS)
        is_shown = jax.random.uniform(keys[2], (count,)) >= head.dropout
        predicted = self._denoised(variables, summary, is_shown, diffusion.noised(actions, noise, levels), levels)
        errors = jnp.square(predicted - (noise if head.predicts == "noise" else actions))
        metrics["actions"] = masked_mean(errors, mask, batch["action_density"][0])
        return metrics["actions"] + self.config.text_weight * metrics.get("text", 0), (state, metrics)

    def act(self, variables: Params, batch: Batch) -> Float[Array, "batch horizon action"]:
        """Normalised. Each row's noise follows from its `seed`."""
        head, summary, dimensions = self.config.head, self._summary(variables, batch), batch["dimensions"][:, None]

        def estimate(noisy: Values, levels: Levels) -> Values:
            predicted = self._denoised(variables, summary, levels >= 0, noisy, levels)
            if head.guidance != 1:
                unguided = self._denoised(variables, summary, levels < 0, noisy, levels)
                predicted = unguided + head.guidance * (predicted - unguided)
            clean = diffusion.without_noise(noisy, predicted, levels) if head.predicts == "noise" else predicted
            return clean.clip(-1, 1) * dimensions

        size = self.sizes.horizon, self.sizes.action
        noise = jax.vmap(lambda seed: jax.random.normal(jax.random.key(seed), size))(batch["seed"])
        return diffusion.sample(estimate, noise * dimensions, head.sampling_steps)

    def _summary(self, variables: Params, batch: Batch) -> Any:
        states = (batch["states"] - variables["scaling"]["mean"]) / variables["scaling"]["spread"]
        inputs = states, batch["visible"], batch["state"], batch.get("glimpse")
        return self._networks()[0].apply({"params": variables["qformer"]}, *inputs)

    def _denoised(self, variables: Params, *inputs: Array) -> Any:
        return self._networks()[1].apply({"params": variables["dit"]}, *inputs)
