"""RoboInter's executor on Qwen2.5-VL-3B, with no plan and every weight trained, for a pod."""

import dataclasses

from ml_collections import ConfigDict

from robointer_jax.executor.config import ExecutorConfig


def get_config() -> ConfigDict:
    config = ConfigDict(dataclasses.asdict(ExecutorConfig()))
    config.mesh.fsdp = 16
    return config
