"""The one pass over a video file that finds its packets and keyframes. It decodes as little as it can."""

import dataclasses
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import av
import google_crc32c
import numpy as np
from jaxtyping import Float, Int

from visuomotor.data import frames, images, video
from visuomotor.data.index import FRAME, Arrays, ragged
from visuomotor.errors import Damaged, UserError
from visuomotor.storage import on_disk

# FFmpeg goes by content, and would follow a playlist named like a video to any address.
_OPTIONS = {"format_whitelist": "mov,matroska,avi", "protocol_whitelist": "file"}
_LONGEST_PACKET_HEADER = 64
_LOST_SECONDS = 1.0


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


def absent(camera: str, length: int) -> Arrays:
    """The index arrays of an episode whose video was not downloaded."""
    nothing = ragged(f"packets/{camera}", np.zeros(0, FRAME)) | ragged(f"stream/{camera}", b"")
    return {f"frames/{camera}": np.zeros(length, video.STEP)} | nothing


def content(arrays: Arrays) -> Iterator[np.ndarray]:
    """What identifies an episode's pictures, wherever in a file they lie."""
    for name, rows in arrays.items():
        if name.startswith(("frames/", "packets/")):
            yield from (rows[column] for column in rows.dtype.names or () if column != "offset")


def scan_video(folder: Path, name: str, verify: bool) -> Video:
    try:
        with on_disk(folder / name) as file:
            scanned = _scan(file, name)
            some = scanned.steps if verify else scanned.steps[:1]
            read = lambda which: frames.verified(file, scanned.packets[which])  # noqa: E731
            if sum(1 for _ in video.decode(scanned.stream, some["start"], some["packet"], read)) < len(some):
                raise ValueError("some of its frames do not decode")
            return scanned
    except UserError:  # The bucket's fault, not the file's.
        raise
    except (av.FFmpegError, ValueError) as error:
        cause = error.strerror if isinstance(error, av.FFmpegError) else error
        raise Damaged(f"{folder / name} is not a readable video: {cause}. Download or copy it again.") from error


def _open(file: Path) -> Any:
    container = av.open(f"file:{file}", container_options=_OPTIONS, metadata_errors="ignore")
    if not container.streams.video or container.streams.video[0].codec_context is None:
        container.close()
        raise ValueError("it has no video stream in a known codec")
    return container


def _scan(file: Path, name: str) -> Video:
    with _open(file) as container, file.open("rb", buffering=0) as raw:
        track, size = container.streams.video[0], file.stat().st_size
        codec = track.codec_context
        images.check_size(codec.width, codec.height)
        if (
            len(entries := track.index_entries)
            and entries[len(entries) - 1].pos + entries[len(entries) - 1].size > size
        ):
            raise ValueError("it is truncated")
        rows: list[tuple[int, int, int]] = []
        keyframes, times, hidden, end, first = [], [], [], 0.0, None
        codec.thread_count, codec.options = 1, dict(video.DECODER_OPTIONS)
        for packet in filter(lambda packet: packet.size, container.demux()):
            end = max(end, float(((packet.pts or 0) + (packet.duration or 0)) * packet.time_base))
            if packet.stream is track:
                if packet.is_keyframe:
                    keyframes.append(len(rows))
                rows.append(_locate(packet, raw.fileno()))
                times.append(np.nan if packet.pts is None else float(packet.pts * packet.time_base))
                hidden.append(packet.is_discard)
                first = first or (next(iter(packet.decode()), None) if keyframes else None)
        if not (first := first or next(iter(codec.decode(None)), None)):
            raise ValueError("it has no frames")
        if end < (container.duration or 0) / av.time_base - _LOST_SECONDS and "mov" not in container.format.name:
            raise ValueError("it is truncated")
        rate, turns = float(track.average_rate or track.guessed_rate or 0), round(first.rotation / 90) % 4
        extradata = (codec.extradata or b"").hex()
        stream = video.Stream(
            name, codec.name, extradata, codec.width, codec.height, turns, first.colorspace, first.color_range
        )
        # AVI has no times of showing, and VP8 has packets that show nothing.
        is_timed = container.format.name != "avi" and codec.name != "vp8" and not np.isnan(times).any()

    packets, keys = np.array(rows, FRAME), np.array(keyframes)
    if is_timed:
        order = np.argsort(times, kind="stable")
    else:
        every = np.arange(keys[0], len(rows))
        decoded = video.decode(
            stream, np.full_like(every, keys[0]), every, lambda which: frames.verified(file, packets[which])
        )
        order = np.array([number for number, _ in decoded], int)
    # A frame shown before the keyframe that precedes it in the file also needs the keyframe before that one.
    latest = np.maximum.accumulate(np.where(np.isin(order, keys), order, -1))
    kept = (latest >= 0) & (order >= latest) & ~np.array(hidden)[order]
    if not kept.any():
        raise ValueError("it has no frames")
    steps = np.rec.fromarrays([latest[kept], order[kept]], video.STEP).view(video.STEP, np.ndarray)
    seconds = np.array(times)[order[kept]] if is_timed else np.arange(len(steps)) / (rate or 1)
    return Video(stream, packets, steps, seconds - seconds[0], rate)


def _locate(packet: Any, file: int) -> tuple[int, int, int]:
    data = bytes(packet)
    skipped = os.pread(file, len(data) + _LONGEST_PACKET_HEADER, packet.pos or 0).find(data)
    if packet.is_corrupt:
        raise ValueError("it is truncated or corrupt")
    if skipped < 0:
        raise ValueError("its packets are not stored whole; `ffmpeg -i IN -c copy OUT.mp4` stores them so")
    return (packet.pos or 0) + skipped, len(data), google_crc32c.value(data)
