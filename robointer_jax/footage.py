"""Finds the frames that an annotation describes."""

import functools
import hashlib
from pathlib import PurePosixPath

from robointer_jax.annotation import Annotation
from visuomotor.data import frames
from visuomotor.data.dataset import Dataset, Episode
from visuomotor.errors import Damaged, NotDownloaded, UserError


def episode_name(episode: Episode) -> str:
    """A video's path without its suffix, RoboInter's `episode_name`, or else the episode's number."""
    dataset = episode.dataset
    if dataset.format == "video":
        return str(PurePosixPath(dataset.shards.names[episode.shard]).with_suffix(""))
    if "text/episode_name" in dataset.index and len(name := dataset.index.entry("text/episode_name", episode.number)):
        return name.tobytes().decode(errors="replace")
    return f"episode_{episode.number:06d}"


def film_id(episode: Episode, camera: str) -> str:
    """A hash of one camera's stored frames, which no other episode, field or camera changes. It names sheets."""
    index = episode.dataset.index
    rows = index.rows(f"frames/{camera}", *episode.steps)
    if frames.is_video(episode.dataset, camera):
        rows = index.entry(f"packets/{camera}", episode.number)[rows["packet"]]
    return hashlib.sha256(rows["crc"].astype("<u4").tobytes()).hexdigest()[:16]


def chosen_camera(dataset: Dataset, camera: str) -> str:
    """With a remedy in the options of this package's commands."""
    if not camera and not dataset.record.camera and len(dataset.camera_names) > 1:
        raise UserError(f"{dataset.name} has several cameras: {', '.join(dataset.camera_names)}. Choose with --camera.")
    if camera and not {camera, camera.replace("/", ".").rpartition(".")[2]} & set(dataset.camera_names):
        raise UserError(f"{dataset.name} has no camera '{camera}'. --camera may be: {', '.join(dataset.camera_names)}.")
    return dataset.camera_named(camera) if camera else dataset.camera


class Footage:
    def __init__(self, dataset: Dataset, camera: str) -> None:
        self.dataset, self.camera = dataset, chosen_camera(dataset, camera)

    @property
    def rate(self) -> float:
        """Frames a second, or those of RoboInter's release if the dataset does not say."""
        return self.dataset.record.rate_hz or 10

    def episode_of(self, annotation: Annotation) -> Episode:
        """By its content if the annotation was made from it, so that a dataset may grow. Otherwise by its name."""
        number = self._ids.get(annotation.film_id) if annotation.film_id else self._numbers.get(annotation.name)
        if number is None or not self._filmed[number]:
            raise NotDownloaded(f"{self.dataset.path} has no '{self.camera}' frames of the episode {annotation.name}.")
        if len(episode := self.dataset[number]) != len(annotation):
            raise Damaged(
                f"The episode {annotation.name} has {len(episode)} frames in {self.dataset.path}, and "
                f"{len(annotation)} in its annotation. Give the data that was annotated."
            )
        return episode

    @functools.cached_property
    def _filmed(self) -> list[bool]:
        return self.dataset.filmed_by(self.camera).tolist()

    @functools.cached_property
    def _ids(self) -> dict[str, int]:
        return {film_id(one, self.camera): one.number for one in self.dataset if self._filmed[one.number]}

    @functools.cached_property
    def _numbers(self) -> dict[str, int | None]:
        """A video is also known by its file's name alone. A name that several have finds none."""
        names, numbers = list(map(episode_name, self.dataset)), dict[str, int | None]()
        for number, name in enumerate(names):
            for form in {name, name.rpartition("/")[2]}:
                numbers[form] = None if form in numbers else number
        return numbers
