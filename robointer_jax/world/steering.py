"""Whether a model's gripper follows a trace that it is given, when that is another episode's."""

import cv2
import numpy as np
from jaxtyping import Float

from robointer_jax.control import Controls
from robointer_jax.world.predicting import Predictor
from robointer_jax.world.trials import Trial
from robointer_jax.world.windows import Steering
from visuomotor.data.images import Image

METHOD = (
    "A clip is given another episode's trace, moved to begin at its own gripper. Only pairs whose ends lie a twentieth "
    "of the image apart count. The gripper is found in the last frame by matching the patch above it in the present. "
    "Distances are medians, in pixels. vae is the true frame, which shows the matching's own error."
)
METRICS = ("to_other_trace", "to_own_trace", "nearer_other", "clips")
_APART = 0.05
_PATCH = np.array([[-1 / 14, -1 / 6], [1 / 14, 0]])  # Its corners, from the gripper.


def located(present: Image, point: Float[np.ndarray, " 2"], frame: Image) -> Float[np.ndarray, " 2"]:
    """Where a point of the present has gone, in fractions of the image."""
    margin = (size := len(present)) // 4
    present, frame = (np.pad(x, [(margin, margin), (margin, margin), (0, 0)], "edge") for x in (present, frame))
    (left, top), (right, bottom) = ((point + _PATCH) * size + margin).round().astype(int)
    errors = cv2.matchTemplate(frame, present[top:bottom, left:right], cv2.TM_SQDIFF)
    return point + np.subtract(cv2.minMaxLoc(errors)[2], (left, top)) / size


def under_other_traces(trial: Trial, worlds: dict[str, Predictor]) -> dict[str, dict[str, float]]:
    first, steps = next(iter(worlds.values())), trial.source.span - (trial.past - 1) * trial.source.stride + 1
    own = np.array([one.controls.path[:steps] for one in trial.steerings(first, np.arange(len(trial))) if one.controls])
    others = np.roll(np.arange(len(trial)), len(trial) // 2)
    given = own[others] - own[others, :1] + own[:, :1]
    is_fair = (trial.picks.episode != trial.picks.episode[others]) & (np.abs([own, given] - np.array(0.5)) < 0.5).all(
        (0, 2, 3)
    )
    if not len(rows := np.flatnonzero(is_fair & (np.linalg.norm(own - given, axis=-1)[:, -1] > _APART))):
        return {}

    def swapped(steering: Steering) -> Steering:
        return steering._replace(controls=Controls(np.zeros((0, 0, 2)), given[steering.seed[0]]))

    presents, found = trial.last_frame(rows)[:, 0], {}
    films = {"vae": trial.ceiling} | {name: trial.predicted(world, swapped) for name, world in worlds.items()}
    for name, film in films.items():
        ends = np.array(list(map(located, presents, own[rows, 0], film(rows)[:, -1])))
        to_other, to_own = (np.linalg.norm(ends - x[rows, -1], axis=-1) * len(presents[0]) for x in (given, own))
        values = float(np.median(to_other)), float(np.median(to_own)), float((to_other < to_own).mean()), len(rows)
        found[name] = dict(zip(METRICS, values, strict=True))
    return found
