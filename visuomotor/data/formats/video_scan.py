"""The one pass over a video file that finds its packets and keyframes. It decodes as little as it can."""

import dataclasses
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import av
import google_crc32c
import numpy as np
from jaxtyping import Bool, Float, Int

from visuomotor.data import frames, images, video
from visuomotor.data.index import FRAME, Arrays, Index, ragged
from visuomotor.errors import Damaged, UserError
from visuomotor.storage import on_disk

# FFmpeg goes by content, and would follow a playlist named like a video to any address.
_OPTIONS = {"format_whitelist": "mov,matroska,avi", "protocol_whitelist": "file"}
_LONGEST_PACKET_HEADER = 64
_LOST_SECONDS = 1.0
_FRAMES_COMPARED = 2
_IDR = 5
_DECODER_SETTINGS = ("width", "height", "pix_fmt", "bits_per_coded_sample")
_CODECS_BY_TAG = ("rawvideo", "utvideo", "prores")


@dataclasses.dataclass(frozen=True)
class Video:
    """Frames count in the order of showing, and packets in the order of decoding."""

    stream: video.Stream
    packets: np.ndarray  # FRAME rows.
    steps: np.ndarray  # A STEP row for each frame.
    seconds: Float[np.ndarray, " frames"]  # From the first frame.
    rate_hz: float

    def episode(self, camera: str, shown: Int[np.ndarray, " steps"]) -> Arrays:
        """The index arrays of an episode whose steps have these frames."""
        steps = self.steps[shown]
        first, last = steps["start"].min(), steps["packet"].max()
        steps["start"] -= first
        steps["packet"] -= first
        stream = ragged(f"stream/{camera}", json.dumps(self.stream._asdict()).encode())
        return {f"frames/{camera}": steps} | ragged(f"packets/{camera}", self.packets[first : last + 1]) | stream

    def as_arrays(self) -> Arrays:
        """For an index of whole files, from which `from_index` reads it back."""
        described = json.dumps({"stream": self.stream._asdict(), "rate_hz": self.rate_hz}).encode()
        rows: dict[str, Any] = {
            "about": described,
            "packets": self.packets,
            "steps": self.steps,
            "seconds": self.seconds,
        }
        return {name: array for key, value in rows.items() for name, array in ragged(key, value).items()}


def fault_as_arrays(fault: Damaged) -> Arrays:
    nothing = {"packets": np.zeros(0, FRAME), "steps": np.zeros(0, video.STEP), "seconds": np.zeros(0)}
    rows: dict[str, Any] = {"about": json.dumps({"fault": str(fault)}).encode()} | nothing
    return {name: array for key, value in rows.items() for name, array in ragged(key, value).items()}


def from_index(index: Index, number: int) -> Video | Damaged:
    if "fault" in (about := json.loads(index.entry("about", number).tobytes())):
        return Damaged(about["fault"])
    packets, steps, seconds = (index.entry(name, number) for name in ("packets", "steps", "seconds"))
    return Video(video.Stream(**about["stream"]), packets, steps, seconds, about["rate_hz"])


def absent(camera: str, length: int) -> Arrays:
    """The index arrays of an episode that has no video."""
    nothing = ragged(f"packets/{camera}", np.zeros(0, FRAME)) | ragged(f"stream/{camera}", b"")
    return {f"frames/{camera}": np.zeros(length, video.STEP)} | nothing


def content(arrays: Arrays) -> Iterator[np.ndarray]:
    """What identifies an episode's pictures, wherever in a file they lie."""
    for name, rows in arrays.items():
        if name.startswith(("frames/", "packets/")):
            yield from (rows[column] for column in rows.dtype.names or () if column != "offset")
        elif name.startswith("stream/") and len(rows):
            stream = video.Stream(**json.loads(rows.tobytes()))
            yield np.array([*stream.orientation, stream.colorspace, stream.color_range])


def scan_video(folder: Path, name: str, verify: bool) -> Video:
    try:
        with on_disk(folder / name) as file:
            return _scan(file, name, verify)
    except UserError:  # The bucket's fault, not the file's.
        raise
    except (av.FFmpegError, ValueError) as error:
        cause = (
            f"it is no whole MP4, Matroska or AVI file ({error.strerror})"
            if isinstance(error, av.FFmpegError)
            else error
        )
        raise Damaged(
            f"{folder / name} is not a readable video: {cause}. Download or copy it again; if it plays, convert it "
            "with `ffmpeg -i IN -c:v libx264 OUT.mp4`."
        ) from error


class _Demuxed(NamedTuple):
    stream: video.Stream
    packets: np.ndarray
    keyframes: Int[np.ndarray, " keyframes"]
    hidden: Bool[np.ndarray, " packets"]  # Cut away by an edit list.
    times: Float[np.ndarray, " packets"] | None
    rate_hz: float
    opening: list[images.Image]  # The first frames, as FFmpeg's own player gives them.


def _scan(file: Path, name: str, verify: bool) -> Video:
    stream, packets, keys, hidden, times, rate, opening = _demux(file, name)

    def decode(starts: np.ndarray, wanted: np.ndarray) -> Iterator[tuple[int, images.Image]]:
        return video.decode(stream, starts, wanted, lambda which: frames.verified(file, packets[which]))

    # With intra refresh, what H.264 marks as a keyframe may only begin a gradual recovery.
    if stream.codec == "h264":
        is_idr = map(_is_idr, frames.verified(file, packets[keys]))
        keys = keys[
            [
                idr or key == keys[0] or _gives_a_picture(decode(key[None], key[None]))
                for key, idr in zip(keys, is_idr, strict=True)
            ]
        ]
    if times is None:
        every = np.arange(keys[0], len(packets))
        order = np.array([number for number, _ in decode(keys[np.searchsorted(keys, every, "right") - 1], every)], int)
    else:
        order = np.argsort(times, kind="stable")
    # A frame shown before the keyframe that precedes it in the file also needs the keyframe before that one.
    latest = np.maximum.accumulate(np.where(np.isin(order, keys), order, -1))
    if not (kept := (latest >= 0) & (order >= latest) & ~hidden[order]).any():
        raise ValueError("it has no frames")
    steps = np.rec.fromarrays([latest[kept], order[kept]], video.STEP).view(video.STEP, np.ndarray)

    some, count = steps if verify else steps[: len(opening)], 0
    for count, (_, image) in enumerate(decode(some["start"], some["packet"]), 1):
        if count <= len(opening) and not np.array_equal(image, opening[count - 1]):
            raise ValueError(f"its codec, {stream.codec}, cannot be decoded from single packets")
    if count < len(some):
        raise ValueError("some of its frames do not decode")
    seconds = np.arange(len(steps)) / (rate or 1) if times is None else times[order[kept]]
    return Video(stream, packets, steps, seconds - seconds[0], rate)


def _is_idr(packet: bytes) -> bool:
    """Whether an H.264 packet, as units that each follow a four-byte length, has a picture that needs no other."""
    at = 0
    while at + 4 < len(packet) and packet[at + 4] & 0x1F != _IDR:
        at += 4 + int.from_bytes(packet[at : at + 4])
    return at + 4 < len(packet)


def _gives_a_picture(decoded: Iterator[Any]) -> bool:
    try:
        return bool(list(decoded))
    except ValueError:
        return False


def _demux(file: Path, name: str) -> _Demuxed:
    with (
        av.open(f"file:{file}", container_options=_OPTIONS, metadata_errors="ignore") as container,
        file.open("rb") as raw,
    ):
        if not container.streams.video or container.streams.video[0].codec_context is None:
            raise ValueError("it has no video stream in a known codec")
        track: Any = container.streams.video[0]
        codec, entries = track.codec_context, track.index_entries
        images.check_size(codec.width, codec.height)
        if len(entries) and (last := entries[len(entries) - 1]).pos + last.size > file.stat().st_size:
            raise ValueError("it is truncated")
        settings = {key: value for key in _DECODER_SETTINGS if (value := getattr(codec, key))}
        settings |= {"codec_tag": codec.codec_tag} if codec.name in _CODECS_BY_TAG else {}
        codec.thread_count, codec.options = 1, dict(video.DECODER_OPTIONS)

        rows: list[tuple[int, int, int]] = []
        opening: list[Any] = []
        keyframes, times, hidden, end = [], [], [], 0.0
        for packet in filter(lambda packet: packet.size, container.demux()):
            end = max(end, float(((packet.pts or 0) + (packet.duration or 0)) * (packet.time_base or 0)))
            if packet.stream is track:
                keyframes += [len(rows)] * packet.is_keyframe
                rows.append(_locate(packet, raw.fileno()))
                times.append(np.nan if packet.pts is None else float(packet.pts * (packet.time_base or 0)))
                hidden.append(packet.is_discard)
                opening += packet.decode() if keyframes and len(opening) < _FRAMES_COMPARED else []
        if not (
            opening := (opening if len(opening) >= _FRAMES_COMPARED else opening + codec.decode(None))[
                :_FRAMES_COMPARED
            ]
        ):
            raise ValueError("it has no frames")
        if end < (container.duration or 0) / av.time_base - _LOST_SECONDS and "mov" not in container.format.name:
            raise ValueError("it is truncated")
        first, extradata = opening[0], (codec.extradata or b"").hex()
        stream = video.Stream(
            name, codec.name, extradata, settings, _orientation(first), first.colorspace, first.color_range
        )
        # AVI has no times of showing, and VP8 has packets that show nothing.
        is_timed = container.format.name != "avi" and codec.name != "vp8" and not np.isnan(times).any()
        return _Demuxed(
            stream,
            np.array(rows, FRAME),
            np.array(keyframes),
            np.array(hidden),
            np.array(times) if is_timed else None,
            float(track.average_rate or track.guessed_rate or 0),
            [video.upright(frame.to_ndarray(format="rgb24", threads=1), stream) for frame in opening],
        )


def _orientation(frame: Any) -> tuple[bool, int, int]:
    """From the display matrix, which takes (x, y) to (ax + cy, bx + dy)."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    a, b, _, c, d = np.frombuffer(matrix, np.int32)[:5].tolist() if matrix is not None else (1, 0, 0, 0, 1)
    is_transposed = abs(b) > abs(a)
    down, across = (b, c) if is_transposed else (d, a)
    return is_transposed, -1 if down < 0 else 1, -1 if across < 0 else 1


def _locate(packet: Any, file: int) -> tuple[int, int, int]:
    data = bytes(packet)
    skipped = os.pread(file, len(data) + _LONGEST_PACKET_HEADER, packet.pos or 0).find(data)
    if packet.is_corrupt:
        raise ValueError("it is truncated or corrupt")
    if skipped < 0:
        raise ValueError("its packets are not stored whole")
    return (packet.pos or 0) + skipped, len(data), google_crc32c.value(data)
