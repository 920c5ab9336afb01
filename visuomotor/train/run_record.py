"""The form of run.json, for checking one as it is read."""

import dataclasses


@dataclasses.dataclass
class _Stage:
    name: str
    start: int = dataclasses.field(metadata={"ge": 0})
    steps: int = dataclasses.field(metadata={"ge": 0})


@dataclasses.dataclass
class _Place:
    name: str
    path: str


@dataclasses.dataclass
class _Source:
    content: str
    stride: int = dataclasses.field(metadata={"ge": 1})


@dataclasses.dataclass
class _Inputs:
    data: dict[str, _Source | str]  # A planner's sources are only fingerprints.


@dataclasses.dataclass
class _Config:
    system: str = ""


@dataclasses.dataclass
class _Range:
    low: list[float]
    high: list[float]


@dataclasses.dataclass
class RunRecord:
    """What the systems share. A system checks its own settings."""

    id: str
    config: _Config
    inputs: _Inputs
    data: list[_Place]
    stages: list[_Stage] = dataclasses.field(metadata={"min_length": 1})
    block: list[int] = dataclasses.field(default_factory=list)
    action_ranges: list[_Range] = dataclasses.field(default_factory=list)

    def __post_init__(self) -> None:
        if len(self.data) != len(self.inputs.data):
            raise ValueError("data and inputs.data list different sources")
