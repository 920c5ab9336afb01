"""The fields that a features.json declares.

The file is read as TFDS's own protocol buffer. `FeatureConnector.from_config` is avoided because it imports whatever
Python module the file names.
"""

import dataclasses
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from google.protobuf import json_format
from tensorflow_datasets.core.proto import feature_pb2

from visuomotor.data.index import MAX_VALUES_PER_STEP
from visuomotor.errors import UserError
from visuomotor.files import read_json

_CODED_TEXT = "observation/instruction"  # Language Table's: character codes, padded with zeros.


@dataclasses.dataclass(frozen=True)
class Tensor:
    shape: tuple[int, ...]
    dtype: str
    encoding: str  # "none", "bytes" or "zlib"


@dataclasses.dataclass(frozen=True)
class Schema:
    """Names are paths under `steps/`, such as `observation/image`."""

    cameras: tuple[str, ...]
    tensors: dict[str, Tensor]
    texts: tuple[str, ...]
    coded_texts: dict[str, Tensor] = dataclasses.field(default_factory=dict)
    flags: tuple[str, ...] = ()  # Single numbers outside the steps, such as `success`, by their whole path.


def read_schema(path: Path) -> Schema:
    try:
        root = json_format.ParseDict(read_json(path), feature_pb2.Feature(), ignore_unknown_fields=True)
    except json_format.ParseError as error:
        raise UserError(f"{path} is not a TFDS schema ({error}). Restore it from its source.") from error
    steps = root.features_dict.features.get("steps")
    if steps is None or not steps.HasField("sequence"):
        raise UserError(f"{path} declares no `steps` sequence. Give an RLDS dataset written by TFDS 4.5 or later.")

    cameras, tensors, texts, coded = [], {}, [], {}
    for name, feature in _leaves(steps.sequence.feature):
        if feature.HasField("image"):
            if feature.image.dtype == "uint8" and feature.image.shape.dimensions[-1:] == [3]:
                cameras.append(name)
        elif feature.HasField("text"):
            texts.append(name)
        elif feature.HasField("tensor") and not feature.tensor.optional:
            tensor = feature.tensor
            shape = tuple(tensor.shape.dimensions)
            if tensor.dtype == "string":
                texts += [] if shape else [name]
            elif name == _CODED_TEXT and "int" in tensor.dtype and len(shape) == 1 and shape[0] > MAX_VALUES_PER_STEP:
                coded[name] = Tensor(shape, tensor.dtype, tensor.encoding.lower() or "none")
            elif all(size > 0 for size in shape) and math.prod(shape) <= MAX_VALUES_PER_STEP:
                tensors[name] = Tensor(shape, tensor.dtype, tensor.encoding.lower() or "none")
    flags = tuple(name for name, feature in _leaves(root) if feature.HasField("tensor") and _is_flag(feature.tensor))
    return Schema(tuple(cameras), tensors, tuple(texts), coded, flags)


def _is_flag(tensor: Any) -> bool:
    return tensor.dtype != "string" and math.prod(tensor.shape.dimensions) == 1 and tensor.encoding in ("", "none")


def _leaves(feature: Any, *path: str) -> Iterator[tuple[str, Any]]:
    if feature.HasField("features_dict"):
        for name, child in sorted(feature.features_dict.features.items()):
            yield from _leaves(child, *path, name)
    else:
        yield "/".join(path), feature
