"""Whether a model's gripper follows a trace that it is given, when that is another episode's."""

from collections.abc import Callable, Iterable
from typing import cast

import cv2
import numpy as np
from jaxtyping import Float
from sklearn.neighbors import KNeighborsRegressor

from robointer_jax.annotation import Annotation
from robointer_jax.control import Controls
from robointer_jax.sources import Data, Notes
from robointer_jax.world.predicting import Predictor
from robointer_jax.world.trials import Trial
from robointer_jax.world.windows import Steering
from visuomotor.data.clips import ClipSource, read_clips
from visuomotor.data.images import Image
from visuomotor.data.sampling import ClipPool

METHOD = (
    "A clip is given another episode's trace, moved to begin at its own gripper. Only pairs whose ends lie a twentieth "
    "of the image apart count. The gripper in the last frame is placed where it is in the five most similar training "
    "frames. Distances are medians, in pixels. vae is the true frame, which shows that method's own error."
)
METRICS = ("to_other_trace", "to_own_trace", "nearer_other", "clips")
_APART, _KNOWN_FRAMES, _NEIGHBOURS, _THUMBNAIL = 0.05, 2048, 5, 16

Locator = Callable[[Iterable[Image]], Float[np.ndarray, "frames 2"]]


def locator(frames: Iterable[Image], points: Float[np.ndarray, "frames 2"]) -> Locator:
    """By thumbnails, since a small model blurs the fingers, which no patch then matches."""

    def thumbnails(images: Iterable[Image]) -> np.ndarray:
        return np.array([cv2.resize(x, (_THUMBNAIL,) * 2, interpolation=cv2.INTER_AREA).ravel() for x in images], float)

    is_known = np.isfinite(points).all(1)
    model = KNeighborsRegressor(min(_NEIGHBOURS, is_known.sum())).fit(thumbnails(frames)[is_known], points[is_known])
    return lambda images: model.predict(thumbnails(images))


def gripper_locator(data: Data, episodes: np.ndarray, size: int) -> Locator:
    """From evenly spaced frames of some annotated episodes."""
    source, notes = ClipSource(data.sources[0].dataset, 1, 1), cast(Notes, data.notes[0])
    picks = ClipPool(0, source, episodes).spread(_KNOWN_FRAMES)
    steps = zip(picks.episode.tolist(), picks.start.tolist(), strict=True)
    points = np.array([cast(Annotation, notes.annotation(episode)).path[step] for episode, step in steps])
    return locator(read_clips([source], picks, size)[:, 0], points)


def under_other_traces(trial: Trial, worlds: dict[str, Predictor], locate: Locator) -> dict[str, dict[str, float]]:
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

    trial, found = trial.ends(), {}
    films = {"vae": trial.ceiling} | {name: trial.predicted(world, swapped) for name, world in worlds.items()}
    for name, film in films.items():
        ends = locate(film(rows)[:, 0])
        to_other, to_own = (np.linalg.norm(ends - x[rows, -1], axis=-1) * first.config.image_size for x in (given, own))
        values = float(np.median(to_other)), float(np.median(to_own)), float((to_other < to_own).mean()), len(rows)
        found[name] = dict(zip(METRICS, values, strict=True))
    return found
