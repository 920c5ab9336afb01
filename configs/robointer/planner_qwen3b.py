"""RoboInter's planner on Qwen2.5-VL-3B, with every weight trained, for a pod."""

import dataclasses

from ml_collections import ConfigDict

from robointer_jax.planner.config import PlannerConfig


def get_config() -> ConfigDict:
    config = ConfigDict(dataclasses.asdict(PlannerConfig()))
    config.mesh.fsdp = 16
    return config
