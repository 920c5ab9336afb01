"""The one pass over a shard that finds each frame's bytes and decodes the small fields."""

import collections
import hashlib
import math
import zlib
from pathlib import Path
from typing import Any

import google_crc32c
import numpy as np
from google.protobuf.message import DecodeError
from jaxtyping import Shaped
from tensorflow_datasets.proto import tf_example_pb2

from visuomotor.data import tfrecord
from visuomotor.data.index import FRAME, Arrays
from visuomotor.data.rlds_schema import Schema, Tensor
from visuomotor.errors import UserError


def scan_shard(path: Path, schema: Schema) -> Arrays:
    """The index arrays of one shard; `index.py` lists them. A shard without records has none."""
    pieces = collections.defaultdict(list)
    for number, (offset, record) in enumerate(tfrecord.read_records(path)):
        try:
            episode = _scan_episode(record, offset, schema)
        except (DecodeError, ValueError, TypeError, zlib.error) as error:
            raise UserError(
                f"Record {number} of {path} does not match features.json: {error}. "
                "Use the features.json that came with these shards."
            ) from error
        for name, array in episode.items():
            pieces[name].append(array)
    return {name: np.concatenate(arrays) for name, arrays in pieces.items()}


def _scan_episode(record: bytes, offset: int, schema: Schema) -> Arrays:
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

    # The id comes from content alone, so a copy of an episode has the same one in any shard or split.
    content = hashlib.blake2b(digest_size=8)
    for array in [*(table[column] for table in frames.values() for column in ("size", "crc")), *fields.values()]:
        content.update(array.tobytes())

    arrays: Arrays = {"id": np.frombuffer(content.digest(), "<u8"), "length": np.array([max(lengths.values())])}
    arrays |= {f"frames/{name}": table for name, table in frames.items()}
    arrays |= {f"field/{name}": values for name, values in fields.items()}
    for name in schema.texts:
        text = next((value for value in feature(name).bytes_list.value if value), b"")
        arrays |= {f"text/{name}": np.frombuffer(text, np.uint8), f"text_size/{name}": np.array([len(text)])}
    return arrays


def _locate(images: Any, record: bytes, record_offset: int) -> Shaped[np.ndarray, " steps"]:
    """Where each encoded image lies in the file. Any occurrence of its bytes will do."""
    rows, end = [], 0
    for image in images:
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
