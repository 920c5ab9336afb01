"""UVT on VLA-Adapter, for one LIBERO suite: the paper's 100,000 steps with the released code's settings."""

from ml_collections import ConfigDict

from visuomotor import load_config


def get_config() -> ConfigDict:
    config = load_config("uvt/adapter")
    config.data.held_out_fraction = 0.0
    config.observation.augmented = 1.0
    config.backbone.model = "Stanford-ILIAD/prism-qwen25-extra-dinosiglip-224px-0_5b"
    config.backbone.update(image_size=224, centre_crop=True, text_tokens=72)
    config.head.width = 896
    config.target.vae_steps = 50_000  # About the released code's 200 passes.
    config.optimizer.update(warmup_fraction=0.0, final_fraction=1.0)
    return config
