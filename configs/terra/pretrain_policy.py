"""TERRA's latent pretraining: OpenVLA-7B on a tenth of the paper's mixture. The paper gives no optimiser settings."""

from ml_collections import ConfigDict

from visuomotor import load_config


def get_config() -> ConfigDict:
    config = load_config("terra/policy")
    config.update(steps=32_000, batch_size=256)  # One pass.
    config.data.update(mixture="terra", max_clips=8_190_000)
    config.mesh.fsdp = 32
    config.observation.update(cameras="main", state=False, augmented=1.0)
    config.backbone.update(model="openvla/openvla-7b", tuning="full", image_size=224, centre_crop=True, text_tokens=96)
    config.head.update(width=1024, layers=8)
    config.optimizer.update(learning_rate=2e-5, final_fraction=1.0)  # OpenVLA's own.
    return config
