"""UVT under VLA-Adapter's regression head, on SmolVLM with LoRA, for an accelerator."""

import dataclasses

from ml_collections import ConfigDict

from visuomotor.policy.config import PolicyConfig


def get_config() -> ConfigDict:
    config = ConfigDict(dataclasses.asdict(PolicyConfig()))
    config.observation.augmented = 0.5
    config.compute.update(scan=True, remat=True)
    return config
