"""RoboInter-World: a video model that an instruction, actions and a control video steer."""

from visuomotor.lazy import lazy_exports

__getattr__ = lazy_exports(
    train="robointer_jax.world.training",
    settings_of="robointer_jax.world.training",
    outlines="robointer_jax.world.training",
    evaluate="robointer_jax.world.evaluation",
    export_weights="robointer_jax.world.stored",
)
