"""What each format offers to `open_annotations`."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from robointer_jax.annotation import Annotation
from visuomotor.errors import UserError


class NoAnnotations(UserError):
    """The path may still be a dataset."""


class Source(NamedTuple):
    format: str
    episodes: int
    read: Callable[[int], Annotation]
    name: Callable[[int], str]
    data: Path | None = None  # The dataset with the frames, if the format says.
    camera: str = ""
