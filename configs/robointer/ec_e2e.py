"""RoboInter's executor that starts from a `planner`'s weights, writes its plan, and acts on it."""

from ml_collections import ConfigDict

from visuomotor import load_config


def get_config() -> ConfigDict:
    return load_config("robointer/vanilla", {"form": "ec_e2e"})
