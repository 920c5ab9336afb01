"""Our recipe for two cores: EAT from the start on whitened features, with reversed clips and a contrastive term."""

from ml_collections import ConfigDict

from visuomotor import load_config


def get_config() -> ConfigDict:
    config = load_config("terra/small")
    config.steps = 0
    config.refine_steps = 2000
    config.model.update(width=64, decoder_layers=1, whitened_channels=48, token_per_cell=True)
    config.refine.update(relation_weight=0.0, distribution_weight=0.0, invariance_weight=0.0)
    config.refine.update(contrast_weight=1.0, jitter=2, reverse=True, learning_rate=2e-3)
    return config
