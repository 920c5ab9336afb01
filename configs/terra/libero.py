"""TERRA on one LIBERO suite, with init_from a run of terra/pretrain_policy. LoRA and its rate are UniVLA's."""

from ml_collections import ConfigDict

from visuomotor import load_config


def get_config() -> ConfigDict:
    config = load_config("terra/pretrain_policy")
    config.update(steps=30_000, batch_size=64)
    config.data.update(mixture="", max_clips=0, held_out_fraction=0.0)
    config.mesh.fsdp = 4
    config.backbone.update(tuning="lora", lora_rank=32, text_tokens=48)
    config.optimizer.update(learning_rate=3.5e-4, final_fraction=0.1)
    return config
