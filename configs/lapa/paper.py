"""The LAPA-style baseline of TERRA's paper: 4 codes of 8 entries by NSVQ, at LAPA's sizes, for an accelerator."""

import dataclasses

from ml_collections import ConfigDict

from terra_jax.baselines.config import LapaConfig


def get_config() -> ConfigDict:
    return ConfigDict(dataclasses.asdict(LapaConfig()))
