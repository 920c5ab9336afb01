"""UVT under pi0.5's flow expert, on SmolVLM with every weight trained, for an accelerator."""

from ml_collections import ConfigDict

from visuomotor import load_config


def get_config() -> ConfigDict:
    config = load_config("uvt/adapter")
    config.update(steps=30_000, batch_size=256, horizon=10)
    config.backbone.update(tuning="full", queries=0)
    config.head.update(kind="flow", width=288, layers=30)  # Half the decoder's width, as in pi0.5.
    config.optimizer.update(learning_rate=5e-5, warmup_fraction=1 / 3, final_fraction=1.0)
    return config
