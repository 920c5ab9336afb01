"""TFRecord framing: length, checksum of the length, payload, checksum of the payload."""

import struct
from collections.abc import Iterator
from pathlib import Path

import google_crc32c

from visuomotor.errors import Damaged
from visuomotor.storage import on_disk

MAX_RECORD_BYTES = 2**31 - 1  # The most that a protocol buffer can hold.
_HEADER = struct.Struct("<QI")
_FOOTER = struct.Struct("<I")


def _masked_crc(data: bytes) -> int:
    crc = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def framed(payload: bytes) -> bytes:
    """One record as it lies in a file."""
    header = _HEADER.pack(len(payload), _masked_crc(struct.pack("<Q", len(payload))))
    return b"".join([header, payload, _FOOTER.pack(_masked_crc(payload))])


def damaged(path: Path, record: int, fault: str) -> Damaged:
    return Damaged(f"{path} is {fault} (record {record}). Download or copy this shard again.")


def check_size(path: Path, record: int, size: int) -> None:
    if size > MAX_RECORD_BYTES:
        raise Damaged(f"Record {record} of {path} has {size:,} bytes; the limit is 2 GiB. Split it.")


def read_records(path: Path) -> Iterator[tuple[int, bytes] | Damaged]:
    """Each verified payload with its offset in the file, or its fault. Raises where the rest cannot be found."""
    with on_disk(path) as file, file.open("rb") as stream:
        size, record = file.stat().st_size, 0
        while header := stream.read(_HEADER.size):
            if len(header) < _HEADER.size:
                raise damaged(path, record, "truncated: it ends inside a header")
            length, crc = _HEADER.unpack(header)
            if crc != _masked_crc(header[:8]):
                raise damaged(path, record, "corrupt, or not a plain TFRecord file: a header fails its checksum")
            check_size(path, record, length)
            offset = stream.tell()
            if (missing := offset + length + _FOOTER.size - size) > 0:
                raise damaged(path, record, f"truncated: at least {missing:,} bytes are missing")
            payload = stream.read(length)
            is_whole = stream.read(_FOOTER.size) == _FOOTER.pack(_masked_crc(payload))
            yield (offset, payload) if is_whole else damaged(path, record, "corrupt: an episode fails its checksum")
            record += 1
