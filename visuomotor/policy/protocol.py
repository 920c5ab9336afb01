"""openpi's messages: msgpack, with each NumPy array as a plain map whose keys are bytes."""

from typing import Any

import msgpack
import numpy as np

from visuomotor.errors import UserError

EPISODE = "episode"
MAX_MESSAGE_BYTES = 2**26
_MOST_ITEMS = 2**16  # In all of a message's maps and lists.


def pack(message: Any) -> bytes:
    return msgpack.packb(message, default=_encode)


def unpack(data: bytes) -> Any:
    """Arrays are read-only views."""
    items = 0

    def counted(container: Any) -> Any:
        nonlocal items
        if (items := items + 1 + len(container)) > _MOST_ITEMS:
            raise ValueError(f"it has over {_MOST_ITEMS:,} items outside arrays. Send NumPy arrays, not lists")
        return _decode(container) if isinstance(container, dict) else container

    try:
        limits = dict.fromkeys(("max_array_len", "max_map_len"), _MOST_ITEMS)
        return msgpack.unpackb(data, object_hook=counted, list_hook=counted, **limits)
    except (ValueError, TypeError, KeyError, OverflowError, SyntaxError, msgpack.UnpackException) as error:
        raise UserError(f"The message is not msgpack in openpi's form ({type(error).__name__}: {error}).") from error


def _encode(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return {b"__ndarray__": True, b"data": value.tobytes(), b"dtype": value.dtype.str, b"shape": value.shape}
    if isinstance(value, np.generic):
        return {b"__npgeneric__": True, b"data": value.item(), b"dtype": value.dtype.str}
    raise TypeError(f"cannot send {type(value).__name__}")


def _decode(value: dict[Any, Any]) -> Any:
    if b"__npgeneric__" in value:
        return value[b"data"]
    if b"__ndarray__" not in value:
        return value
    if not isinstance(name := value[b"dtype"], str) or len(name) > 16 or (dtype := np.dtype(name)).kind not in "biufUS":
        raise ValueError("an array's dtype is not that of numbers or text")
    return np.frombuffer(value[b"data"], dtype).reshape(value[b"shape"])
