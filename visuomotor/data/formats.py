"""The way in to a dataset."""

from visuomotor.data.dataset import Dataset
from visuomotor.data.rlds import open_rlds
from visuomotor.errors import UserError
from visuomotor.files import PathLike, local_path


def open_dataset(path: PathLike, *, camera: str = "", action: str = "") -> Dataset:
    """Opens a dataset where it lies, indexing it into the cache the first time.

    Args:
        path: An RLDS folder, with or without its version subfolder.
        camera: The camera to train on, where there are several.
        action: The fields that make up the action, joined by commas, where there are several.
    """
    folder = local_path(path)
    if not folder.exists():
        raise UserError(f"The dataset {folder} does not exist. Check the path.")
    if not folder.is_dir():
        raise UserError(f"{folder} is a file. Give the folder that holds features.json and the shards.")
    return open_rlds(folder).choose(camera, action)
