"""UVT on pi0.5, with the settings of openpi's pi05_libero: all four suites together, and no state."""

from ml_collections import ConfigDict

from visuomotor import load_config


def get_config() -> ConfigDict:
    config = load_config("uvt/flow")
    config.average = 0.999
    config.data.held_out_fraction = 0.0
    config.mesh.fsdp = 8
    config.observation.update(state=False, augmented=1.0)
    config.backbone.update(model="lerobot/pi05_base", image_size=224)
    config.head.update(width=1024, layers=18)
    config.target.vae_steps = 200_000  # About the released code's 200 passes.
    config.optimizer.weight_decay = 0.0
    return config
