"""world/1_3b from Wan 2.1's 14B model, with its controls through the VAE and each video split over four chips."""

from ml_collections import ConfigDict

from visuomotor import load_config


def get_config() -> ConfigDict:
    config, wan = load_config("world/1_3b"), "Wan-AI/Wan2.1-T2V-14B-Diffusers"
    config.model.update(pretrained=wan, width=5120, layers=40, heads=40, mlp_width=13824)
    config.vae = config.text.model = wan
    config.control.encoder = "vae"
    config.mesh.tensor = 4
    config.optimizer.learning_rate = 1e-5
    return config
