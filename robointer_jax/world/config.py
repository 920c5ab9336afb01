"""A world model's settings. The defaults start from Wan 2.1's 1.3B model; docs/config.md explains each."""

import dataclasses
from typing import ClassVar, Literal

from robointer_jax.planner.config import AnnotatedConfig
from robointer_jax.settings import Perturbation
from visuomotor.config import ComputeConfig, DataConfig, OptimizerConfig, TrainConfig
from visuomotor.settings import bounded

CONDITIONS = ("text", "actions", "trace", "points")
_WAN = "Wan-AI/Wan2.1-T2V-1.3B-Diffusers"
_ADAM = OptimizerConfig(2e-5, warmup_fraction=0.01, final_fraction=0.1)


@dataclasses.dataclass(frozen=True)
class DenoiserConfig:
    pretrained: str = _WAN
    width: int = bounded(1536, ge=6)
    layers: int = bounded(30, ge=1)
    heads: int = bounded(12, ge=1)
    mlp_width: int = bounded(8960, ge=1)
    time_width: int = bounded(256, ge=2, multiple_of=2)
    context: int = bounded(512, ge=0, le=4096)
    change: float = bounded(0.0, ge=0)

    def __post_init__(self) -> None:
        if self.width % (2 * self.heads) or self.width < 6 * self.heads:
            raise ValueError(f"width ({self.width}) over heads ({self.heads}) must be even, and at least 6.")
        if self.change and self.pretrained:
            raise ValueError("A pretrained model gives the velocity itself. Set change to 0, or pretrained to ''.")


@dataclasses.dataclass(frozen=True)
class TextConfig:
    model: str = bounded(_WAN, min_length=1)
    tokens: int = bounded(64, ge=1, le=4096)


@dataclasses.dataclass(frozen=True)
class ControlConfig:
    encoder: Literal["vae", "patches"] = "patches"
    perturbation: Perturbation = Perturbation()  # noqa: RUF009


@dataclasses.dataclass(frozen=True)
class DropoutConfig:
    """The chance that a sample goes without each."""

    history: float = bounded(0.0, ge=0, lt=1)
    text: float = bounded(0.05, ge=0, lt=1)
    actions: float = bounded(0.3, ge=0, lt=1)
    control: float = bounded(0.1, ge=0, lt=1)
    points: float = bounded(0.3, ge=0, lt=1)
    ending: float = bounded(0.1, ge=0, lt=1)  # Of the control, from a random step on.
    together: float = bounded(0.05, ge=0, lt=1)  # Text, actions and control.


@dataclasses.dataclass(frozen=True)
class SamplingConfig:
    steps: int = bounded(30, ge=1, le=1000)
    guidance: float = bounded(1.0, ge=0, le=100)


@dataclasses.dataclass(frozen=True)
class EvalConfig:
    clips: int = bounded(64, ge=0, le=100_000)
    windows: int = bounded(2, ge=1, le=256)
    lpips: str = "timm/vgg16.tv_in1k"


@dataclasses.dataclass(frozen=True)
class WorldConfig(AnnotatedConfig):
    RESUMABLE: ClassVar[tuple[str, ...]] = (
        *TrainConfig.RESUMABLE,
        *("eval", "sampling", "annotations", "vae", "text.model", "model.pretrained"),
    )

    system: str = "world"
    steps: int = bounded(20_000, ge=0, le=10**9)
    checkpoint_every: int = bounded(1000, ge=1)
    data: DataConfig = dataclasses.field(default_factory=lambda: DataConfig(stride=1))
    optimizer: OptimizerConfig = _ADAM
    compute: ComputeConfig = ComputeConfig(remat=True, scan=True)  # noqa: RUF009
    model: DenoiserConfig = DenoiserConfig()
    vae: str = bounded(_WAN, min_length=1)
    text: TextConfig = TextConfig()
    control: ControlConfig = ControlConfig()
    dropout: DropoutConfig = DropoutConfig()
    sampling: SamplingConfig = SamplingConfig()
    eval: EvalConfig = EvalConfig()
    conditions: str = ",".join(CONDITIONS)
    image_size: int = bounded(320, ge=1, le=2048)
    history: int = bounded(4, ge=1, le=256)
    future: int = bounded(16, ge=1, le=1024)
    every: int = bounded(16, ge=1, le=10_000)
    shift: float = bounded(3.0, gt=0, le=100)
    average: float = bounded(0.999, ge=0, lt=1)

    def __post_init__(self) -> None:
        if unknown := sorted(self._named - {*CONDITIONS, "", "none"}):
            raise ValueError(f"There is no condition '{unknown[0]}'. Choose from: {', '.join(CONDITIONS)}; or none.")
        if self.sampling.guidance != 1 and not self.dropout.together:
            raise ValueError("sampling.guidance other than 1 needs some dropout.together.")

    @property
    def _named(self) -> set[str]:
        return set(map(str.strip, self.conditions.split(",")))

    def takes(self, condition: str) -> bool:
        return condition in self._named

    @property
    def reads_annotations(self) -> bool:
        return self.takes("trace") or self.takes("points")
