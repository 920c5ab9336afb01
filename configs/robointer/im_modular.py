"""RoboInter's executor that sees a separate `planner`'s plan drawn on an extra image."""

from ml_collections import ConfigDict

from visuomotor import load_config


def get_config() -> ConfigDict:
    return load_config("robointer/vanilla", {"form": "im_modular"})
