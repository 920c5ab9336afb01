"""TERRA (Ding, Shah and Tian, arXiv 2610.09509): transportable latent actions from video."""

from visuomotor.lazy import lazy_exports

__getattr__ = lazy_exports(
    train="terra_jax.training",
    evaluate="terra_jax.evaluation",
    load="terra_jax.inference",
    settings_of="terra_jax.training",
    outlines="terra_jax.training",
)
__all__ = ["evaluate", "load", "train"]
