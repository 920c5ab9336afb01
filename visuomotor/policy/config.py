"""A policy's settings. The defaults are UVT's on VLA-Adapter's head; docs/config.md explains each."""

import dataclasses
from typing import ClassVar, Literal, TypeVar

from visuomotor.config import FeatureConfig, OptimizerConfig, TrainConfig
from visuomotor.settings import bounded

Config = TypeVar("Config", bound=TrainConfig)

FEATURES = "features"  # In place of a VLM's name: a small transformer over DINOv2 features.
_FINE_TUNING = OptimizerConfig(learning_rate=1e-4)


@dataclasses.dataclass(frozen=True)
class ChunkConfig(TrainConfig):
    """For any model of the chunk of actions that begins at each step."""

    RESUMABLE: ClassVar[tuple[str, ...]] = (*TrainConfig.RESUMABLE, "tokenizer", "eval_samples")

    horizon: int = bounded(8, ge=1, le=1024)
    tokenizer: str = ""
    eval_samples: int = bounded(512, ge=1, le=100_000)


@dataclasses.dataclass(frozen=True)
class ObservationConfig:
    cameras: str = bounded("main,wrist", min_length=1)
    state: bool = True
    augmented: float = bounded(0.0, ge=0, le=1)


@dataclasses.dataclass(frozen=True)
class BackboneConfig:
    model: str = bounded("HuggingFaceTB/SmolVLM-256M-Instruct", min_length=1)
    queries: int = bounded(64, ge=0, le=1024)
    tuning: Literal["frozen", "lora", "full"] = "lora"
    lora_rank: int = bounded(64, ge=1, le=4096)
    tune_vision: bool = True
    image_size: int = bounded(512, ge=1, le=2048)
    centre_crop: bool = False
    text_tokens: int = bounded(48, ge=1, le=4096)
    width: int = bounded(128, ge=1)
    layers: int = bounded(2, ge=1)
    heads: int = bounded(4, ge=1)

    def __post_init__(self) -> None:
        if self.width % self.heads:
            raise ValueError(f"width ({self.width}) must be a multiple of heads ({self.heads}).")


@dataclasses.dataclass(frozen=True)
class HeadConfig:
    kind: Literal["regression", "flow"] = "regression"
    width: int = bounded(576, ge=2)
    layers: int = bounded(24, ge=1)
    heads: int = bounded(8, ge=1)
    flow_steps: int = bounded(10, ge=1, le=1000)

    def __post_init__(self) -> None:
        if self.width % (step := 2 * (self.heads if self.kind == "regression" else 1)):
            raise ValueError(f"width ({self.width}) must be a multiple of {step}.")


@dataclasses.dataclass(frozen=True)
class TargetConfig:
    kind: str = "uvt"
    latent_weight: float = bounded(1.0, ge=0)
    decoded_weight: float = bounded(0.5, ge=0)
    norm: Literal["l2", "l1"] = "l2"
    vae: str = ""
    vae_steps: int = bounded(10_000, ge=1, le=10**9)


@dataclasses.dataclass(frozen=True)
class PolicyConfig(ChunkConfig):
    RESUMABLE: ClassVar[tuple[str, ...]] = (*ChunkConfig.RESUMABLE, "target.vae", "backbone.model", "features.backbone")

    system: str = "policy"
    steps: int = bounded(100_000, ge=0, le=10**9)
    batch_size: int = bounded(16, ge=2, le=2**16)
    average: float = bounded(0.0, ge=0, lt=1)
    optimizer: OptimizerConfig = _FINE_TUNING
    observation: ObservationConfig = ObservationConfig()
    backbone: BackboneConfig = BackboneConfig()
    head: HeadConfig = HeadConfig()
    target: TargetConfig = TargetConfig()
    features: FeatureConfig = dataclasses.field(default_factory=FeatureConfig)

    def __post_init__(self) -> None:
        if not self.backbone.queries and self.target.kind.startswith("aux_"):
            raise ValueError("An auxiliary head reads the query tokens. Set backbone.queries to 1 or more.")


def without_recomputing(config: Config) -> Config:
    """For inference. A scan would stack, and so copy, all the weights in every call."""
    return dataclasses.replace(config, compute=dataclasses.replace(config.compute, scan=False, remat=False))


@dataclasses.dataclass(frozen=True)
class Sizes:
    """What the data and the frozen models decide."""

    horizon: int
    action: int
    state: int
    cameras: int
    frame: tuple[int, ...]  # Of one camera's pixels or features.
    text: int
    label: tuple[int, ...] = ()
    entries: int = 0  # Of the labels' codebook.
    decoder: int = 0  # The width of a network that turns them into actions.
    glimpse: tuple[int, ...] = ()  # Of what an executor is shown of the future.
