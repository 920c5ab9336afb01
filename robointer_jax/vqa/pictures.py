"""A question's pictures: frames with marks drawn on them, and four of those tiled under their letters."""

import functools
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from robointer_jax import drawing
from robointer_jax.annotation import Annotation
from robointer_jax.opening import Annotations
from robointer_jax.outputs import make_once
from robointer_jax.vqa.question import Panel, Picture
from robointer_jax.vqa.tasks import LETTERS
from visuomotor.data import frames, images
from visuomotor.data.images import Image
from visuomotor.files import digest

_QUALITY = 95
_KEPT_FRAMES = 1024  # Of other episodes, for wrong options.


def _content(picture: Picture) -> Iterable[bytes]:
    for panel in picture:
        yield b"%d %d" % (panel.episode, panel.frame)
        yield from (f"{mark.shape}{mark.colour}".encode() + mark.points.tobytes() for mark in panel.marks)


def file_name(number: int, picture: Picture) -> str:
    """A plain frame is shared by its questions."""
    is_plain = len(picture) == 1 and not picture[0].marks
    return f"{number:06d}_{picture[0].frame if is_plain else digest(*_content(picture))[:12]}.jpg"


class Sitting(NamedTuple):
    """All the pictures about one episode."""

    number: int
    annotation: Annotation
    files: Mapping[str, Picture]


class Painter:
    def __init__(self, annotations: Annotations, folder: Path) -> None:
        self._annotations, self._footage, self._folder = annotations, annotations.footage, folder
        self._elsewhere = functools.lru_cache(_KEPT_FRAMES)(self._encoded_frame)

    def write(self, sitting: Sitting) -> None:
        film = self._footage.dataset.fingerprint, self._footage.camera, sitting.annotation.name, len(self._annotations)
        make_once(self._folder, str(sitting.number), [film, list(sitting.files)], lambda: self._paint(*sitting))

    def _paint(self, number: int, annotation: Annotation, files: Mapping[str, Picture]) -> None:
        """At the size of the annotation's coordinates. The episode's video is decoded once."""
        episode, size = self._footage.episode_of(annotation), annotation.size
        wanted = sorted({panel.frame for picture in files.values() for panel in picture if panel.episode == number})
        own = dict(zip(wanted, frames.read_rgb(episode, self._footage.camera, wanted), strict=True))

        def drawn(panel: Panel) -> Image:
            frame = own[panel.frame] if panel.episode == number else images.decode(self._elsewhere(*panel[:2]))
            image = cv2.resize(
                frame, size, interpolation=cv2.INTER_AREA if frame.shape[1] > size[0] else cv2.INTER_LINEAR
            )
            for shape, points, colour in panel.marks:
                getattr(drawing, shape)(image, points, *[colour] * bool(colour))
            return image

        for name, picture in files.items():
            path, panels = self._folder / name, list(map(drawn, picture))
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(images.encode_jpeg(panels[0] if len(panels) == 1 else _tiled(panels), _QUALITY))

    def _encoded_frame(self, number: int, frame: int) -> bytes:
        episode = self._footage.episode_of(self._annotations[number])
        return images.encode_jpeg(next(frames.read_rgb(episode, self._footage.camera, [frame])), 100)


def _tiled(panels: list[Image]) -> Image:
    for letter, panel in zip(LETTERS, panels, strict=True):
        drawing.caption(panel, letter)
    return np.vstack([np.hstack(panels[:2]), np.hstack(panels[2:])])
