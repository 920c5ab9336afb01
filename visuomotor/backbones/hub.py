"""Model folders in the Hugging Face layout: config.json beside safetensors files."""

import contextlib
import hashlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import huggingface_hub
import ml_dtypes  # noqa: F401  (lets safetensors hand bfloat16 to NumPy)
import numpy as np
import safetensors

from visuomotor.errors import UserError
from visuomotor.files import digest, mirrored, staged
from visuomotor.storage import any_path, copy_files, is_remote, list_folder


def find_model(name: str) -> Path:
    """A local folder, or a hub model's, downloaded once."""
    if (folder := any_path(name)).is_dir():
        return local_model(folder)
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name):
        raise UserError(f"The model '{name}' is neither a folder nor a hub name such as facebook/dinov2-small.")
    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=["config.json", "*.safetensors"]))
    except Exception as error:  # The hub client passes on its transport's errors as they are.
        reason = str(error).strip().partition("\n")[0]
        raise UserError(
            f"The model '{name}' is not a folder here, and the hub did not supply it ({reason}). Check the name, or "
            "give a folder with config.json and model.safetensors."
        ) from error


def model_files(folder: Path) -> list[Path]:
    weights = [folder / name for name in list_folder(folder)[0] if name.endswith(".safetensors")]
    if not weights or not (folder / "config.json").exists():
        raise UserError(f"{folder} needs a config.json and a .safetensors file. Pickled weights are never loaded.")
    return [folder / "config.json", *weights]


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


def local_model(folder: Path) -> Path:
    """The folder itself, or its copy in the local cache."""
    if not is_remote(folder):
        return folder
    files = list_folder(folder)[0]
    copies = [mirrored(file, files) for file in model_files(folder)]
    return copies[0].parent


class Tensors:
    """A folder's tensors, loaded strictly: each is taken once, at its expected shape, and none is left over."""

    def __init__(self, files: list[Any]) -> None:
        self.unused = {name: file for file in files for name in file.keys()}  # noqa: SIM118
        self.faults: list[str] = []

    def take(self, name: str, *shape: int) -> np.ndarray:
        if name not in self.unused:
            self.faults.append(f"{name} is missing")
        elif (tensor := self.unused.pop(name).get_tensor(name)).shape != shape:
            self.faults.append(f"{name} has the shape {tensor.shape}, not {shape}")
        else:
            return tensor.astype(np.float32, copy=False)
        return np.zeros(shape, np.float32)


@contextlib.contextmanager
def open_tensors(folder: Path) -> Iterator[Tensors]:
    """On exit, raises one error for the tensors that were missing, misshapen or unused."""
    with contextlib.ExitStack() as stack:
        files = []
        for path in model_files(folder)[1:]:
            try:
                files.append(stack.enter_context(safetensors.safe_open(path, "numpy")))
            except safetensors.SafetensorError as error:
                raise UserError(f"{path} is damaged ({error}). Download it again.") from error
        yield (tensors := Tensors(files))
    if faults := tensors.faults + [f"{name} is unexpected" for name in tensors.unused]:
        more = f"; and {len(faults) - 8} more" if len(faults) > 8 else ""
        raise UserError(f"The weights in {folder} do not match its config.json: {'; '.join(faults[:8])}{more}.")
