"""Policies: a backbone, a head and a target, trained, evaluated and served."""

from visuomotor.lazy import lazy_exports

__getattr__ = lazy_exports(
    train="visuomotor.policy.training",
    trained="visuomotor.policy.training",
    settings_of="visuomotor.policy.training",
    outlines="visuomotor.policy.training",
    evaluate="visuomotor.policy.evaluation",
    Network="visuomotor.policy.inference",
)
__all__ = ["evaluate", "train"]
