"""UniVLA's two-stage latent action model at its released size, on all of DINOv2's patches, for a pod."""

import dataclasses

from ml_collections import ConfigDict

from terra_jax.baselines.config import UnivlaConfig


def get_config() -> ConfigDict:
    config = ConfigDict(dataclasses.asdict(UnivlaConfig()))
    config.refine_steps = 2 * config.get_ref("steps")
    return config
