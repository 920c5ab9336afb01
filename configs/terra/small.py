"""DINOv2-small at 112 px and a small tokenizer: minutes on two cores."""

from ml_collections import ConfigDict

from visuomotor import load_config


def get_config() -> ConfigDict:
    config = load_config("terra/paper")
    config.steps = 1500
    config.refine_steps = 500
    config.batch_size = 32
    config.log_every = 20
    config.checkpoint_every = 500
    config.calibration_clips = 2048
    config.data.held_out_fraction = 0.25
    config.features.update(backbone="facebook/dinov2-small", image_size=112, augmented_views=1)
    config.model.update(width=128, heads=4, tokenizer_layers=2, decoder_layers=2)
    config.optimizer.learning_rate = 1e-3
    config.refine.learning_rate = 2e-3
    return config
