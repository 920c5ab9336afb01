"""The options of this package's commands. Declaring them needs only the standard library."""

import dataclasses
from typing import Literal

from visuomotor.settings import bounded

DOWN = "down"


@dataclasses.dataclass(frozen=True)
class Annotating:
    camera: str = bounded("", description="the camera to annotate (default: the dataset's main one)")
    episodes: int = bounded(0, ge=0, description="how many episodes to take, from the first (default: all)")
    gripper: str = bounded("", description="the gripper's signal, such as action[6] (default: the source's own)")
    gripper_range: str = bounded(
        "",
        description="its values when shut and when open, as in --gripper-range=1,0 (default: most episodes start open)",
    )
    position: str = bounded("", description="the hand's position in metres, such as state[0:3] (default: none)")
    rotation: str = bounded("", description=f"its rotation, such as state[3:6], or {DOWN} (default: unknown)")
    rotation_form: Literal["euler", "axis_angle", "quaternion"] = bounded(
        "euler", description="euler (roll, pitch, yaw), axis_angle or quaternion (x, y, z, w)"
    )
    reach: float = bounded(0.0, ge=-1, le=1, description="metres from that position to the fingertips, along z")
    width: float = bounded(0.085, gt=0, le=1, description="metres between the open fingers")
    finger: float = bounded(0.06, gt=0, le=1, description="a finger's length in metres")
    calibration: str = bounded("", description="a JSON file with the camera, or each episode's (default: none)")
    setups: Literal["one", "many"] = bounded(
        "one", description="one, if the camera stands still between episodes, or many"
    )
    fix: Literal["none", "time", "position", "both"] = bounded(
        "none", description="corrections for a log that is off: none, time, position or both"
    )
    tracker: str = bounded("facebook/sam2.1-hiera-tiny", description="SAM 2's hub name or folder")
    tracker_size: int = bounded(224, ge=128, le=1024, multiple_of=32, description="the side of SAM 2's input")


@dataclasses.dataclass(frozen=True)
class Asking:
    val_fraction: float = bounded(0.05, ge=0, le=1, description="the share of trajectories that is held out")
    per_episode: int = bounded(2, ge=1, le=100, description="questions of each task about an episode, at the most")
    grade: Literal["any", "primary"] = bounded("any", description="any, or primary to use only such annotations")
    seed: int = bounded(0, ge=0, description="chooses the frames and the wrong options, not the split")
