"""RoboInter's executor that starts from a `planner`'s weights and writes no plan."""

from ml_collections import ConfigDict

from visuomotor import load_config


def get_config() -> ConfigDict:
    return load_config("robointer/vanilla", {"form": "ic_e2e"})
