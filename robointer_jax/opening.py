"""The way in to annotations of any format."""

import dataclasses
import functools
import logging
import operator
from collections.abc import Iterable, Iterator
from pathlib import Path

from robointer_jax.annotation import Annotation
from robointer_jax.footage import Footage
from robointer_jax.formats.folder import BESIDE_THE_SHARDS, DESCRIPTION, open_folder
from robointer_jax.formats.released import trajectory_of
from robointer_jax.formats.side_files import SideFiles, read_side_files
from robointer_jax.formats.source import NoAnnotations, Source
from visuomotor.data.discovery import find_datasets
from visuomotor.errors import Damaged, NotDownloaded, UserError
from visuomotor.storage import PathLike, any_path, local_path

log = logging.getLogger(__name__)

_SHOWN = 20  # Of the episodes that are skipped.


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Annotations:
    """Episodes' annotations, by number or by name. Each is read when it is asked for."""

    path: Path
    source: Source
    side_files: SideFiles
    skip_damaged: bool = False

    def __len__(self) -> int:
        return self.source.episodes

    def __repr__(self) -> str:
        return f"Annotations({self.name!r}, {self.source.format}, {len(self)} episodes)"

    def __getitem__(self, key: int | str) -> Annotation:
        if isinstance(key, str) and key not in self._numbers:
            raise KeyError(f"{self.path} has no episode named {key!r}.")
        number = range(len(self))[self._numbers[key] if isinstance(key, str) else operator.index(key)]
        try:
            return self.side_files.added_to(self.source.read(number))
        except UserError:
            raise
        except ValueError as error:
            raise Damaged(f"In the episode {self.source.name(number)} of {self.path}, {error}.") from error

    def __iter__(self) -> Iterator[Annotation]:
        return (annotation for _, annotation in self.numbered(range(len(self))))

    def numbered(
        self, numbers: Iterable[int], filmed: bool = False, masks: bool = False, quiet: bool = False
    ) -> Iterator[tuple[int, Annotation]]:
        """With `filmed`, only those whose frames are at hand, since videos are often downloaded in part.

        With `masks`, these are read at once, so that damage to them is the episode's.
        """
        skipped = 0
        for number in numbers:
            try:
                annotation = self[number]
                if filmed:
                    self.footage.episode_of(annotation)
                if masks:
                    _ = annotation.masks
            except (Damaged, NotDownloaded) as error:
                if isinstance(error, Damaged) and not self.skip_damaged:
                    raise Damaged(f"{error} To go on without damaged episodes, give --skip-damaged.") from error
                if (skipped := skipped + 1) <= _SHOWN and not quiet:
                    log.warning(f"Left out: {error}")
            else:
                yield number, annotation
        if skipped > _SHOWN and not quiet:
            log.warning(f"{skipped:,} episodes were left out in all.")

    def first(self, count: int) -> "Annotations":
        """For 0, all."""
        return dataclasses.replace(self, source=self.source._replace(episodes=min(count or len(self), len(self))))

    @property
    def name(self) -> str:
        return self.path.name.removesuffix(".pkl") if self.path.name != "data.mdb" else self.path.parent.name

    @functools.cached_property
    def names(self) -> list[str]:
        return list(map(self.source.name, range(len(self))))

    @functools.cached_property
    def _numbers(self) -> dict[str, int]:
        return {name: number for number, name in enumerate(self.names)}

    @functools.cached_property
    def footage(self) -> Footage:
        from visuomotor.data.opening import open_dataset

        if self.source.data is None:
            raise UserError(
                f"{self.path} has no frames. Give --data: the LeRobot release, or videos named as its episodes."
            )
        if not self.source.data.exists():
            raise UserError(f"The frames of {self.path} were in {self.source.data}. Say where they are, with --data.")
        dataset = open_dataset(self.source.data, skip_damaged=self.skip_damaged)
        return Footage(dataset, self.source.camera or ("primary" if "primary" in dataset.camera_names else ""))


def open_annotations(
    path: PathLike,
    *,
    data: PathLike | None = None,
    camera: str = "",
    masks: PathLike | None = None,
    quality: PathLike | None = None,
    idle: PathLike | None = None,
    validation: PathLike | None = None,
    skip_damaged: bool = False,
) -> Annotations:
    """Opens annotations where they lie.

    Args:
        path: RoboInter's LMDB, raw pickle or LeRobot folder; a folder of `visuomotor annotate`; or a recording.
        data: The dataset with the frames, if `path` does not hold or name it.
        camera: Its annotated camera.
        masks: A folder with an .npz for each episode.
        quality: The quality sheet.
        idle: range_nop.json.
        validation: A JSON list of the episodes whose trajectories are held out.
        skip_damaged: Whether iteration leaves out an episode that is malformed, and logs it.
    """
    found, source = _open(any_path(path))
    if not source.episodes:
        raise UserError(f"{found} holds no episode that can be used.")
    source = source._replace(data=any_path(data) if data else source.data, camera=camera or source.camera)
    side_files = read_side_files(masks, quality, idle, validation)
    for file, names in zip((masks, quality, idle, validation), side_files, strict=True):
        if file and not any(
            name in names or trajectory_of(name) in names for name in map(source.name, range(source.episodes))
        ):
            raise UserError(f"{file} names no episode of {found}, whose names are like {source.name(0)}.")
    return Annotations(found, source, side_files, skip_damaged)


def _open(path: Path) -> tuple[Path, Source]:
    """Each format's libraries are imported only if it is used."""
    if not path.exists():
        raise UserError(f"{path} does not exist. Check the path.")
    if path.suffix == ".mdb" or (path / "data.mdb").is_file():
        from robointer_jax.formats.lmdb_store import open_lmdb

        return path, open_lmdb(local_path(path if path.is_file() else path / "data.mdb"))
    if path.is_file() and path.suffix in (".pkl", ".pickle"):
        from robointer_jax.formats.raw import open_raw

        return path, open_raw(path)
    if (path / DESCRIPTION).is_file():
        return path, open_folder(path)
    kinds = "RoboInter's LMDB, raw pickle or LeRobot folder, a folder of `visuomotor annotate`, or a recording"
    try:
        [dataset] = find_datasets(path)
    except NotDownloaded:
        raise
    except ValueError as error:
        raise NoAnnotations(f"{path} is not one set of annotations. Give {kinds}.") from error
    if dataset.format == "lerobot":
        from robointer_jax.formats.lerobot import open_lerobot

        return dataset.path, open_lerobot(dataset.path)
    if not ((folder := dataset.path / BESIDE_THE_SHARDS) / DESCRIPTION).is_file():
        raise NoAnnotations(f"{path} has no annotations. Give {kinds}; `visuomotor annotate` makes them.")
    return dataset.root, open_folder(folder)
