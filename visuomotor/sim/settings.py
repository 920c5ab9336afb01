"""The settings of `visuomotor rollout`."""

import dataclasses
from typing import Any, Literal

from visuomotor.settings import bounded


@dataclasses.dataclass(frozen=True)
class Rollout:
    """0, or no tasks, stands for the suite's own protocol."""

    suite: str = bounded("metaworld", description="metaworld, or such as libero_spatial or libero_plus_10")
    tasks: tuple[str, ...] = bounded((), description="joined by commas (default: those recorded, or the whole suite)")
    episodes: int = bounded(0, ge=0, le=100_000, description="of each task (default: 25; LIBERO 50; LIBERO-Plus 1)")
    max_steps: int = bounded(0, ge=0, le=990, description="before an episode fails (default: 200, or LIBERO's own)")
    replan: int = bounded(0, ge=0, le=1024, description="steps between queries (default: the whole chunk; LIBERO 5)")
    seed: int = bounded(0, ge=0, lt=2**30, description="chooses the goals")
    perturb: Literal["none", "camera", "lighting", "distractor"] = bounded(
        "none", description="in Meta-World: none, camera, lighting or distractor"
    )
    videos: int = bounded(1, ge=0, description="episodes to film, of each task or LIBERO-Plus category")
    environments: int = bounded(4, ge=1, le=256, description="Meta-World environments that run side by side")


def with_tasks(settings: dict[str, Any]) -> dict[str, Any]:
    """`tasks` may be joined by commas, and have Meta-World's version."""
    names = tasks.split(",") if isinstance(tasks := settings.get("tasks", ()), str) else tasks
    return settings | {
        "tasks": tuple(dict.fromkeys(name.strip().removesuffix("-v3") for name in names if name.strip()))
    }
