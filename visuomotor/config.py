"""The settings that every system shares. docs/config.md explains each."""

import dataclasses
from typing import ClassVar, Literal

from visuomotor.settings import bounded

GripperForm = Literal["open", "closed", "signed_open", "signed_closed", "relative", "thresholded"]


@dataclasses.dataclass(frozen=True)
class SourceChoices:
    """The keys of a source's record that can also be set for all sources at once."""

    camera: str = ""
    action: str = ""
    rate_hz: float = bounded(0.0, ge=0)
    pixels: Literal["", "raw", "preprocessed"] = ""


@dataclasses.dataclass(frozen=True)
class SourceConfig(SourceChoices):
    """A source's record: what its fields mean. A key left at its default is not set. docs/sources.md explains each."""

    like: str | None = None
    other_camera: str | None = None
    wrist_camera: str | None = None
    bgr_cameras: str | None = None
    translation: str | None = None
    rotation: str | None = None
    gripper: str | None = None
    motion: Literal["delta", "velocity", "absolute", "state", "unknown"] | None = None
    rotation_form: Literal["euler", "axis_angle", "quaternion"] | None = None
    gripper_form: GripperForm | None = None
    state: str | None = None
    text: str | None = None
    keep_if: str | None = None
    skip_first: int | None = bounded(None, ge=0, le=10**9)
    idle_below: float | None = bounded(None, ge=0)

    @property
    def has_layout(self) -> bool:
        """Whether the actions can be put in the standard convention."""
        return bool(self.translation or self.rotation or self.gripper)


@dataclasses.dataclass(frozen=True)
class DataConfig(SourceChoices):
    sources: dict[str, SourceConfig] = dataclasses.field(default_factory=dict)
    mixture: str = ""
    weights: dict[str, float] = dataclasses.field(default_factory=dict)
    balance: bool = True
    max_clips: int = bounded(0, ge=0, le=10**15)
    subset_seed: int = bounded(0, ge=0, lt=2**31)
    skip_damaged: bool = False
    stride: int = bounded(3, ge=1)
    stride_seconds: float = bounded(0.0, ge=0)
    held_out_fraction: float = bounded(0.05, ge=0, lt=1)
    fold: int = bounded(0, ge=0)

    def __post_init__(self) -> None:
        if negative := [name for name, weight in self.weights.items() if weight < 0]:
            raise ValueError(f"the weight of '{negative[0]}' is negative. Use 0 to leave a source out.")


@dataclasses.dataclass(frozen=True)
class DataOnly:
    """For a command that takes `data.*` settings and no others."""

    data: DataConfig = dataclasses.field(default_factory=DataConfig)


@dataclasses.dataclass(frozen=True)
class FeatureConfig:
    backbone: str = bounded("facebook/dinov2-with-registers-base", min_length=1)
    image_size: int = bounded(224, ge=1, le=2048)
    grid: int = bounded(4, ge=1)
    cached: bool = True
    augmented_views: int = bounded(2, ge=1, le=64)


@dataclasses.dataclass(frozen=True)
class OptimizerConfig:
    """AdamW with linear warm-up, cosine decay and gradient clipping."""

    learning_rate: float = bounded(2e-4, gt=0)
    warmup_fraction: float = bounded(0.03, ge=0, lt=1)
    final_fraction: float = bounded(0.05, ge=0, le=1)
    weight_decay: float = bounded(0.01, ge=0)
    clip_norm: float = bounded(1.0, gt=0)


@dataclasses.dataclass(frozen=True)
class MeshConfig:
    fsdp: int = bounded(1, ge=1)
    tensor: int = bounded(1, ge=1)


@dataclasses.dataclass(frozen=True)
class ComputeConfig:
    """How a step is computed. None of these changes its result by more than rounding."""

    microbatches: int = bounded(1, ge=1, le=2**16)
    remat: bool = False
    scan: bool = False
    attention: Literal["auto", "fused", "xla"] = "auto"


@dataclasses.dataclass(frozen=True)
class ProfileConfig:
    start: int = bounded(10, ge=1)
    steps: int = bounded(0, ge=0, le=1000)


@dataclasses.dataclass(frozen=True)
class WandbConfig:
    project: str = ""
    entity: str = ""


@dataclasses.dataclass(frozen=True)
class TrainConfig:
    # Keys that may differ when a run resumes. What a path or a dataset's name stands for is checked by content.
    RESUMABLE: ClassVar[tuple[str, ...]] = (
        "steps",
        "log_every",
        "checkpoint_every",
        "workers",
        "mesh",
        "compute",
        "profile",
        "wandb",
        "init_from",
        "data.sources",
        "data.weights",
    )

    system: str = ""
    seed: int = bounded(0, ge=0, lt=2**31)
    steps: int = bounded(65_000, ge=0, le=10**9)
    batch_size: int = bounded(64, ge=2, le=2**16)
    log_every: int = bounded(100, ge=1)
    checkpoint_every: int = bounded(5_000, ge=1)
    init_from: str = ""
    dtype: Literal["auto", "bfloat16", "float32"] = "auto"
    workers: int = bounded(0, ge=0, le=1024)
    data: DataConfig = dataclasses.field(default_factory=DataConfig)
    optimizer: OptimizerConfig = OptimizerConfig()
    mesh: MeshConfig = MeshConfig()
    compute: ComputeConfig = ComputeConfig()
    profile: ProfileConfig = ProfileConfig()
    wandb: WandbConfig = WandbConfig()
