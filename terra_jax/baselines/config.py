"""The baselines' settings. The defaults are those of their `paper` presets; docs/config.md explains each."""

import dataclasses
from typing import ClassVar, Literal

from terra_jax.config import NetworkConfig, TokenizerConfig
from visuomotor.config import DataConfig, FeatureConfig, OptimizerConfig
from visuomotor.settings import bounded

FRAMES = 2
CODES = 4
_CONSTANT_RATE = OptimizerConfig(1e-4, warmup_fraction=0, final_fraction=1)


@dataclasses.dataclass(frozen=True)
class CodebookConfig:
    method: Literal["vq", "nsvq", "fsq"] = "vq"
    entries: int = bounded(16, ge=2, le=2**16)
    dim: int = bounded(128, ge=1)
    revive: bool = True


@dataclasses.dataclass(frozen=True)
class LapaConfig(TokenizerConfig):
    FRAMES: ClassVar[int] = FRAMES

    system: str = "lapa"
    data: DataConfig = dataclasses.field(default_factory=lambda: DataConfig(stride=12, stride_seconds=0.6))
    optimizer: OptimizerConfig = _CONSTANT_RATE
    model: NetworkConfig = dataclasses.field(default_factory=lambda: NetworkConfig(1024, 16, 8, 8))
    codebook: CodebookConfig = CodebookConfig("nsvq", 8, 32)

    def __post_init__(self) -> None:
        if self.features.grid % 2:
            raise ValueError(f"features.grid is {self.features.grid}. Make it even: each quadrant gives one code.")


@dataclasses.dataclass(frozen=True)
class UnivlaNetworkConfig(NetworkConfig):
    residual: bool = False


@dataclasses.dataclass(frozen=True)
class TextConfig:
    backbone: str = bounded("google-t5/t5-base", min_length=1)
    tokens: int = bounded(48, ge=2, le=512)


@dataclasses.dataclass(frozen=True)
class UnivlaConfig(TokenizerConfig):
    FRAMES: ClassVar[int] = FRAMES
    RESUMABLE: ClassVar[tuple[str, ...]] = (*TokenizerConfig.RESUMABLE, "refine_steps", "text.backbone")

    system: str = "univla"
    steps: int = bounded(100_000, ge=0, le=10**9)
    refine_steps: int = bounded(200_000, ge=1, le=10**9)
    batch_size: int = bounded(512, ge=2, le=2**16)
    data: DataConfig = dataclasses.field(default_factory=lambda: DataConfig(stride=12, stride_seconds=1.0))
    optimizer: OptimizerConfig = dataclasses.field(
        default_factory=lambda: dataclasses.replace(_CONSTANT_RATE, clip_norm=0.1)
    )
    features: FeatureConfig = dataclasses.field(default_factory=lambda: FeatureConfig(grid=16, cached=False))
    model: UnivlaNetworkConfig = UnivlaNetworkConfig(768, 12, 12, 12)
    codebook: CodebookConfig = CodebookConfig()
    text: TextConfig = TextConfig()

    def __post_init__(self) -> None:
        if not self.steps and not self.init_from:
            raise ValueError("Stage 2 needs a first stage: raise steps from 0, or name a run in init_from.")

    @property
    def stages(self) -> dict[str, int]:
        return ({"irrelevant": self.steps} if self.steps else {}) | {"task": self.refine_steps}
