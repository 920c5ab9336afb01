"""Reads pickles of plain data and NumPy's arrays of numbers. Nothing that a pickle names is imported or run."""

import contextlib
import functools
import gc
import io
import pickle
import pickletools
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

_OPCODES = {op.code.encode("latin1"): op for op in pickletools.opcodes}
_NUMPY = ("numpy", "numpy.core.multiarray", "numpy._core.multiarray", "numpy.core.numeric", "numpy._core.numeric")


class _Dtype:
    """NumPy's own would let a pickle set flags that make bytes pass for objects."""

    def __init__(self, name: str, *_: Any) -> None:
        if not re.fullmatch(r"[biufU]\d{1,5}", name):
            raise ValueError(f"it holds an array of '{name:.20}', which is no number or text")
        self.dtype = np.dtype(name)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _Array(np.ndarray):
    def __new__(cls, *_: Any) -> "_Array":
        return super().__new__(cls, 0)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, dtype, is_fortran, data = state
        super().__setstate__((1, _from_buffer(data, dtype, shape).shape, dtype.dtype, is_fortran, bytes(data)))


def _from_buffer(data: bytes, dtype: _Dtype, shape: tuple[int, ...], order: Any = "C") -> np.ndarray:
    return np.frombuffer(data, dtype.dtype).reshape(shape, order=order)


_ALLOWED: dict[tuple[str, str], Any] = {
    ("collections", "OrderedDict"): dict,
    ("collections", "defaultdict"): lambda *_: {},
    ("_codecs", "encode"): lambda text, _: text.encode("latin1"),
    **{(module, "bytes"): lambda: b"" for module in ("builtins", "__builtin__")},
    **{(module, kind.__name__): kind for module in ("builtins", "__builtin__") for kind in (dict, list, tuple, set)},
    **{(module, name): _Array for module in _NUMPY for name in ("ndarray", "_reconstruct")},
    **{(module, "scalar"): lambda dtype, data: _from_buffer(data, dtype, ()).item() for module in _NUMPY},
    **{(module, "_frombuffer"): _from_buffer for module in _NUMPY},
    ("numpy", "dtype"): _Dtype,
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _ALLOWED:
            raise ValueError(f"it names {module:.80}.{name:.80}, which is neither plain data nor part of an array")
        # In a fresh wrapper, since a pickle can set the attributes of whatever it is given.
        return functools.partial(lambda *arguments: _ALLOWED[module, name](*arguments))


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """While millions of small lists are made, Python's garbage collector would scan them again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@collector_paused()
def load_plain(data: bytes) -> Any:
    """Raises ValueError for anything else, and for a damaged pickle."""
    try:
        check_slots(data)
        return _Unpickler(io.BytesIO(data)).load()
    except ValueError:
        raise
    except Exception as error:  # Unpickling can raise nearly anything.
        raise ValueError(f"its pickle is damaged ({error!r:.200})") from error


def check_slots(data: bytes) -> None:
    """The unpickler allocates as many slots as the largest number that a pickle stores something under."""
    stream = io.BytesIO(data)
    while stream.seek(_harmless().match(data, stream.tell()).end()) < len(data):  # type: ignore[union-attr]
        if (op := _OPCODES.get(stream.read(1))) is None:
            raise ValueError("its pickle is malformed")
        if op.arg is None:  # The end.
            return
        value = op.arg.reader(stream)
        if op.name.endswith("PUT") and value > len(data):
            raise ValueError("its pickle is malformed")


@functools.cache
def _harmless() -> re.Pattern[bytes]:
    """Skips a run of the common opcodes, many times faster than pickletools does."""
    codes: dict[int, bytes] = {}
    for code, op in _OPCODES.items():
        if op.name not in ("STOP", "LONG_BINPUT"):
            size = op.arg.n if op.arg else 0
            codes[size] = codes.get(size, b"") + re.escape(code)
    forms = [b"[%s].{%d}" % (some, size) for size, some in sorted(codes.items()) if size >= 0]
    counted = b"|".join(b"%s.{%d}" % (re.escape(bytes([size])), size) for size in range(256))
    forms += [b"[%s](?:%s)" % (codes[pickletools.TAKEN_FROM_ARGUMENT1], counted), rb"r..[\0-\x0f]\0"]
    return re.compile(b"(?:%s)*+" % b"|".join(forms), re.DOTALL)
