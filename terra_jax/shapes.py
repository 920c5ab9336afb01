"""TERRA's stages as tasks and shapes. Only JAX, Flax and Optax are needed here."""

import dataclasses

import jax
import jax.numpy as jnp

from terra_jax.config import FRAMES, TerraConfig
from terra_jax.model import Terra
from terra_jax.tasks import Eat, Reconstruction
from visuomotor.nn.precision import resolve_dtype
from visuomotor.train.outline import Outline


def build_model(config: TerraConfig, channels: int) -> Terra:
    return Terra(config.model, config.features.grid**2, channels, resolve_dtype(config.dtype), config.compute)


def stage_outlines(config: TerraConfig, channels: int, sources: int) -> list[Outline]:
    """`channels` is the backbone's width."""
    model, size, microbatches = build_model(config, channels), config.batch_size, config.compute.microbatches
    clips = jax.ShapeDtypeStruct((size, FRAMES, model.cells, channels), jnp.float16)
    pretrain = Outline(
        "pretrain", config.steps, Reconstruction(model), config.optimizer, microbatches, {"features": clips}
    )
    if not config.refine_steps:
        return [pretrain]
    batch = pretrain.batch | dict.fromkeys(("source", "episode"), jax.ShapeDtypeStruct((size,), jnp.int32))
    batch |= {"augmented": clips} if config.needs_augmented_views else {}
    task = Eat(model, config.refine, sources, size) if config.refine.objective == "eat" else pretrain.task
    optimizer = dataclasses.replace(config.optimizer, learning_rate=config.refine.learning_rate)
    return [pretrain, Outline("refine", config.refine_steps, task, optimizer, microbatches, batch)]
