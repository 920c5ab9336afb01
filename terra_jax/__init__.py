"""TERRA (Ding, Shah and Tian, arXiv 2610.09509): transportable latent actions from video, and its baselines."""

from visuomotor.lazy import lazy_exports

__getattr__ = lazy_exports(
    train="terra_jax.training",
    trained="terra_jax.training",
    evaluate="terra_jax.evaluation",
    compare="terra_jax.evaluation",
    load="terra_jax.inference",
    export_weights="terra_jax.inference",
    label="terra_jax.labelling",
    built_labels="terra_jax.labelling",
    import_univla="terra_jax.baselines.univla_import",
    reproduce="terra_jax.reproduction",
    settings_of="terra_jax.training",
    outlines="terra_jax.training",
)
__all__ = ["compare", "evaluate", "import_univla", "label", "load", "reproduce", "train"]
