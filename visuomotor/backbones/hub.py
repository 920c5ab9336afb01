"""Model folders in the Hugging Face layout: config.json beside safetensors files."""

import contextlib
import dataclasses
import functools
import hashlib
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import huggingface_hub
import ml_dtypes  # noqa: F401  (lets safetensors hand bfloat16 to NumPy)
import numpy as np
import safetensors.numpy

from visuomotor.errors import UserError
from visuomotor.files import digest, mirrored, read_json, staged, write_json
from visuomotor.storage import any_path, copy_files, is_remote, list_folder

RANDOM = "random"  # In place of a model's name: a tiny untrained one that needs no download.
WAN_MODELS = r"Wan-AI/Wan2\.1-T2V-(1\.3|14)B-Diffusers"  # Whose shapes are known without a download.
MISMATCH = "The weights in {} do not match its config.json"
_REMEDY = "Check the name, or give a folder with config.json and model.safetensors."
_MOST = {"layers": 1024, "blocks": 1024}
_WEIGHTS = re.compile(r"(?!policy_(pre|post)processor).*\.safetensors")  # lerobot keeps statistics in such files too.

Take = Callable[..., np.ndarray]  # A tensor, by its name and its expected shape.
Params = dict[str, Any]
T = TypeVar("T")


def is_hub_name(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name))


def find_model(name: str, *extras: str) -> Path:
    """A folder, or a hub model's, downloaded once with any further files that match `extras`."""
    return fetched(name, ["config.json", "*.safetensors", *extras])


def fetched(name: str, patterns: list[str], remedy: str = _REMEDY) -> Path:
    if (folder := any_path(name)).is_dir():
        return folder
    if not is_hub_name(name):
        raise UserError(f"The model '{name}' is neither a folder nor a hub name such as facebook/dinov2-small.")
    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=patterns))
    except Exception as error:  # The hub client passes on its transport's errors as they are.
        reason = str(error).strip().partition("\n")[0]
        raise UserError(
            f"The model '{name}' is not a folder here, and the hub did not supply it ({reason}). {remedy}"
        ) from error


def find_pipeline(name: str, *parts: str) -> Path | None:
    """The folder of a diffusers pipeline with those subfolders, if it is one. No other part is downloaded."""
    folder = fetched(name, ["config.json", *(f"{part}/*.{kind}" for part in parts for kind in ("json", "safetensors"))])
    return folder if all((folder / part).is_dir() for part in parts) else None


def find_part(name: str, part: str) -> Path:
    """A model, or that part of a pipeline."""
    return pipeline / part if (pipeline := find_pipeline(name, part)) else find_model(name)


def part_of(folder: Path, part: str) -> Path:
    return folder / part if (folder / part).is_dir() else folder


def model_files(folder: Path) -> list[Path]:
    weights = [folder / name for name in list_folder(folder)[0] if _WEIGHTS.fullmatch(name)]
    if not weights or not (folder / "config.json").exists():
        raise UserError(f"{folder} needs a config.json and a .safetensors file. Pickled weights are never loaded.")
    return [folder / "config.json", *weights]


def kind_of(config: Mapping[str, Any]) -> Any:
    """As transformers, diffusers or lerobot names it."""
    return next((config[key] for key in ("model_type", "_class_name", "type") if key in config), None)


def read_shape(folder: Path, family: str, model_types: Sequence[str], shape: Callable[[dict[str, Any]], T]) -> T:
    """What `shape` makes of a model's config.json."""
    if not (path := folder / "config.json").exists():
        raise UserError(f"{folder} needs a config.json and a .safetensors file.")
    config = read_json(path)
    if (kind := kind_of(config)) not in model_types:
        raise UserError(f"{path} describes a '{kind}' model. Give a {family} model.")
    return shape_from(config, shape, path)


def shape_from(config: dict[str, Any], shape: Callable[[dict[str, Any]], T], origin: object) -> T:
    try:
        _check_sizes(found := shape(config))
    except (KeyError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise UserError(f"{origin} lacks a size, or has a setting that is not supported: {error}.") from error
    return found


def _check_sizes(shape: Any) -> None:
    """A whole number is positive, unless its field has a default of 0 or a `ge` of its own."""
    for field in dataclasses.fields(shape) if dataclasses.is_dataclass(shape) else ():
        _check_sizes(value := getattr(shape, field.name))
        least, most = field.metadata.get("ge", int(field.default != 0)), _MOST.get(field.name, 2**24)
        if field.type in (int, "int") and not (isinstance(value, int) and least <= value <= most):
            raise ValueError(f"its {field.name} would be {value!r}, not a whole number from {least} to {most:,}")
        if field.type in (float, "float") and not isinstance(value, int | float):
            raise ValueError(f"its {field.name} would be {value!r}, not a number")
    if hasattr(shape, "block") and not shape.block.head_dim and shape.width % shape.block.heads:
        raise ValueError(f"its {shape.block.heads} heads do not divide its width, {shape.width}")


def dense(take: Take, name: str, inputs: int, features: int, bias: bool = True) -> Params:
    """PyTorch's `Linear`."""
    kernel = {"kernel": take(f"{name}.weight", features, inputs).T}
    return kernel | ({"bias": take(f"{name}.bias", features)} if bias else {})


def norm(take: Take, name: str, width: int, bias: bool = True) -> Params:
    return {"scale": take(f"{name}.weight", width)} | ({"bias": take(f"{name}.bias", width)} if bias else {})


def patches(take: Take, name: str, width: int, patch: int) -> Params:
    """A convolution whose stride is its size, as a dense layer."""
    kernel = take(f"{name}.weight", width, 3, patch, patch).transpose(2, 3, 1, 0)
    return {"kernel": kernel.reshape(-1, width), "bias": take(f"{name}.bias", width)}


def fingerprint(folder: Path) -> str:
    """Names the model by its content."""
    hashes = []
    for file in model_files(folder):
        with file.open("rb") as stream:
            hashes.append(hashlib.file_digest(stream, "sha256").hexdigest())
    return digest(hashes)


def copy_model(folder: Path, target: Path) -> None:
    with staged(target, exclusive=True, last="config.json") as draft:
        copy_files(folder, draft, [file.name for file in model_files(folder)])


def has_model(folder: Path) -> bool:
    return (folder / "config.json").exists()


def local_model(folder: Path, *extras: str) -> Path:
    """The folder itself, or its copy in the local cache."""
    return local_copy(folder, [*(file.name for file in model_files(folder)), *extras]) if is_remote(folder) else folder


def local_copy(folder: Path, names: Sequence[str]) -> Path:
    """The folder itself, or one in the local cache that has these files of it."""
    files = list_folder(folder)[0]
    return next(iter([mirrored(folder / name, files).parent for name in names]), folder)


@contextlib.contextmanager
def new_folder(target: Path) -> Iterator[Path]:
    if target.is_file() or any(list_folder(target, hidden=True)):
        raise UserError(f"{target} is not empty. Choose a new folder.")
    with staged(target, last="config.json") as draft:
        yield draft


def write_model(folder: Path, config: Mapping[str, Any], tensors: Mapping[str, np.ndarray]) -> None:
    with staged(folder / "model.safetensors") as draft:
        safetensors.numpy.save_file({name: np.asarray(x, order="C") for name, x in tensors.items()}, draft)
    write_json(folder / "config.json", config)


def write_random(folder: Path, config: Mapping[str, Any], convert: Callable[[Take], Any], seed: int = 0) -> None:
    """A model with random values for the tensors that `convert` takes."""
    rng, tensors = np.random.default_rng(seed), {}

    def draw(name: str, *shape: int) -> np.ndarray:
        is_gain = len(shape) == 1 and not name.endswith("bias")
        spread = 0.1 if len(shape) == 1 else math.prod(shape[1:]) ** -0.5
        tensors[name] = rng.normal(float(is_gain), spread, shape).astype(np.float32)
        return tensors[name]

    convert(draw)
    write_model(folder, config, tensors)


class Tensors:
    """Tensors loaded strictly: each is taken once, at its expected shape, and none is left over."""

    def __init__(self, readers: Mapping[str, Callable[[], np.ndarray]], mismatch: str) -> None:
        """`mismatch` begins the error's sentence."""
        self.unused, self._mismatch = dict(readers), mismatch
        self._faults: list[str] = []

    def take(self, name: str, *shape: int, dtype: Any = np.float32) -> np.ndarray:
        if name not in self.unused:
            self._faults.append(f"{name} is missing")
        elif (tensor := self.unused.pop(name)()).shape != shape:
            self._faults.append(f"{name} has the shape {tensor.shape}, not {shape}")
        else:
            return tensor.astype(dtype, copy=False)
        return np.zeros(shape, dtype)

    def shape(self, name: str, axes: int) -> tuple[int, ...]:
        """Of a tensor that tells a model's size."""
        if name not in self.unused or len(shape := self.unused[name]().shape) != axes or 0 in shape:
            raise UserError(f"{self._mismatch}: {name} is missing, or does not have {axes} axes.")
        return shape

    def count(self, prefix: str) -> int:
        """How many layers are named under a prefix."""
        return len({name.removeprefix(prefix).split(".")[0] for name in self.unused if name.startswith(prefix)})

    def drop(self, *prefixes: str) -> None:
        self.unused = {name: read for name, read in self.unused.items() if not name.startswith(prefixes)}

    def require_exact(self) -> None:
        """Raises one error for the tensors that were missing, misshapen or unused."""
        if faults := self._faults + [f"{name} is unexpected" for name in self.unused]:
            more = f"; and {len(faults) - 8} more" if len(faults) > 8 else ""
            raise UserError(f"{self._mismatch}: {'; '.join(faults[:8])}{more}.")


@contextlib.contextmanager
def open_tensors(folder: Path) -> Iterator[Tensors]:
    """Checked on exit."""
    readers = {name: functools.partial(file.get_tensor, name) for name, file in tensor_files(folder).items()}
    yield (tensors := Tensors(readers, MISMATCH.format(folder)))
    tensors.require_exact()


def tensor_files(folder: Path) -> dict[str, Any]:
    """The mapped file that holds each tensor."""
    files: dict[str, Any] = {}
    for path in model_files(folder)[1:]:
        files |= dict.fromkeys((file := tensor_file(path)).keys(), file)
    return files


def tensor_file(path: Path) -> Any:
    try:
        return safetensors.safe_open(path, "numpy")
    except safetensors.SafetensorError as error:
        raise UserError(f"{path} is damaged ({error}). Download it again.") from error
