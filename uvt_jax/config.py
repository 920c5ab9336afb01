"""The VAE's settings. The defaults are those of UVT's released code; docs/config.md explains each."""

import dataclasses

from visuomotor.config import OptimizerConfig
from visuomotor.policy.config import ChunkConfig
from visuomotor.settings import bounded

_ADAM = OptimizerConfig(1e-3, warmup_fraction=0.0, final_fraction=0.01, weight_decay=0.0)


@dataclasses.dataclass(frozen=True)
class NetworkConfig:
    dim: int = bounded(32, ge=1, le=4096)
    hidden: int = bounded(256, ge=1, le=2**16)
    dynamics_weight: float = bounded(0.5, ge=0)
    kl_weight: float = bounded(0.01, ge=0)
    kl_warmup: int = bounded(2000, ge=1)


@dataclasses.dataclass(frozen=True)
class VaeConfig(ChunkConfig):
    system: str = "uvt_vae"
    steps: int = bounded(10_000, ge=0, le=10**9)
    batch_size: int = bounded(256, ge=2, le=2**16)
    eval_samples: int = bounded(4096, ge=1, le=100_000)
    optimizer: OptimizerConfig = _ADAM
    vae: NetworkConfig = NetworkConfig()
