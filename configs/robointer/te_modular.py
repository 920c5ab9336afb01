"""RoboInter's executor that reads a separate `planner`'s plan as text."""

from ml_collections import ConfigDict

from visuomotor import load_config


def get_config() -> ConfigDict:
    return load_config("robointer/vanilla", {"form": "te_modular"})
