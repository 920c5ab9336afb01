"""What each format offers to `open_annotations`."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import pydantic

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


def first_fault(error: pydantic.ValidationError, skipped: int = 0) -> str:
    """As a clause. The first `skipped` steps of its location are the caller's to tell."""
    fault = error.errors(include_input=False)[0]
    place, cause = ".".join(map(str, fault["loc"][skipped:])), fault["msg"].removeprefix("Value error, ")
    return f"{f'at {place}, ' if place else ''}{cause[:1].lower()}{cause[1:]}"
