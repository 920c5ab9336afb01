"""TERRA's policy on SmolVLM: four readout tokens, and a flow over the latent and the chunk. Video can pretrain it."""

from ml_collections import ConfigDict

from visuomotor import load_config


def get_config() -> ConfigDict:
    config = load_config("uvt/adapter")
    config.update(steps=30_000, batch_size=128, horizon=12)
    config.target.kind = "terra"
    config.head.update(kind="flow", width=576, layers=8)
    return config
