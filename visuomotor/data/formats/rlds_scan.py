"""The one pass over a shard that finds each frame's bytes and decodes the small fields."""

import math
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import google_crc32c
import numpy as np
from google.protobuf.message import DecodeError
from jaxtyping import Shaped
from tensorflow_datasets.proto import tf_example_pb2

from visuomotor.data import images
from visuomotor.data.formats import array_record, tfrecord
from visuomotor.data.formats.rlds_schema import Schema, Tensor
from visuomotor.data.index import FRAME, Arrays, ragged
from visuomotor.data.indexing import content_hash
from visuomotor.errors import Damaged


def scan_shard(path: Path, schema: Schema, verify: bool = False) -> Iterator[Arrays | Damaged]:
    """The index arrays of each episode; `index.py` lists them."""
    records: Any = array_record.read_records(path) if ".array_record" in path.name else tfrecord.read_records(path)
    for number, item in enumerate(records):
        if isinstance(item, Damaged):
            yield item
            continue
        offset, record, *chunk = item
        try:
            yield _scan_episode(record, offset, schema, verify) | ({"chunk": np.array(chunk)} if chunk else {})
        except Damaged as error:
            yield Damaged(f"Record {number} of {path} is damaged: {error}.")
        except (DecodeError, ValueError, TypeError, OverflowError, zlib.error) as error:
            yield Damaged(
                f"Record {number} of {path} does not match features.json: {error}. "
                "Use the features.json that came with these shards."
            )


def _scan_episode(record: bytes, offset: int, schema: Schema, verify: bool) -> Arrays:
    features = tf_example_pb2.Example.FromString(record).features.feature

    def feature(name: str) -> Any:
        if f"steps/{name}" not in features:
            raise ValueError(f"it lacks steps/{name}")
        return features[f"steps/{name}"]

    frames = {name: _locate(feature(name).bytes_list.value, record, offset) for name in schema.cameras}
    fields = {name: _decode_tensor(feature(name), name, tensor) for name, tensor in schema.tensors.items()}
    lengths = {name: len(array) for name, array in (frames | fields).items()}
    if len(set(lengths.values())) != 1:
        raise ValueError(f"its fields do not have one number of steps: {lengths}")
    for name in schema.cameras if verify else ():
        images.verify(feature(name).bytes_list.value, name)

    content = [*(table[column] for table in frames.values() for column in ("size", "crc")), *fields.values()]
    arrays: Arrays = {"id": content_hash(content), "length": np.array([max(lengths.values())])}
    arrays |= {f"frames/{name.removeprefix('observation/')}": table for name, table in frames.items()}
    arrays |= {f"field/{name}": values for name, values in fields.items()}
    for name in schema.flags:
        values = [*features[name].int64_list.value, *features[name].float_list.value, np.nan]
        arrays[f"episode/{name}"] = np.array(values[:1], np.float64)
    for name in schema.texts:
        arrays |= ragged(f"text/{name}", next((value for value in feature(name).bytes_list.value if value), b""))
    for name, tensor in schema.coded_texts.items():
        codes: Any = next((step[step > 0] for step in _decode_tensor(feature(name), name, tensor) if step.any()), [])
        arrays |= ragged(f"text/{name}", "".join(map(chr, codes)).encode())
    return arrays


def _locate(encoded: Any, record: bytes, record_offset: int) -> Shaped[np.ndarray, " steps"]:
    """Where each encoded image lies in the file. Any occurrence of its bytes will do."""
    rows, end = [], 0
    for image in encoded:
        # Within a list, one tag byte and a varint length separate neighbours.
        start = end + 1 + max(1, math.ceil(len(image).bit_length() / 7))
        if not record.startswith(image, start):
            start = record.index(image)
        end = start + len(image)
        rows.append((record_offset + start, len(image), google_crc32c.value(image)))
    return np.array(rows, FRAME)


def _decode_tensor(feature: Any, name: str, tensor: Tensor) -> Shaped[np.ndarray, "steps ..."]:
    dtype, count = np.dtype(tensor.dtype), math.prod(tensor.shape)
    if tensor.encoding == "none":
        values = np.array((feature.float_list if dtype.kind == "f" else feature.int64_list).value).astype(dtype)
    else:
        steps = list(feature.bytes_list.value)
        if tensor.encoding == "zlib":
            steps = [zlib.decompressobj().decompress(step, count * dtype.itemsize + 1) for step in steps]
        if any(len(step) != count * dtype.itemsize for step in steps):
            raise ValueError(f"steps/{name} is not {tensor.dtype}{list(tensor.shape)}")
        values = np.frombuffer(b"".join(steps), dtype)
    if len(values) % count:
        raise ValueError(f"steps/{name} has {len(values)} values, not {count} for each step")
    return values.reshape(-1, *tensor.shape)
