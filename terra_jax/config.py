"""TERRA's settings. The defaults are the paper's, and ours where it is silent; docs/config.md explains each."""

import dataclasses
from typing import ClassVar, Literal

from visuomotor.config import FeatureConfig, TrainConfig
from visuomotor.settings import bounded

FRAMES = 5
INCREMENTS = FRAMES - 1
EVALUATION_KEYS = ("eval_clips", "distractor_clips", "distractor_video")


@dataclasses.dataclass(frozen=True)
class NetworkConfig:
    width: int = bounded(768, ge=1)
    heads: int = bounded(12, ge=1)
    tokenizer_layers: int = bounded(6, ge=1)
    decoder_layers: int = bounded(6, ge=1)

    def __post_init__(self) -> None:
        if self.width % self.heads:
            raise ValueError(f"width ({self.width}) must be a multiple of heads ({self.heads}).")


@dataclasses.dataclass(frozen=True)
class ModelConfig(NetworkConfig):
    latent_tokens: int = bounded(4, ge=1)
    latent_dim: int = bounded(64, ge=1)
    modes: int = bounded(2, ge=1, le=INCREMENTS)
    whitened_channels: int = bounded(0, ge=0)
    token_per_cell: bool = False


@dataclasses.dataclass(frozen=True)
class RefineConfig:
    objective: Literal["eat", "reconstruction"] = "eat"
    learning_rate: float = bounded(1e-4, gt=0)
    effect_weight: float = bounded(1.0, ge=0)
    relation_weight: float = bounded(0.5, ge=0)
    distribution_weight: float = bounded(1.0, ge=0)
    invariance_weight: float = bounded(1.0, ge=0)
    contrast_weight: float = bounded(0.0, ge=0)
    jitter: int = bounded(0, ge=0, le=1000)
    reverse: bool = False
    ema_decay: float = bounded(0.99, ge=0, le=1)
    queue_batches: int = bounded(16, ge=1)
    descriptor_dim: int = bounded(512, ge=1)
    mmd_dim: int = bounded(128, ge=1)


@dataclasses.dataclass(frozen=True)
class TokenizerConfig(TrainConfig):
    """What TERRA shares with its baselines."""

    FRAMES: ClassVar[int] = FRAMES
    RESUMABLE: ClassVar[tuple[str, ...]] = (*TrainConfig.RESUMABLE, "features.backbone", *EVALUATION_KEYS)

    eval_clips: int = bounded(3000, ge=16, le=10_000)
    distractor_clips: int = bounded(256, ge=0, le=10_000)
    distractor_video: str = ""
    features: FeatureConfig = dataclasses.field(default_factory=FeatureConfig)

    @property
    def stages(self) -> dict[str, int]:
        """Each stage's updates, in order."""
        return {"pretrain": self.steps}

    @property
    def needs_augmented_views(self) -> bool:
        return False


@dataclasses.dataclass(frozen=True)
class TerraConfig(TokenizerConfig):
    RESUMABLE: ClassVar[tuple[str, ...]] = (*TokenizerConfig.RESUMABLE, "refine_steps")

    system: str = "terra"
    refine_steps: int = bounded(15_000, ge=0, le=10**9)
    calibration_clips: int = bounded(4096, ge=2, le=2**20)
    model: ModelConfig = ModelConfig()
    refine: RefineConfig = RefineConfig()

    @property
    def stages(self) -> dict[str, int]:
        return super().stages | ({"refine": self.refine_steps} if self.refine_steps else {})

    @property
    def needs_augmented_views(self) -> bool:
        compares_views = self.refine.invariance_weight > 0 or self.refine.contrast_weight > 0
        return self.refine_steps > 0 and self.refine.objective == "eat" and compares_views
