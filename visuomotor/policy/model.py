"""A policy as pure functions of its variables, and as a task for the trainer. Only JAX's own stack is needed here."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict

from visuomotor.backbones.vlm import EXPERT_ACTION, VlmShape
from visuomotor.errors import UserError
from visuomotor.nn import flow, lora
from visuomotor.nn.precision import resolve_dtype
from visuomotor.nn.trees import joined
from visuomotor.policy.backbones import FeatureBackbone, Observation, Reading, VlmBackbone
from visuomotor.policy.config import BackboneConfig, HeadConfig, PolicyConfig, Sizes
from visuomotor.policy.heads import FlowExpert, RegressionHead
from visuomotor.policy.targets import CONSTANTS, Actions, Batch, Estimate, Params
from visuomotor.train.outline import Outline
from visuomotor.train.step import followed

if TYPE_CHECKING:
    from jaxtyping import Array, Float, PRNGKeyArray, Scalar

    from visuomotor.policy.heads import Values

PRETRAINED = ("backbone", "vlm")
AVERAGE = "average"  # In the state: the moving average of `params`.


@dataclasses.dataclass(frozen=True)
class PolicyModel:
    """Its variables are the trainer's `params`, which are trained, joined with its `state`, which are not."""

    backbone: Any
    head: Any
    target: Actions
    tuning: BackboneConfig
    average: float = 0.0

    @property
    def is_flow(self) -> bool:
        return isinstance(self.head, FlowExpert)

    @property
    def has_vlm(self) -> bool:
        return isinstance(self.backbone, VlmBackbone)

    @property
    def has_published_expert(self) -> bool:
        return self.is_flow and self.has_vlm and bool(self.backbone.shape.expert_width)

    def observation_shapes(self, batch: int) -> Observation:
        sizes = self.target.sizes
        shapes = {
            "cameras": ((sizes.cameras, *sizes.frame), jnp.uint8 if self.has_vlm else jnp.float16),
            "filmed": ((sizes.cameras,), bool),
            "text": ((sizes.text,), jnp.int32 if self.has_vlm else jnp.float32),
            "state": ((sizes.state,), jnp.float32),
            "dimensions": ((sizes.action,), bool),
        }
        return {name: jax.ShapeDtypeStruct((batch, *shape), dtype) for name, (shape, dtype) in shapes.items()}

    def outline(self, config: PolicyConfig) -> Outline:
        sizes, rows = self.target.sizes, config.batch_size
        chunk = jax.ShapeDtypeStruct((rows, sizes.horizon, sizes.action), jnp.float32)
        batch = self.observation_shapes(rows) | {"actions": chunk, "action_mask": chunk.update(dtype=bool)}
        if sizes.label:
            batch["label"] = jax.ShapeDtypeStruct((rows, *sizes.label), jnp.int32 if sizes.entries else jnp.float32)
            batch["label_mask"] = jax.ShapeDtypeStruct((rows,), bool)
        return Outline("policy", config.steps, self, config.optimizer, config.compute.microbatches, batch)

    def init(self, key: PRNGKeyArray) -> tuple[Params, Params]:
        """A VLM's weights are zeros here, to be loaded."""
        keys, sizes = jax.random.split(key, 4), self.target.sizes
        observation = jax.tree.map(jnp.zeros_like, self.observation_shapes(1))
        reading, backbone = self.backbone.init_with_output(keys[0], observation)
        inputs = (self._noise(keys[1], observation), jnp.ones(1)) if self.is_flow else (observation["state"], None)
        variables = {
            "backbone": backbone["params"],
            "head": self.head.init(keys[1], reading, *inputs)["params"],
            "target": self.target.init(keys[2], reading.trace.final.shape[-1]),
        }
        if not self.has_vlm:
            scaling = {"mean": jnp.zeros(sizes.frame), "spread": jnp.ones(sizes.frame[-1])}
            variables[CONSTANTS] = {f"camera_{n}": scaling for n in range(sizes.cameras)}
        leaves = flatten_dict(variables)
        loaded = {path: jnp.zeros_like(leaves.pop(path)) for path in list(leaves) if path[:2] == PRETRAINED}
        trained, fixed = lora.divided(keys[3], loaded, self._is_tuned, self.tuning.tuning, self.tuning.lora_rank)
        fixed |= {path: leaves.pop(path) for path in list(leaves) if CONSTANTS in path}
        params = unflatten_dict(leaves | trained)
        return params, unflatten_dict(fixed) | ({AVERAGE: params} if self.average else {})

    def averaged(self, state: Params, params: Params, step: Array) -> Params:
        return state | {AVERAGE: followed(state[AVERAGE], params, step, self.average)} if self.average else state

    def _is_tuned(self, path: tuple[str, ...]) -> bool:
        return not path[2].endswith("tower") or self.tuning.tune_vision

    def count(self, batch: Batch) -> int:
        return len(batch["actions"])

    def weighed(self, batch: Batch) -> Batch:
        masks = {kind: batch[f"{kind}_mask"] for kind in ("action", "label") if f"{kind}_mask" in batch}
        return batch | {f"{kind}_density": jnp.full(len(mask), mask.mean()) for kind, mask in masks.items()}

    def loss(self, params: Params, state: Params, batch: Batch, key: PRNGKeyArray) -> tuple[Scalar, tuple[Params, Any]]:
        variables = joined(params, state)
        batch = batch | {"actions": jnp.where(batch["action_mask"], batch["actions"], 0)}
        reading, own = self._read(variables, batch), variables.get("target", {})
        clean, weights = self.target.clean(own, batch), {"params": variables["head"]}
        if self.is_flow:
            noise_key, time_key = jax.random.split(key)
            times = flow.draw_times(time_key, self.count(batch))
            noise = self._noise(noise_key, batch)
            path = jax.tree.map(jnp.subtract, noise, start := jax.tree.map(_as_wide, clean, noise))
            velocity = self.head.apply(weights, reading, noisy := flow.advanced(start, path, times), times)
            wanted, predicted, values = (
                jax.tree.map(_as_wide, tree, clean) for tree in (path, velocity, flow.advanced(noisy, velocity, -times))
            )
        else:
            wanted, values = clean, (predicted := self.head.apply(weights, reading, batch["state"], key))
        errors, summary = jax.tree.map(jnp.subtract, predicted, wanted), reading.of_queries(reading.trace.final).mean(1)
        estimate = Estimate(values, errors, jnp.square if self.is_flow else jnp.abs, summary)
        loss, metrics = self.target.loss(own, estimate, batch)
        return loss, (state, metrics)

    def act(self, variables: Params, observation: Observation) -> Float[Array, "batch horizon action"]:
        """Normalised. The flow's noise follows from the robot's state, so an observation always gets the same chunk."""
        state = observation["state"]

        def own_noise(seed: Array, dimensions: Array) -> Values:
            return jax.tree.map(lambda x: x[0], self._noise(jax.random.key(seed), {"dimensions": dimensions[None]}))

        if self.is_flow:
            noise = jax.vmap(own_noise)(jnp.asarray(state).view(jnp.uint32).sum(1), observation["dimensions"])
            values = self.denoised(variables, observation, noise)
        else:
            values = self.head.apply({"params": variables["head"]}, self._read(variables, observation), state, None)
        return self.target.actions(variables.get("target", {}), values)[..., : self.target.sizes.action].clip(-1, 1)

    def denoised(self, variables: Params, observation: Observation, noise: Values) -> Values:
        """A dimension that the robot lacks goes straight from its noise to zero, as in training."""
        reading = self._read(variables, observation)

        def velocity(noisy: Values, times: Array) -> Values:
            predicted = self.head.apply({"params": variables["head"]}, reading, noisy, times)
            return _within(predicted, observation["dimensions"], noise)

        return flow.integrate(velocity, noise, self.head.config.flow_steps)

    def _read(self, variables: Params, observation: Observation) -> Reading:
        if scalings := variables.get(CONSTANTS):
            own = [scalings[f"camera_{n}"] for n in range(len(scalings))]
            mean, spread = (jnp.stack([one[name] for one in own]) for name in ("mean", "spread"))
            observation = observation | {"cameras": (observation["cameras"] - mean) / spread[:, None]}
        return self.backbone.apply({"params": variables["backbone"]}, observation)

    def _noise(self, key: PRNGKeyArray, observation: Observation) -> Values:
        groups, dimensions = self.head.groups, observation["dimensions"]
        keys = jax.random.split(key, len(groups))
        noise = {
            name: jax.random.normal(k, (len(dimensions), *size)) for (name, *size), k in zip(groups, keys, strict=True)
        }
        # A published expert was trained with noise in the dimensions that a robot lacks. Ours see zeros there.
        return noise if self.has_published_expert else _within(noise, dimensions, dict.fromkeys(noise, 0))


def _as_wide(x: Array, other: Array) -> Array:
    """Cut or padded along the last axis."""
    x = x[..., : other.shape[-1]]
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, other.shape[-1] - x.shape[-1])])


def _within(values: Values, dimensions: Array, elsewhere: dict[str, Any]) -> Values:
    if (actions := values.get("actions")) is None:
        return values
    return values | {"actions": jnp.where(_as_wide(dimensions, actions)[:, None], actions, elsewhere["actions"])}


def require_expert_fit(head: HeadConfig, vlm: VlmShape | None) -> None:
    if vlm and vlm.expert_width and head.kind == "flow" and (head.width, head.layers) != (vlm.expert_width, vlm.layers):
        raise UserError(
            "The flow head starts from the expert of backbone.model, whose size it must have. "
            f"Set --config.head.width={vlm.expert_width} --config.head.layers={vlm.layers}."
        )


def build_model(config: PolicyConfig, sizes: Sizes, target: type[Actions], vlm: VlmShape | None) -> PolicyModel:
    common, head = (resolve_dtype(config.dtype), config.compute), config.head
    goal = target(config.target, sizes)
    queries = target.READOUTS or config.backbone.queries
    is_flow, has_expert = head.kind == "flow", bool(vlm and vlm.expert_width)
    require_expert_fit(head, vlm)
    least = {"actions": EXPERT_ACTION} if has_expert else {}
    groups = tuple((name, tokens, max(dim, least.get(name, 0))) for name, tokens, dim in goal.groups)
    backbone = (
        VlmBackbone(vlm, sizes.text - config.backbone.text_tokens, queries, is_flow and not has_expert, *common)
        if vlm
        else FeatureBackbone(config.backbone, queries, *common)
    )
    own = (
        FlowExpert(head, groups, backbone.block, not goal.READOUTS, *common)
        if is_flow
        else RegressionHead(head, goal.groups, sizes.horizon, not goal.READOUTS, *common)
    )
    return PolicyModel(backbone, own, goal, config.backbone, config.average)
