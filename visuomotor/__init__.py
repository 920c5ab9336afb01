"""What the robot-learning systems share: data, backbones, the trainer and reports."""

from visuomotor.errors import UserError
from visuomotor.lazy import lazy_exports

__getattr__ = lazy_exports(
    open_dataset="visuomotor.data.opening",
    write_rlds="visuomotor.data.formats.rlds_writer",
    clip_batches="visuomotor.data.loader",
    load_policy="visuomotor.policy.inference",
    rollout="visuomotor.sim.evaluation",
    load_config="visuomotor.presets",
    sample_path="visuomotor.commands",
    task_config="visuomotor.own_task",
    train_task="visuomotor.own_task",
    load_weights="visuomotor.own_task",
)
__all__ = ["UserError", "clip_batches", "load_config", "load_policy", "open_dataset", "rollout", "write_rlds"]
__all__ += ["load_weights", "sample_path", "task_config", "train_task"]
