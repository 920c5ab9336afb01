"""Every step of the job in under a minute, on a tiny random backbone: checks data and settings, with no download."""

from ml_collections import ConfigDict

from visuomotor import load_config


def get_config() -> ConfigDict:
    config = load_config("terra/small")
    config.steps = 20
    config.refine_steps = 10
    config.batch_size = 8
    config.log_every = 1
    config.checkpoint_every = 10
    config.calibration_clips = 64
    config.eval_clips = 256
    config.features.update(backbone="random", image_size=56)
    config.model.update(width=32, heads=2, tokenizer_layers=1, decoder_layers=1)
    config.refine.update(descriptor_dim=32, mmd_dim=16)
    return config
