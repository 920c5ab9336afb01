"""UVT's VAE, as in the released code. It needs a `tokenizer`."""

import dataclasses

from ml_collections import ConfigDict

from uvt_jax.config import VaeConfig


def get_config() -> ConfigDict:
    return ConfigDict(dataclasses.asdict(VaeConfig()))
