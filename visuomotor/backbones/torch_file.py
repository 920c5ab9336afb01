"""The tensors of a file that `torch.save` wrote, read without PyTorch and without running anything that it names."""

import collections
import contextlib
import functools
import io
import pickle
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from visuomotor.errors import UserError
from visuomotor.pickles import check_slots, load_plain

MAX_PICKLE_BYTES = 2**24  # It holds only names and shapes: about 200 bytes a tensor.
_DTYPES = {
    "FloatStorage": np.float32,
    "HalfStorage": np.float16,
    "BFloat16Storage": ml_dtypes.bfloat16,
    "DoubleStorage": np.float64,
    "LongStorage": np.int64,
}
_CODE = {"os", "posix", "nt", "subprocess", "sys", "runpy", "importlib", "shutil", "socket", "pickle", "_pickle"}
_CODE |= {f"{module}.{name}" for module in ("builtins", "__builtin__") for name in ("eval", "exec", "__import__")}


class _Stored(NamedTuple):
    dtype: Any
    key: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Inert:
    """Stands for any class or function that the file names, such as those of a trainer's settings."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        pass

    __call__ = __setstate__ = __setitem__ = append = extend = add = __init__


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if {module.partition(".")[0], f"{module}.{name}"} & _CODE:  # It would be inert too, but the user should know.
            raise ValueError(f"it asks to run {module}.{name}")
        if (module, name) == ("collections", "OrderedDict"):
            return collections.OrderedDict
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda storage, offset, shape, strides, *_: _Stored(storage[0], storage[1], offset, shape, strides)
        if (module, name) == ("torch._utils", "_rebuild_parameter"):
            return lambda tensor, *_: tensor
        return name if module == "torch" and name.endswith("Storage") else type(name, (_Inert,), {})

    def persistent_load(self, identity: Any) -> tuple[Any, str]:
        return _DTYPES.get(identity[1]), identity[2]


@contextlib.contextmanager
def open_state_dict(path: Path, *within: str) -> Iterator[dict[str, Callable[[], np.ndarray]]]:
    """A reader for each tensor of the saved dict, or of its `state_dict` if it is a trainer's checkpoint.

    `within` are the keys that lead to a dict inside it. One that is absent has no tensors.
    """
    with path.open("rb") as file:
        with _explained(path):
            archive, name, data = _pickled(file, path)
            saved = _Unpickler(io.BytesIO(data)).load()
            saved = functools.reduce(lambda outer, key: outer.get(key, {}), within, saved)
            entries = saved.get("state_dict", saved).items()

        def read(stored: _Stored) -> np.ndarray:
            with _explained(path):
                if stored.dtype is None:
                    raise ValueError("a tensor has an unsupported dtype")
                values = archive.read(f"{name.removesuffix('.pkl')}/{stored.key}")
                size = np.dtype(stored.dtype).itemsize
                strides = [size * stride for stride in stored.strides]
                if (tensor := np.ndarray(stored.shape, stored.dtype, values, size * stored.offset, strides)).size:
                    np.frombuffer(values, stored.dtype, tensor.size)  # No more values than were stored.
                return tensor

        yield {str(key): functools.partial(read, value) for key, value in entries if isinstance(value, _Stored)}


def read_legacy(path: Path) -> dict[str, np.ndarray]:
    """A small dict of float32 tensors, as PyTorch wrote it before 1.6: five pickles, then each storage."""
    with _explained(path):
        stream, pickled, storages = io.BytesIO(data := path.read_bytes()), [], {}
        for _ in range(5):
            check_slots(data[stream.tell() :])
            pickled.append(_Unpickler(stream).load())
        for key in pickled[4]:
            storages[key] = np.frombuffer(stream.read(4 * int.from_bytes(stream.read(8), "little")), "<f4")
        return {name: storages[one.key][one.offset :].reshape(one.shape) for name, one in pickled[3].items()}


def read_array(path: Path) -> np.ndarray:
    """A NumPy array of numbers that was saved by itself."""
    with path.open("rb") as file, _explained(path):
        return np.asarray(load_plain(_pickled(file, path)[2]).view())


def _pickled(file: Any, path: Path) -> tuple[zipfile.ZipFile, str, bytes]:
    archive = zipfile.ZipFile(file)
    if sum(member.file_size for member in archive.infolist()) > 2 * path.stat().st_size:
        raise ValueError("it is compressed, which PyTorch's files are not")
    [pickled] = [member for member in archive.infolist() if member.filename.endswith("/data.pkl")]
    if pickled.file_size > MAX_PICKLE_BYTES:
        raise ValueError(f"its pickle is over {MAX_PICKLE_BYTES:,} bytes")
    check_slots(data := archive.read(pickled))
    return archive, pickled.filename, data


@contextlib.contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Unpickling can raise nearly anything.
        raise UserError(f"{path} is not a whole file of PyTorch weights: {error}. Download it again.") from error
