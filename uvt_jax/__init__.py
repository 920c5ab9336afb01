"""UVT (Feng and Jain, arXiv 2608.03563): one target that fuses a chunk of actions with its latent action."""

from visuomotor.lazy import lazy_exports

__getattr__ = lazy_exports(
    init_vae="uvt_jax.vae",
    vae_loss="uvt_jax.vae",
    encode="uvt_jax.vae",
    decode="uvt_jax.vae",
    policy_loss="uvt_jax.vae",
    train="uvt_jax.training",
    settings_of="uvt_jax.training",
    outlines="uvt_jax.training",
    evaluate="uvt_jax.evaluation",
    load="uvt_jax.inference",
    label="uvt_jax.labelling",
)
__all__ = ["decode", "encode", "evaluate", "init_vae", "label", "load", "policy_loss", "train", "vae_loss"]
