"""UniVLA's two stages at the size and number of updates of terra/small, on all 64 patches and with T5-small."""

from ml_collections import ConfigDict

from visuomotor import load_config


def get_config() -> ConfigDict:
    config, lapa = load_config("univla/paper"), load_config("lapa/small")
    for key in ("batch_size", "log_every", "checkpoint_every", "data", "features", "optimizer"):
        config[key] = lapa[key]
    config.model.update(lapa.model, residual=True)
    config.features.grid = 8
    config.text.update(backbone="google-t5/t5-small", tokens=16)
    config.steps = 667
    return config
