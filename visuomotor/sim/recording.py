"""The settings of `visuomotor record`."""

import dataclasses

from visuomotor.settings import bounded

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
    camera: str = bounded("corner4", description="Meta-World camera")
    zoom: float = bounded(1.5, ge=0.5, le=10, description="divides the camera's field of view")
    size: int = bounded(224, ge=16, le=2048, description="height and width of a frame")
    noise: float = bounded(0.3, ge=0, description="standard deviation of the drifting noise on the hand's motion")
    max_steps: int = bounded(200, ge=1, le=500, description="steps after which an unsolved episode ends")
    seed: int = bounded(0, ge=0, description="chooses the goals and the noise")
