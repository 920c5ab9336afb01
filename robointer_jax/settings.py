"""The options of this package's commands and functions. Declaring them needs only the standard library."""

import dataclasses
from typing import Literal

from visuomotor.errors import UserError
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


@dataclasses.dataclass(frozen=True)
class Imagining:
    episode: int = bounded(0, ge=0, description="of the dataset")
    step: int = bounded(0, ge=0, description="the episode's present")
    trace: str = bounded(
        "",
        description='recorded, planned, none, or points in fractions of the image, such as "0.5,0.3 0.6,0.5" '
        "(default: whatever is recorded)",
    )
    planner: str = bounded("", description="the planner that writes the trace (default: none)")
    instruction: str = bounded("", description="the task (default: the episode's)")
    frames: int = bounded(0, ge=0, description="how many to predict (default: one window)")
    steps: int = bounded(0, ge=0, description="of the sampler (default: the run's)")
    guidance: float = bounded(0.0, ge=0, description="above 1, follows the conditions harder (default: the run's)")
    seed: int = bounded(0, ge=0, description="of the noise")
    camera: str = bounded("", description="of the dataset (default: its main one)")
    frames_from: str = bounded("", description="the dataset, for annotations (default: the one that they name)")
    masks: str = bounded("", description="a folder with an .npz for each episode (default: none)")
    source: str = bounded("", description="which of the model's robots this is (default: its only one)")


@dataclasses.dataclass(frozen=True)
class Perturbation:
    """The errors of a planner, for a model to train under. Distances are in fractions of the image."""

    jitter: float = 0.005  # Standard deviation of each point's own error.
    drift: float = 0.02  # And of an error that builds up over the video: the objects have one, the gripper another.
    dropped_points: float = 0.1  # The chance that an object's point is never drawn.
    dropped_frames: float = 0.05  # The chance that a frame is blank.

    def __post_init__(self) -> None:
        if not all(0 <= value <= 1 for value in dataclasses.astuple(self)):
            raise UserError(f"Each part of a perturbation must lie from 0 to 1, and this is {self}.")
