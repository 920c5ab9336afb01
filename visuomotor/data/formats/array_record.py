"""ArrayRecord shards, which are Riegeli files: compressed chunks of records, cut by a block header every 64 KiB.

The library verifies the records when a shard is indexed. It cannot read S3, so frames are later read from
the byte range of their chunk.
"""

import struct
from collections.abc import Iterator
from pathlib import Path

from visuomotor.data.formats.tfrecord import MAX_RECORD_BYTES, check_size, damaged
from visuomotor.errors import Damaged
from visuomotor.storage import on_disk, read_range

_BLOCK, _BLOCK_HEADER = 2**16, 24
_HEADER = struct.Struct("<8xQ8xQQ")  # Size of the data; the chunk's type under its count of records; decoded size.
_RECORDS = ord("r")
_CODECS = {ord("b"): "brotli", ord("z"): "zstd", ord("s"): "snappy"}


def read_records(path: Path) -> Iterator[tuple[int, bytes, tuple[int, int]] | Damaged]:
    """Each verified record, with its offset among its chunk's values and that chunk's (offset, size), or its fault."""
    from array_record.python.array_record_module import ArrayRecordReader

    with on_disk(path) as file:
        reader = ArrayRecordReader(str(file), "readahead_buffer_size:0,max_parallelism:0")
        if not reader.ok():
            raise damaged(path, 0, "truncated, corrupt or not an ArrayRecord file")
        begin = record = 0
        while record < reader.num_records():
            header = _read(file, begin, _HEADER.size)
            size, kind, decoded = _HEADER.unpack(header.ljust(_HEADER.size, b"\xff"))
            count, end = kind >> 8, _end(begin, _HEADER.size + size)
            if end > file.stat().st_size or count > reader.num_records() - record:
                raise damaged(path, record, "corrupt: a chunk's header is wrong")
            check_size(path, record, decoded)
            try:
                records = reader.read(list(range(record, record + count))) if count else []
                if count and b"".join(records) != read_values(file, begin, end - begin):
                    raise ValueError("its values differ")
            except (RuntimeError, ValueError) as error:
                yield from [damaged(path, record, f"corrupt: {str(error)[:100]}")] * count
            else:
                offset = 0
                for payload in records:
                    yield offset, payload, (begin, end - begin)
                    offset += len(payload)
            padded = begin + count  # A chunk has at least a byte for each record, and ends clear of a block header.
            begin, record = max(end, padded + max(-padded % _BLOCK - (_BLOCK - _BLOCK_HEADER - 1), 0)), record + count


def read_values(path: Path, offset: int, size: int) -> bytes:
    """The records of a chunk, end to end. Raises ValueError if it is malformed."""
    import pyarrow

    chunk = _without_block_headers(read_range(path, offset, size), offset)
    try:
        _, kind, decoded = _HEADER.unpack_from(chunk)
        if kind & 0xFF != _RECORDS or decoded > MAX_RECORD_BYTES:
            raise ValueError("a chunk is transposed or too large")
        compression = chunk[_HEADER.size]
        sizes, at = _varint(chunk, _HEADER.size + 1)
        if not compression:
            return chunk[at + sizes :]
        values = memoryview(chunk)[_varint(chunk, at + sizes)[1] :]
        return pyarrow.decompress(values, decoded, _CODECS[compression], asbytes=True)
    except (struct.error, LookupError, OSError) as error:
        raise ValueError(f"a chunk does not decompress ({error})") from error


def _end(begin: int, size: int) -> int:
    """Where `size` bytes of a chunk end, counting the block headers among them."""
    usable = _BLOCK - _BLOCK_HEADER
    return begin + size + (size + (begin + usable - 1) % _BLOCK) // usable * _BLOCK_HEADER


def _read(file: Path, begin: int, size: int) -> bytes:
    return _without_block_headers(read_range(file, begin, _end(begin, size) - begin), begin)


def _without_block_headers(data: bytes, offset: int) -> bytes:
    view, first = memoryview(data), -offset % _BLOCK
    return b"".join([view[:first], *(view[at + _BLOCK_HEADER : at + _BLOCK] for at in range(first, len(data), _BLOCK))])


def _varint(data: bytes, at: int) -> tuple[int, int]:
    """A value, and where the next begins."""
    size = next((number for number, byte in enumerate(data[at : at + 10], 1) if byte < 0x80), 10)
    return sum((byte & 0x7F) << 7 * place for place, byte in enumerate(data[at : at + size])), at + size
