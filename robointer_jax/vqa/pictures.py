"""A question's pictures: frames with marks drawn on them, and four of those tiled under their letters."""

import functools
from collections.abc import Iterable, Mapping
from pathlib import Path

import cv2
import numpy as np

from robointer_jax import drawing
from robointer_jax.opening import Annotations
from robointer_jax.vqa.question import Panel, Picture
from robointer_jax.vqa.tasks import LETTERS
from visuomotor.data import frames, images
from visuomotor.data.dataset import Episode
from visuomotor.data.images import Image
from visuomotor.files import digest

_QUALITY = 95
_KEPT_FRAMES = 1024  # Of other episodes, for wrong options.


def content(picture: Picture) -> Iterable[bytes]:
    for panel in picture:
        yield b"%d %d" % (panel.episode, panel.frame)
        yield from (f"{mark.shape}{mark.colour}".encode() + mark.points.tobytes() for mark in panel.marks)


def file_name(number: int, picture: Picture) -> str:
    """A plain frame is shared by its questions."""
    is_plain = len(picture) == 1 and not picture[0].marks
    return f"{number:06d}_{picture[0].frame if is_plain else digest(*content(picture))[:12]}.jpg"


class Painter:
    def __init__(self, annotations: Annotations) -> None:
        self._annotations, self._footage = annotations, annotations.footage
        self._elsewhere = functools.lru_cache(_KEPT_FRAMES)(self._encoded_frame)

    def write(self, number: int, episode: Episode, size: tuple[int, int], files: Mapping[Path, Picture]) -> None:
        """All the pictures about one episode, at the size of its coordinates. Its video is decoded once."""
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

        for path, picture in files.items():
            panels = list(map(drawn, picture))
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(images.encode_jpeg(panels[0] if len(panels) == 1 else _tiled(panels), _QUALITY))

    def _encoded_frame(self, number: int, frame: int) -> bytes:
        episode = self._footage.episode_of(self._annotations[number])
        return images.encode_jpeg(next(frames.read_rgb(episode, self._footage.camera, [frame])), 100)


def _tiled(panels: list[Image]) -> Image:
    for letter, panel in zip(LETTERS, panels, strict=True):
        drawing.caption(panel, letter)
    return np.vstack([np.hstack(panels[:2]), np.hstack(panels[2:])])
