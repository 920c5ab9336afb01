"""What building columns will cost, said before it begins."""

import logging
import shutil
import time
from collections.abc import Callable
from pathlib import Path

import humanize

from visuomotor import hosts
from visuomotor.errors import UserError
from visuomotor.storage import is_remote

log = logging.getLogger(__name__)


def require_room(folder: Path, size: int, frames: int, remedy: str) -> None:
    """A bucket has no limit."""
    if is_remote(folder):
        return
    free = shutil.disk_usage(next(place for place in (folder, *folder.parents) if place.exists())).free
    if size > free:
        raise UserError(
            f"The columns of {frames:,} frames need {humanize.naturalsize(size)}, and {folder} has "
            f"{humanize.naturalsize(free)} free. Point VISUOMOTOR_CACHE at a larger disk or a bucket, "
            f"or {remedy}."
        )


def announce(title: str, folder: Path, size: int, frames: int, sample: Callable[[], int]) -> None:
    """`sample` does a little of the work, already compiled, and returns how many frames that was."""
    began = time.perf_counter()
    rate = hosts.group.count * sample() / (time.perf_counter() - began)
    duration = humanize.naturaldelta(frames / rate, months=False)
    log.info(
        f"{title}: {frames:,} frames to compute, {humanize.naturalsize(size)} in {folder}. "
        f"At {rate:,.0f} frames a second that takes about {duration}."
    )
