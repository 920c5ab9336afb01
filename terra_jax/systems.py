"""The three tokenizers by their `system`: settings, model, and stages as shapes. Models need only JAX's own stack."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from terra_jax.baselines.config import LapaConfig, UnivlaConfig
from terra_jax.baselines.lapa import Lapa
from terra_jax.baselines.quantizer import Quantizer
from terra_jax.baselines.univla import Univla
from terra_jax.config import TerraConfig
from terra_jax.model import Terra
from terra_jax.tasks import Eat, Reconstruction
from visuomotor.errors import UserError
from visuomotor.nn.precision import resolve_dtype
from visuomotor.settings import validate
from visuomotor.train.outline import Outline

AnyConfig = TerraConfig | LapaConfig | UnivlaConfig
_CONFIGS: dict[str, type[AnyConfig]] = {"terra": TerraConfig, "lapa": LapaConfig, "univla": UnivlaConfig}


def read_config(values: Mapping[str, Any]) -> AnyConfig:
    if (system := values.get("system", "terra")) not in _CONFIGS:
        raise UserError(f"The config's `system` is {system!r}. The tokenizers are: {', '.join(_CONFIGS)}.")
    return validate(_CONFIGS[system], values)


def build_model(config: AnyConfig, channels: int) -> Any:
    """`channels` is the backbone's width."""
    common = config.features.grid**2, channels, resolve_dtype(config.dtype), config.compute
    if isinstance(config, TerraConfig):
        return Terra(config.model, *common)
    if isinstance(config, LapaConfig):
        return Lapa(config.model, Quantizer(config.codebook), *common)
    return Univla(config.model, Quantizer(config.codebook), *common)


def stage_outlines(config: AnyConfig, channels: int, sources: int, text_width: int = 0) -> list[Outline]:
    model, size = build_model(config, channels), config.batch_size
    clips = jax.ShapeDtypeStruct((size, config.FRAMES, model.cells, channels), jnp.float16)

    def outline(name: str, task: Any, optimizer: Any = config.optimizer, **more: Any) -> Outline:
        steps, microbatches = config.stages.get(name, 0), config.compute.microbatches
        return Outline(name, steps, task, optimizer, microbatches, {"features": clips} | more)

    if isinstance(config, LapaConfig):
        outlines = [outline("pretrain", model)]
    elif isinstance(config, UnivlaConfig):
        text = jax.ShapeDtypeStruct((size, config.text.tokens, text_width), jnp.float16)
        first, mask = dataclasses.replace(model, text_width=text_width), jax.ShapeDtypeStruct(text.shape[:2], bool)
        outlines = [outline("irrelevant", first, text=text, text_mask=mask), outline("task", model)]
    else:
        more = dict.fromkeys(("source", "episode"), jax.ShapeDtypeStruct((size,), jnp.int32))
        more |= {"augmented": clips} if config.needs_augmented_views else {}
        task = Eat(model, config.refine, sources, size) if config.refine.objective == "eat" else Reconstruction(model)
        optimizer = dataclasses.replace(config.optimizer, learning_rate=config.refine.learning_rate)
        outlines = [outline("pretrain", Reconstruction(model)), outline("refine", task, optimizer, **more)]
    return [one for one in outlines if one.name in config.stages]
