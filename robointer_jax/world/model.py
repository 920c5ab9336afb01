"""A world model as pure functions of its weights, and as a task for the trainer."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

from robointer_jax.world.conditions import Conditions, Embedded, Given
from robointer_jax.world.config import WorldConfig
from visuomotor.backbones.vae import Vae, VaeShape
from visuomotor.backbones.vae_weights import blank_encoder
from visuomotor.backbones.wan import Wan, WanShape
from visuomotor.nn import flow
from visuomotor.nn.convolution import convolution_dtype
from visuomotor.nn.placement import BATCH, TENSOR, split
from visuomotor.nn.precision import resolve_dtype
from visuomotor.nn.trees import Params
from visuomotor.train.outline import Outline
from visuomotor.train.step import followed

if TYPE_CHECKING:
    from jaxtyping import Array, PRNGKeyArray, Scalar

    from visuomotor.backbones.vae import Video
    from visuomotor.nn.flow import Times

# `history`, `text`, `actions`, `given`, and `control` if the model is steered. In training also `future`.
Batch = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class WorldModel:
    config: WorldConfig
    vae: VaeShape
    text_width: int
    action_width: int

    @property
    def shape(self) -> WanShape:
        model = self.config.model
        sizes = model.width, model.layers, model.heads, model.mlp_width
        return WanShape(*sizes, self.vae.channels, self.text_width, model.time_width)

    @property
    def frames(self) -> int:
        """Of a window's video."""
        return self.vae.frames(self.config.history + self.config.future)

    @property
    def ahead(self) -> int:
        """How many of them are predicted."""
        return self.config.future * self.vae.pace

    @property
    def encodes_controls(self) -> bool:
        return self.config.reads_annotations and self.config.control.encoder == "vae"

    def _networks(self) -> tuple[Conditions, Wan]:
        config, dtype = self.config, resolve_dtype(self.config.dtype)
        conditions = Conditions(config.model.width, config.model.context, self.vae, dtype)
        return conditions, Wan(self.shape, dtype, config.compute)

    def batch_shapes(self, rows: int) -> Batch:
        config, size = self.config, self.config.image_size
        latent = size // self.vae.side, size // self.vae.side, self.vae.channels
        shapes = {
            "history": ((config.history, *latent), jnp.float16),
            "future": ((config.future, *latent), jnp.float16),
            "text": ((config.text.tokens, self.text_width), jnp.float16),
            "actions": ((config.future, self.vae.pace * self.action_width), jnp.float32),
        }
        shapes |= {"control": ((self.frames, size, size, 3), jnp.uint8)} if config.reads_annotations else {}
        batch = {name: jax.ShapeDtypeStruct((rows, *shape), dtype) for name, (shape, dtype) in shapes.items()}
        return batch | {"given": Given(*[jax.ShapeDtypeStruct((rows,), bool)] * 4)}  # type: ignore[arg-type]

    def outline(self) -> Outline:
        config, batch = self.config, self.batch_shapes(self.config.batch_size)
        return Outline("world", config.steps, self, config.optimizer, config.compute.microbatches, batch, long=True)

    def init(self, key: PRNGKeyArray) -> tuple[Params, Params]:
        """There are weights for every condition, so that a run can start from one that had others."""
        (conditions, wan), keys = self._networks(), jax.random.split(key)
        batch = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), self.batch_shapes(1))
        control = jnp.zeros((1, self.frames, *[self.config.image_size] * 2, 3), jnp.uint8)
        control = jnp.hstack([batch["history"], batch["future"]]) if self.config.control.encoder == "vae" else control
        inputs = batch["history"], batch["text"], batch["actions"], control, batch["given"]
        own, first = conditions.init_with_output(keys[0], *inputs)
        params = {"conditions": first["params"], "wan": wan.init(keys[1], own[0], jnp.zeros(1), own[1])["params"]}
        return params, {"average": params} | ({"vae": blank_encoder(self.vae)} if self.encodes_controls else {})

    def count(self, batch: Batch) -> int:
        return len(batch["future"])

    def averaged(self, state: Params, params: Params, step: Array) -> Params:
        return state | {"average": followed(state["average"], params, step, self.config.average)}

    def loss(self, params: Params, state: Params, batch: Batch, key: PRNGKeyArray) -> tuple[Scalar, tuple[Params, Any]]:
        """The history is clean, and has no part in it."""
        keys, clean, chance = jax.random.split(key, 3), batch["future"].astype(jnp.float32), self.config.dropout
        draws = jax.random.uniform(keys[0], (5, len(clean)))
        chances = jnp.array([chance.history, chance.text, chance.actions, chance.control, chance.together])
        history, *others, together = draws >= chances[:, None]
        given = jax.tree.map(jnp.logical_and, batch["given"], Given(history, *(one & together for one in others)))
        if self.encodes_controls:
            vae = Vae(self.vae, lambda name, *_: state["vae"][name], convolution_dtype(self.config.dtype))
            batch = batch | {"control": vae.encode(split(batch["control"], BATCH, None, TENSOR))}
        times = flow.shifted(flow.draw_times(keys[1], len(clean)), self.config.shift)
        target = jax.random.normal(keys[2], clean.shape) - clean
        embedded = self.embedded(params, batch | {"given": given})
        errors = jnp.square(self.velocity(params, embedded, flow.advanced(clean, target, times), times) - target)
        return errors.mean(), (state, {})

    def embedded(self, params: Params, batch: Batch) -> Any:
        inputs = (batch.get(name) for name in ("history", "text", "actions", "control", "given"))
        return self._networks()[0].apply({"params": params["conditions"]}, *inputs)

    def velocity(self, params: Params, embedded: Embedded, noisy: Video, times: Times) -> Video:
        """f(x_t, t | history, text, actions, control), of the future's frames."""
        history, text, *added = embedded

        def network(x: Video) -> Any:
            inputs = jnp.hstack([history, x]), times, text, history.shape[1], *added
            return self._networks()[1].apply({"params": params["wan"]}, *inputs)

        if not (spread := self.config.model.change):
            return network(noisy)
        # The exact velocity if the future were the present plus Gaussian noise of that spread, and a correction to it.
        t, present = times[:, None, None, None, None], history[:, -1:]
        change, scale = noisy - (1 - t) * present, jax.lax.rsqrt(jnp.square((1 - t) * spread) + t**2)
        return (t - (1 - t) * spread**2) * scale**2 * change - present + spread * scale * network(scale * change)

    def sample(self, params: Params, batch: Batch) -> Video:
        """Each row's noise follows from its pair of numbers in `seed`."""
        given, sampling = batch["given"], self.config.sampling
        size = batch["actions"].shape[1], *batch["history"].shape[2:]
        keys = jax.vmap(lambda seed: jax.random.fold_in(jax.random.key(seed[0]), seed[1]))(batch["seed"])
        embedded = self.embedded(params, batch)
        bare = self.embedded(params, batch | {"given": Given(given.history, *[jnp.zeros_like(given.text)] * 3)})

        def guided(noisy: Video, times: Times) -> Video:
            velocity = self.velocity(params, embedded, noisy, times)
            if sampling.guidance == 1:
                return velocity
            return velocity + (sampling.guidance - 1) * (velocity - self.velocity(params, bare, noisy, times))

        noise = jax.vmap(lambda key: jax.random.normal(key, size))(keys)
        return flow.integrate(guided, noise, sampling.steps, self.config.shift)
