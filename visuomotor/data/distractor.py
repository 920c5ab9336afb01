"""A patch of unrelated video that travels round a frame's border."""

import itertools

import cv2
import numpy as np
from jaxtyping import UInt8

from visuomotor.data import images
from visuomotor.data.frames import read_rgb
from visuomotor.data.opening import open_dataset

# In pixels of a 224-pixel frame, and scaled to other sizes.
_FRAME, _PATCH, _SPEEDS = 224, 64, (4, 8)
_FILM_FRAMES = 240

Film = UInt8[np.ndarray, "frames side side 3"]


def load_film(video: str = "") -> Film:
    """The start of a video or dataset, or without one a camera's pan over a photograph that comes with Matplotlib."""
    if video:
        episode = open_dataset(video)[0]
        return np.stack(list(read_rgb(episode, episode.camera, range(min(len(episode), _FILM_FRAMES)), _PATCH)))
    from matplotlib.cbook import get_sample_data

    with get_sample_data("grace_hopper.jpg") as file:  # type: ignore[union-attr]
        photograph = images.decode(file.read())
    side = min(photograph.shape[:2]) // 3
    turns = 2 * np.pi * np.arange(_FILM_FRAMES)[:, None] / _FILM_FRAMES * (2, 3)
    corners = ((np.array(photograph.shape[:2]) - side) * (1 + np.sin(turns)) / 2).astype(int)
    return np.stack([images.resize(photograph[y : y + side, x : x + side], _PATCH) for y, x in corners])


def distract(film: Film, severity: float, frame: images.Image, seed: int, step: int) -> images.Image:
    """A square frame with the patch blended in. An episode's `seed` sets its start, speed, direction and footage."""
    rng, size = np.random.default_rng(seed), len(frame)
    side = max(1, round(size * _PATCH / _FRAME))
    velocity = rng.uniform(*_SPEEDS) * rng.choice((-1, 1)) / (_FRAME - _PATCH)
    edges = rng.uniform(0, 4) + velocity * step
    corners = list(itertools.pairwise((0, 0, 1, 1, 0, 0)))
    top, left = (round((size - side) * np.interp(edges % 4, range(5), axis)) for axis in zip(*corners, strict=True))
    shown = (rng.integers(len(film)) + step) % (2 * len(film))
    patch = images.resize(film[min(shown, 2 * len(film) - 1 - shown)], side)  # The film plays there and back.
    covered = (frame := frame.copy())[top : top + side, left : left + side]
    covered[:] = cv2.addWeighted(patch, severity, covered, 1 - severity, 0)
    return frame
