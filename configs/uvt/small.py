"""UVT on a small transformer over cached DINOv2-small features: minutes on two cores."""

from ml_collections import ConfigDict

from visuomotor import load_config


def get_config() -> ConfigDict:
    config = load_config("uvt/adapter")
    config.update(steps=2000, batch_size=32, log_every=20, checkpoint_every=1000)
    config.data.held_out_fraction = 0.1
    config.compute.update(scan=False, remat=False)
    config.observation.augmented = 0.0
    config.features.update(backbone="facebook/dinov2-small", image_size=112, augmented_views=1)
    config.backbone.update(model="features", width=64, layers=2, heads=4, queries=4)
    config.head.update(width=64, layers=2, heads=4)
    config.target.vae_steps = 3000
    config.optimizer.learning_rate = 2e-3
    return config
