"""A planner on SmolVLM-256M with its tower frozen: under an hour on two cores."""

from ml_collections import ConfigDict

from visuomotor import load_config


def get_config() -> ConfigDict:
    config = load_config("robointer/planner_qwen3b")
    config.update(steps=800, batch_size=4, log_every=10, checkpoint_every=400, every=2, eval_samples=256)
    config.data.held_out_fraction = 0.15
    config.mesh.fsdp = 1
    config.compute.update(scan=False, remat=False)
    config.vlm.update(model="HuggingFaceTB/SmolVLM-256M-Instruct", tune_vision=False, image_size=256, answer_tokens=160)
    config.plan.update(fields="subtask,skill,gripper_box,object_box,affordance_box,trace", units=100)
    config.optimizer.update(learning_rate=2e-4, final_fraction=0.02)
    return config
