"""RoboInter-World from Wan 2.1's 1.3B model: 4 latent frames of history and 16 of future, for a pod."""

import dataclasses

from ml_collections import ConfigDict

from robointer_jax.world.config import WorldConfig


def get_config() -> ConfigDict:
    config = ConfigDict(dataclasses.asdict(WorldConfig()))
    config.mesh.fsdp = 16
    return config
