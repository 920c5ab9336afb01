"""The settings of `visuomotor record`, and how a dataset remembers them."""

import dataclasses
import json
from typing import Any

from visuomotor.files import parse_json, read_json
from visuomotor.settings import bounded

_RECIPE = "Meta-World demonstrations: "
DEFAULT_TASKS = (
    "reach",
    "push",
    "pick-place",
    "door-open",
    "drawer-open",
    "drawer-close",
    "button-press-topdown",
    "window-open",
)


@dataclasses.dataclass(frozen=True)
class Recording:
    tasks: tuple[str, ...] = bounded(DEFAULT_TASKS, min_length=1, description="Meta-World tasks, joined by commas")
    episodes: int = bounded(10, ge=1, le=100_000, description="episodes of each task")
    camera: str = bounded("corner4", description="Meta-World cameras, joined by commas")
    zoom: float = bounded(1.5, ge=0.5, le=10, description="divides the camera's field of view")
    size: int = bounded(224, ge=16, le=2048, description="height and width of a frame")
    noise: float = bounded(0.3, ge=0, description="standard deviation of the drifting noise on the hand's motion")
    max_steps: int = bounded(200, ge=1, le=500, description="steps after which an unsolved episode ends")
    seed: int = bounded(0, ge=0, description="chooses the goals and the noise")

    @property
    def recipe(self) -> str:
        return _RECIPE + json.dumps(dataclasses.asdict(self))

    @property
    def cameras(self) -> dict[str, str]:
        """Meta-World's name for each of the dataset's cameras. The first is stored as `image`."""
        first, *others = dict.fromkeys(name.strip() for name in self.camera.split(","))
        return {"image": first} | dict(zip(others, others, strict=True))


def recording_of(dataset: Any) -> dict[str, Any] | None:
    """The settings that a dataset was recorded with, if it is one of ours."""
    info = dataset.path / "dataset_info.json"
    recipe = str(read_json(info).get("description")) if dataset.format == "rlds" and info.exists() else ""
    return parse_json(recipe.removeprefix(_RECIPE).encode(), info) if recipe.startswith(_RECIPE) else None
