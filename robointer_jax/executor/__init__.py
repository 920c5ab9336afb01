"""The executor: a policy that acts on a VLM's states, and on a planner's plan."""

from visuomotor.lazy import lazy_exports

__getattr__ = lazy_exports(
    train="robointer_jax.executor.training",
    settings_of="robointer_jax.executor.training",
    outlines="robointer_jax.executor.training",
    evaluate="robointer_jax.executor.evaluation",
    Network="robointer_jax.executor.inference",
)
