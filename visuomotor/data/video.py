"""Decodes frames straight from a video's packets, so that a clip costs a ranged read and no container is opened."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, cast

import av
import numpy as np
from av.video.reformatter import VideoReformatter
from jaxtyping import Int

from visuomotor.data.images import MAX_SIDE, Image

# A step's frame: the packet that makes it, and the keyframe from which decoding must start. Both count in the order of
# decoding, from the episode's first packet.
STEP = np.dtype([("start", "<i4"), ("packet", "<i4")])
DECODER_OPTIONS = {"err_detect": "crccheck+bitstream+buffer", "max_pixels": str(MAX_SIDE**2)}


class Stream(NamedTuple):
    """What a container says about its video."""

    file: str
    codec: str
    extradata: str  # In hexadecimal.
    settings: dict[str, Any]  # Attributes of the decoder.
    orientation: tuple[bool, int, int]  # Whether to transpose a frame, then the direction of its rows and its columns.
    colorspace: int
    color_range: int


def decode(
    stream: Stream,
    starts: Int[np.ndarray, " frames"],
    wanted: Int[np.ndarray, " frames"],
    read: Callable[[Int[np.ndarray, " packets"]], Iterator[bytes]],
) -> Iterator[tuple[int, Image]]:
    """Each wanted packet's picture, once, in the order of showing. Raises ValueError for a damaged stream."""
    depth = np.bincount(starts, minlength=wanted.max() + 2) - np.bincount(wanted + 1)
    needed, keep, keyframes = np.flatnonzero(np.cumsum(depth) > 0), set(wanted.tolist()), set(starts.tolist())
    # A decoder is never reused: it would remember parameters that another stream had changed on the way.
    decoder, reformatter = cast(Any, av.CodecContext.create(stream.codec, "r")), VideoReformatter()
    for name, value in (stream.settings | {"thread_count": 1, "options": dict(DECODER_OPTIONS)}).items():
        setattr(decoder, name, value)
    decoder.extradata = bytes.fromhex(stream.extradata) or None

    def pictures(packet: av.Packet | None) -> Iterator[tuple[int, Image]]:
        for frame in decoder.decode(packet):
            if frame.is_corrupt:
                raise ValueError("the video is corrupt")
            if frame.pts in keep:
                frame.colorspace, frame.color_range = stream.colorspace, stream.color_range
                yield frame.pts, upright(reformatter.reformat(frame, format="rgb24", threads=1).to_ndarray(), stream)

    try:
        for number, data, gap in zip(needed.tolist(), read(needed), np.diff(needed, append=-1).tolist(), strict=True):
            packet = av.Packet(len(data))  # Made this way, it has the padding that decoders read into.
            packet.update(data)
            packet.pts, packet.is_keyframe = number, number in keyframes
            if stream.codec == "h264":  # A picture that is neither wanted nor referred to is not decoded.
                decoder.skip_frame = "DEFAULT" if number in keep else "NONREF"
            yield from pictures(packet)
            if gap != 1:
                yield from pictures(None)
                decoder.flush_buffers()
    except av.FFmpegError as error:
        raise ValueError(f"the video does not decode ({error.strerror})") from error


def upright(image: Image, stream: Stream) -> Image:
    is_transposed, rows, columns = stream.orientation
    return np.ascontiguousarray((image.swapaxes(0, 1) if is_transposed else image)[::rows, ::columns])
