"""The planner: a VLM that is fine-tuned to answer RoboInter-VQA and to write plans."""

from visuomotor.lazy import lazy_exports

__getattr__ = lazy_exports(
    train="robointer_jax.planner.training",
    settings_of="robointer_jax.planner.training",
    outlines="robointer_jax.planner.training",
    evaluate="robointer_jax.planner.evaluation",
    export_weights="robointer_jax.planner.model",
)
