"""The paper's sizes and its 65k + 15k schedule, for an accelerator."""

import dataclasses

from ml_collections import ConfigDict

from terra_jax.config import TerraConfig


def get_config() -> ConfigDict:
    # The paper's values are the dataclass's defaults, so that a host with only JAX can build the same model.
    return ConfigDict(dataclasses.asdict(TerraConfig()))
