"""Frames as an H.264 video."""

import itertools
from collections.abc import Iterable
from fractions import Fraction
from pathlib import Path

import av
import numpy as np

from visuomotor.data.images import Image
from visuomotor.files import staged


def write_video(path: Path, images: Iterable[Image], rate: float, **options: str) -> None:
    """`options` are x264's. A frame with an odd side keeps its colour at full resolution, which some players lack."""
    first = next(rest := iter(images))
    height, width = first.shape[:2]
    with staged(path) as draft, av.open(draft, "w", "mp4") as video:
        pixels = "yuv444p" if height % 2 or width % 2 else "yuv420p"
        stream = video.add_stream(
            "libx264", Fraction(rate).limit_denominator(1001), options, height=height, width=width, pix_fmt=pixels
        )
        for image in itertools.chain([first], rest):
            video.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(image), "rgb24")))
        video.mux(stream.encode())
