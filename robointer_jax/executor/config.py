"""An executor's settings. The defaults are the paper's; docs/config.md explains each."""

import dataclasses
from typing import ClassVar, Literal

from robointer_jax.planner.config import AnnotatedConfig, PlanConfig, VlmConfig
from visuomotor.config import ComputeConfig, OptimizerConfig, TrainConfig
from visuomotor.policy.config import ObservationConfig
from visuomotor.settings import bounded

VANILLA, IC_E2E, EC_E2E, TE_MODULAR, IM_MODULAR = FORMS = ("vanilla", "ic_e2e", "ec_e2e", "te_modular", "im_modular")
PREDICTION, TRACE, TRUTH = "prediction", "trace", "truth"
_ADAM = OptimizerConfig(5e-5, warmup_fraction=0.0, final_fraction=1.0, weight_decay=0.0)


@dataclasses.dataclass(frozen=True)
class HeadConfig:
    """The Q-Former and the DiT."""

    layer: int = bounded(0, ge=0)
    queries: int = bounded(64, ge=1, le=1024)
    query_heads: int = bounded(8, ge=1)
    width: int = bounded(768, ge=2)
    layers: int = bounded(12, ge=1)
    heads: int = bounded(12, ge=1)
    predicts: Literal["noise", "actions"] = "noise"
    draws: int = bounded(4, ge=1, le=64)
    dropout: float = bounded(0.1, ge=0, lt=1)
    guidance: float = bounded(1.5, ge=0)
    sampling_steps: int = bounded(10, ge=1, le=100)

    def __post_init__(self) -> None:
        if any(self.width % count for count in (2, self.heads, self.query_heads)):
            raise ValueError(f"width ({self.width}) must be even, and a multiple of heads and of query_heads.")
        if self.guidance != 1 and not self.dropout:
            raise ValueError("guidance other than 1 needs some dropout.")


@dataclasses.dataclass(frozen=True)
class ForesightConfig:
    """What the Q-Former is shown of the future, besides the VLM's states."""

    world: str = ""
    steered: bool = True
    shows: Literal["prediction", "trace", "truth"] = "prediction"
    patch: int = bounded(2, ge=1)

    def __post_init__(self) -> None:
        if self.shows != PREDICTION and bool(self.world) == (self.shows == TRACE):
            raise ValueError(f"shows={self.shows} {'takes no' if self.world else 'needs a'} world.")

    @property
    def is_on(self) -> bool:
        return bool(self.world) or self.shows == TRACE

    @property
    def reads_trace(self) -> bool:
        return self.is_on and self.shows != TRUTH and (self.steered or self.shows == TRACE)


@dataclasses.dataclass(frozen=True)
class ExecutorConfig(AnnotatedConfig):
    RESUMABLE: ClassVar[tuple[str, ...]] = (
        *TrainConfig.RESUMABLE,
        *("eval_samples", "tolerance", "refresh", "planner", "annotations", "vlm.model"),
        *("head.guidance", "head.sampling_steps", "foresight.world"),
    )

    system: str = "executor"
    steps: int = bounded(100_000, ge=0, le=10**9)
    batch_size: int = bounded(128, ge=2, le=2**16)
    optimizer: OptimizerConfig = _ADAM
    compute: ComputeConfig = ComputeConfig(remat=True, scan=True)  # noqa: RUF009
    form: Literal["vanilla", "ic_e2e", "ec_e2e", "te_modular", "im_modular"] = "vanilla"
    planner: str = ""
    vlm: VlmConfig = VlmConfig(image_size=224)  # noqa: RUF009
    plan: PlanConfig = PlanConfig()  # noqa: RUF009
    observation: ObservationConfig = ObservationConfig(state=False)  # noqa: RUF009
    head: HeadConfig = HeadConfig()
    foresight: ForesightConfig = ForesightConfig()
    horizon: int = bounded(16, ge=1, le=1024)
    every: int = bounded(1, ge=1, le=10_000)
    fields_read: int = bounded(0, ge=0)
    text_weight: float = bounded(1.0, ge=0)
    refresh: int = bounded(2, ge=1, le=10_000)
    tolerance: float = bounded(1.0, gt=0, le=1)
    eval_samples: int = bounded(2048, ge=1, le=10**6)

    def __post_init__(self) -> None:
        if self.observation.augmented:
            raise ValueError("A crop would move the image under its plan. Set observation.augmented to 0.")
        if self.data.fold:
            raise ValueError("An executor holds out what its planner did, so it has no other data.fold.")
        if not self.vlm.image_size:
            raise ValueError("An executor sees squares of one size. Set vlm.image_size.")
        if self.fields_read and (self.form != TE_MODULAR or self.fields_read > len(self.plan.names)):
            raise ValueError(f"fields_read is for te_modular, and up to the {len(self.plan.names)} of plan.fields.")
        if self.foresight.reads_trace and (self.plans_itself or not self.planner):
            raise ValueError(
                "The foresight follows a separate planner's trace. Set planner, with any form but a tuned ec_e2e; or "
                "set foresight.steered to False."
            )
        if (self.has_plan or self.foresight.is_on) and self.observation.cameras.split(",")[0].strip() != "main":
            raise ValueError("Plans and foresight are of the main camera, so observation.cameras must begin with main.")

    @property
    def has_plan(self) -> bool:
        return self.form in (EC_E2E, TE_MODULAR, IM_MODULAR)

    @property
    def needs_annotations(self) -> bool:
        return self.has_plan

    @property
    def starts_as_planner(self) -> bool:
        return self.form in (IC_E2E, EC_E2E)

    @property
    def is_frozen(self) -> bool:
        return self.vlm.tuning == "frozen"

    @property
    def plans_itself(self) -> bool:
        return self.form == EC_E2E and not self.is_frozen

    @property
    def asked_fields(self) -> tuple[str, ...]:
        """Those that a separate planner must write."""
        read = self.plan.names if self.has_plan and not self.plans_itself else ()
        return tuple(dict.fromkeys([*read, *["trace"] * self.foresight.reads_trace]))
