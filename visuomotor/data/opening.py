"""The way in to a dataset."""

import dataclasses
import logging
from typing import Any

from visuomotor.config import SourceConfig
from visuomotor.data import records
from visuomotor.data.dataset import Dataset
from visuomotor.data.discovery import Found, find_datasets
from visuomotor.errors import UserError
from visuomotor.settings import stated, validate
from visuomotor.storage import PathLike, reaching

log = logging.getLogger(__name__)


def open_dataset(path: PathLike, *, skip_damaged: bool = False, workers: int = 0, **record: Any) -> Dataset:
    """Opens a dataset where it lies, indexing it into the cache the first time.

    Args:
        path: An RLDS or LeRobot folder, or a folder of videos; local, gs:// or s3://.
        skip_damaged: Whether to leave out damaged episodes. Indexing then decodes every frame.
        workers: How many shards are indexed at once. 0 is one for each core.
        **record: Keys of the source's record, such as `camera` and `action` where there are several.
    """
    own = stated(validate(SourceConfig, record))
    first, *others = found = find_datasets(path)
    if others:
        names = ", ".join(one.name for one in found)
        raise UserError(f"{path} holds several datasets ({names}). Give each one's own folder.")
    return warned(records.describe(open_found(first, skip_damaged, workers), records.identify(first), own))


def open_found(found: Found, skip_damaged: bool, workers: int) -> Dataset:
    """As stored. Each format's libraries are imported only if it is used."""
    if found.format == "rlds":
        from visuomotor.data.formats.rlds import open_rlds as opener
    elif found.format == "lerobot":
        from visuomotor.data.formats.lerobot import open_lerobot as opener
    else:
        from visuomotor.data.formats.video_folder import open_videos as opener

    with reaching(str(found.path)):
        dataset = opener(found, skip_damaged, workers)
    notes = list(dataset.notes)
    if damage := dataset.index.damage:
        causes = " ".join(cause for _, cause in damage[:3])
        notes.append(f"Damaged episodes skipped: {sum(count for count, _ in damage):,}. {causes}")
    return dataclasses.replace(dataset, notes=notes, skip_damaged=skip_damaged)


def warned(dataset: Dataset) -> Dataset:
    for note in dataset.notes:
        log.warning(f"{dataset.name}: {note}")
    return dataset
