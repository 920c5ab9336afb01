"""TFRecord framing: length, checksum of the length, payload, checksum of the payload."""

import struct
from collections.abc import Iterator
from pathlib import Path

import google_crc32c

from visuomotor.errors import UserError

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


def damaged(path: Path, record: int, fault: str) -> UserError:
    return UserError(f"{path} is {fault} (record {record}). Download or copy this shard again.")


def read_records(path: Path) -> Iterator[tuple[int, bytes]]:
    """Each verified payload, with its offset in the file."""
    size = path.stat().st_size
    with path.open("rb") as stream:
        record = 0
        while header := stream.read(_HEADER.size):
            if len(header) < _HEADER.size:
                raise damaged(path, record, "truncated: it ends inside a header")
            length, crc = _HEADER.unpack(header)
            if crc != _masked_crc(header[:8]):
                raise damaged(path, record, "corrupt, or not a plain TFRecord file: a header fails its checksum")
            if length > MAX_RECORD_BYTES:
                raise UserError(f"Record {record} of {path} has {length:,} bytes; the limit is 2 GiB. Split it.")
            offset = stream.tell()
            if (missing := offset + length + _FOOTER.size - size) > 0:
                raise damaged(path, record, f"truncated: at least {missing:,} bytes are missing")
            payload = stream.read(length)
            if stream.read(_FOOTER.size) != _FOOTER.pack(_masked_crc(payload)):
                raise damaged(path, record, "corrupt: an episode fails its checksum")
            yield offset, payload
            record += 1
