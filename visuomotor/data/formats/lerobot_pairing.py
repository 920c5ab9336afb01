"""Which frame of a video goes with each row of a LeRobot episode."""

from pathlib import Path

import numpy as np
from jaxtyping import Float, Int

from visuomotor.data.formats.lerobot_meta import Clip
from visuomotor.data.formats.video_scan import Video
from visuomotor.errors import Damaged

_SPARE_FRAMES = 2  # A recorder may write these after its last row.


def pair_frames(
    video: Video, clip: Clip, times: Float[np.ndarray, " steps"], fps: float, folder: Path
) -> tuple[Int[np.ndarray, " steps"], bool]:
    """Each row's frame, and whether the rows' timestamps chose it. No frame comes from outside the episode's part."""
    period = 1 / (video.rate_hz or fps)
    first, last = clip.frames_before, len(video.steps) - clip.frames_after
    if clip.start is not None:
        first = int(np.searchsorted(video.seconds, clip.start - period / 2))
    if clip.stop is not None:
        last = int(np.searchsorted(video.seconds, clip.stop - period / 2))
    in_order, spare = first + np.arange(len(times)), last - first - len(times)
    if spare == 0:  # Whatever the recorder's clock said.
        return in_order, False

    if len(seconds := video.seconds[first : max(first, last)]) and (np.diff(times) > 0).all():
        seconds = seconds - seconds[0]
        nearest = np.searchsorted((seconds[1:] + seconds[:-1]) / 2, times)
        error = np.abs(seconds[nearest] - times).max() / period
        is_exact = error < 0.25 and (np.diff(nearest) > 0).all()
        is_resampled = (
            abs(period * fps - 1) > 0.01 and abs(seconds[-1] - times[-1]) <= max(period, 1 / fps) and error <= 1
        )
        if is_exact or is_resampled:
            return first + nearest, True
    if 0 < spare <= _SPARE_FRAMES:
        return in_order, False
    raise Damaged(
        f"{folder / clip.file} has {max(last - first, 0):,} frames for the episode's {len(times):,} rows, and their "
        "timestamps do not say which goes with which. Download the video again."
    )
