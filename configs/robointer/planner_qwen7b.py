"""RoboInter's planner on Qwen2.5-VL-7B, with every weight trained, for a pod."""

from ml_collections import ConfigDict

from visuomotor import load_config


def get_config() -> ConfigDict:
    config = load_config("robointer/planner_qwen3b")
    config.vlm.model = "Qwen/Qwen2.5-VL-7B-Instruct"
    config.mesh.fsdp = 32
    return config
