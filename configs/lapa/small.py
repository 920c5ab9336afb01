"""The LAPA-style tokenizer at the size and number of updates of terra/small, and on its features."""

from ml_collections import ConfigDict

from visuomotor import load_config


def get_config() -> ConfigDict:
    config, terra = load_config("lapa/paper"), load_config("terra/small")
    for key in ("batch_size", "log_every", "checkpoint_every", "data", "features", "optimizer"):
        config[key] = terra[key]
    config.model.update({key: terra.model[key] for key in config.model})
    config.data.stride = 12
    config.steps = 2000
    config.optimizer.learning_rate = 2e-3
    return config
