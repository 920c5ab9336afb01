"""RoboInter's planner on LLaVA-OneVision-7B, with every weight trained, for a pod."""

from ml_collections import ConfigDict

from visuomotor import load_config


def get_config() -> ConfigDict:
    config = load_config("robointer/planner_qwen3b")
    config.vlm.model = "llava-hf/llava-onevision-qwen2-7b-ov-hf"
    config.vlm.max_tokens = 8192  # Eight frames take 5,840.
    config.mesh.fsdp = 32
    return config
