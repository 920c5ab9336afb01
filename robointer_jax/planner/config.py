"""The planner's settings. The defaults are the paper's; docs/config.md explains each."""

import dataclasses
from typing import ClassVar, Literal

from visuomotor.config import ComputeConfig, DataConfig, OptimizerConfig, TrainConfig
from visuomotor.settings import bounded, stated

FIELDS = (
    "subtask",
    "skill",
    "gripper_box",
    "object_box",
    "placement",
    "affordance_box",
    "contact_points",
    "grasp_pose",
    "trace",
)
# An evaluation may change these.
MOVABLE = ("annotations.frames", "annotations.masks", "annotations.idle", "annotations.validation")
_READ = ("camera", "skip_damaged", "held_out_fraction")  # Of the settings under `data`.


@dataclasses.dataclass(frozen=True)
class PlanConfig:
    fields: str = "subtask,skill,gripper_box,object_box,contact_points,grasp_pose,trace"
    units: int = bounded(1000, ge=10, le=10_000)

    def __post_init__(self) -> None:
        if unknown := [name for name in map(str.strip, self.fields.split(",")) if name not in FIELDS]:
            raise ValueError(f"a plan has no field '{unknown[0]}'. Choose from: {', '.join(FIELDS)}.")

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(name for name in FIELDS if name in map(str.strip, self.fields.split(",")))


@dataclasses.dataclass(frozen=True)
class AnnotationConfig:
    """What `open_annotations` may need besides a path."""

    frames: str = ""
    masks: str = ""
    idle: str = ""
    validation: str = ""


@dataclasses.dataclass(frozen=True)
class AnnotatedConfig(TrainConfig):
    """Of a model that trains on episodes, and may use their annotations."""

    annotations: AnnotationConfig = AnnotationConfig()

    @property
    def needs_annotations(self) -> bool:
        return False

    @property
    def reads_annotations(self) -> bool:
        return self.needs_annotations


@dataclasses.dataclass(frozen=True)
class VlmConfig:
    model: str = bounded("Qwen/Qwen2.5-VL-3B-Instruct", min_length=1)
    tuning: Literal["frozen", "lora", "full"] = "full"
    lora_rank: int = bounded(64, ge=1, le=4096)
    tune_vision: bool = True
    image_size: int = bounded(0, ge=0, le=8192)
    max_tokens: int = bounded(4096, ge=32, le=2**17)
    answer_tokens: int = bounded(384, ge=1, le=8192)


@dataclasses.dataclass(frozen=True)
class PlannerConfig(TrainConfig):
    RESUMABLE: ClassVar[tuple[str, ...]] = (
        *TrainConfig.RESUMABLE,
        *("eval_samples", "annotations", "vlm.model", "vlm.max_tokens", "vlm.answer_tokens"),
    )

    system: str = "planner"
    steps: int = bounded(18_000, ge=0, le=10**9)
    batch_size: int = bounded(128, ge=2, le=2**16)
    checkpoint_every: int = bounded(1000, ge=1)
    optimizer: OptimizerConfig = OptimizerConfig(3e-6, final_fraction=0.0, weight_decay=0.0)  # noqa: RUF009
    compute: ComputeConfig = ComputeConfig(remat=True, scan=True)  # noqa: RUF009
    vlm: VlmConfig = VlmConfig()
    plan: PlanConfig = PlanConfig()
    annotations: AnnotationConfig = AnnotationConfig()
    every: int = bounded(10, ge=1, le=10_000)
    form: Literal["auto", "origin", "llava", "smart_resize"] = "auto"
    eval_samples: int = bounded(512, ge=0, le=100_000)

    def __post_init__(self) -> None:
        if self.vlm.tuning == "frozen":
            raise ValueError("A frozen planner learns nothing. Set vlm.tuning to lora or full.")
        given = {key for key, value in stated(self.data, DataConfig).items() if value != {}}
        if unread := sorted(given - set(_READ)):
            raise ValueError(f"A planner does not read data.{unread[0]}. It takes: {', '.join(_READ)}.")
