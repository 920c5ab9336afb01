"""TERRA's policy on a small transformer over cached DINOv2-small features: minutes on two cores."""

from ml_collections import ConfigDict

from visuomotor import load_config


def get_config() -> ConfigDict:
    config = load_config("uvt/small")
    config.update(steps=3000, horizon=12)
    config.target.kind = "terra"
    config.head.kind = "flow"
    return config
