"""robointer/te_modular on a frozen SmolVLM's cached states."""

from ml_collections import ConfigDict

from visuomotor import load_config


def get_config() -> ConfigDict:
    return load_config("robointer/vanilla_small", {"form": "te_modular"})
