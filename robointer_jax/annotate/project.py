"""A folder of annotations in the making, beside the dataset that they describe."""

import contextlib
import dataclasses
import logging
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import pydantic

from robointer_jax.annotate import motion, proposals
from robointer_jax.annotate.measuring import Measurer
from robointer_jax.annotate.robot_log import LogReader, known_settings
from robointer_jax.annotation import MAX_FRAMES, Annotation
from robointer_jax.camera import with_angles
from robointer_jax.footage import chosen_camera, episode_name, film_id
from robointer_jax.formats.folder import DESCRIPTION, Folder
from robointer_jax.formats.released import trajectory_of
from robointer_jax.outputs import claim_output
from robointer_jax.settings import Annotating
from robointer_jax.sheet import GRIPPER, MAX_TEXT, Click, Marks, Sheet, Verdict
from visuomotor.data import frames
from visuomotor.data.dataset import Dataset, Episode
from visuomotor.data.images import Image
from visuomotor.data.opening import open_dataset
from visuomotor.errors import UserError, first_fault
from visuomotor.files import digest
from visuomotor.progress import progress
from visuomotor.settings import validate
from visuomotor.storage import PathLike, any_path, local_path

log = logging.getLogger(__name__)

_OF_THE_LOG = ("gripper", "gripper_range", "position", "rotation", "rotation_form", "fix")


class Conflict(UserError):
    """An edit was made to marks that have changed since."""


class Summary(NamedTuple):
    """What is kept in memory of each sheet."""

    name: str
    verdict: Verdict
    size: tuple[int, int]
    lag: int
    gripper_clicks: list[Click]
    hand: str | None  # The recipe of its gripper's track, if that follows the present clicks.
    tracked: tuple[tuple[int, str], ...]  # Objects, with their stamps.
    untracked: dict[int, str]
    writes: int


class Project:
    """Safe to use from several threads. Each change is on the disk when its call returns."""

    def __init__(self, dataset: Dataset, folder: Folder, settings: Annotating) -> None:
        self.dataset, self.folder, self.settings = dataset, folder, settings
        self.read_log = LogReader(dataset, settings)
        self.summaries: dict[str, Summary] = {}
        self.episodes: dict[str, Episode] = {}
        self._keys: dict[int | str, str] = {}
        self.measurer = Measurer(self)
        self._lock = threading.Lock()

    def sheet(self, key: str) -> Sheet:
        return self.folder.read(key, Sheet)

    def frame(self, key: str, frame: int) -> Image:
        return self.episodes[key].frames(self.settings.camera, [frame])[0]

    def update(self, key: str, change: Callable[[Sheet], Sheet]) -> Sheet:
        with self._lock:
            try:
                sheet = change(self.sheet(key))
            except pydantic.ValidationError as error:
                raise UserError(
                    f"This cannot be marked in {self.summaries[key].name}: {first_fault(error)}."
                ) from error
            self.folder.write(sheet)
            self._remember(sheet)
            return sheet

    def edit(self, key: str, marks: Marks, revision: int) -> Sheet:
        """Replaces the marks of this revision, and no others."""

        def change(sheet: Sheet) -> Sheet:
            if sheet.revision != revision:
                raise Conflict(f"{sheet.name} was changed elsewhere, so this edit was not saved.")
            return sheet.changed(marks=marks, revision=revision + 1)

        return self.update(key, change)

    def mark(self, episode: int | str, **marks: Any) -> None:
        """Sets an episode's `instruction`, `clips`, `clicks` or `verdict`."""
        self._change_marks(episode, lambda old: old.changed(**marks))

    def click(self, episode: int | str, frame: int, x: float, y: float, object: int = 1, inside: bool = True) -> None:
        """On an object, or with `object=0` between the fingertips. The same click again changes nothing."""

        def change(old: Marks) -> Marks:
            click = Click(frame=frame, x=x, y=y, object=object, inside=inside)
            return old.changed(clicks=tuple(dict.fromkeys([*old.clicks, click])))

        self._change_marks(episode, change)

    def measure(self) -> None:
        """Tracks and projects all that the marks call for, and is not yet done."""
        self.measurer.finish()

    def annotation(self, episode: int | str) -> Annotation:
        return self.folder.annotation(self.sheet(self._key_of(episode)))

    def _change_marks(self, episode: int | str, change: Callable[[Marks], Marks]) -> None:
        self.update(self._key_of(episode), lambda old: old.changed(marks=change(old.marks), revision=old.revision + 1))

    def _key_of(self, episode: int | str) -> str:
        """From its number in the dataset, or its name."""
        if (key := self._keys.get(episode)) is None:
            raise UserError(f"{self.folder.path} has no episode {episode!r}.")
        return key

    def _remember(self, sheet: Sheet) -> None:
        marks, hand, before = sheet.marks, sheet.hand, self.summaries.get(sheet.key)
        self.summaries[sheet.key] = Summary(
            sheet.name,
            marks.verdict,
            sheet.size,
            sheet.lag,
            marks.clicks_on(GRIPPER),
            hand.recipe if hand and hand.stamp == marks.stamp(GRIPPER) else None,
            tuple((thing, track.stamp) for thing, track in sheet.tracked.items()),
            marks.untracked(sheet.objects),
            before.writes + 1 if before else 0,
        )

    def take_in(self, is_log_new: bool) -> None:
        """Gives each episode a sheet. Read another way, the log replaces the proposals that nobody has edited."""
        dataset, stored = self.dataset, set(self.folder.keys())
        is_filmed = dataset.filmed_by(self.settings.camera)
        for episode in (episode for episode in dataset if is_filmed[episode.number]):
            key = film_id(episode, self.settings.camera)
            if episode.number < (self.settings.episodes or len(dataset)) or key in stored:
                self.episodes.setdefault(key, episode)
                self._keys |= {episode.number: key, episode_name(episode): key}
        if stored and not stored & set(self.episodes):
            raise UserError(f"{self.folder.path} annotates another dataset than {dataset.path}. Choose a new folder.")
        with progress("Reading the robot's log", len(self.episodes), "episodes") as advance:
            for key, episode in self.episodes.items():
                old = sheet = self.sheet(key) if key in stored else None
                if not old or (is_log_new and old.marks.verdict != "accepted"):
                    sheet = self._proposed(key, episode)
                    if old and old.revision:
                        sheet = old.changed(lag=sheet.lag, poses=sheet.poses, active=sheet.active)
                assert sheet
                kept = {
                    n: one for n, one in sheet.objects.items() if self.folder.masks_file(sheet, n, one.stamp).exists()
                }
                if sheet is not old or sheet.name != episode_name(episode) or len(kept) < len(sheet.objects):
                    self.folder.write(sheet := sheet.changed(name=episode_name(episode), objects=kept))
                self._remember(sheet)
                advance()

    def _proposed(self, key: str, episode: Episode) -> Sheet:
        camera, logged, name = self.settings.camera, self.read_log(episode), episode_name(episode)
        if len(episode) > MAX_FRAMES:
            raise UserError(f"{name} has {len(episode):,} frames, and the limit is {MAX_FRAMES:,}. Cut it into parts.")
        lag = 0
        if self.settings.fix in ("time", "both") and logged.poses is not None:
            lag = motion.video_lag(frames.read_rgb(episode, camera, range(len(episode))), logged.poses[:, :3, 3])
        motions = self.dataset.index["place" if "place" in self.dataset.index else "id"]  # The same for each camera.
        poses, opening = logged.delayed(lag)
        return Sheet(
            name=name,
            trajectory=trajectory_of(name) if trajectory_of(name) != name else f"{int(motions[episode.number]):016x}",
            film_id=key,
            held_out=self.dataset.reserved[episode.number],
            size=next(frames.read_stored(episode, camera, [0])).shape[1::-1],
            length=len(episode),
            marks=Marks(
                instruction=episode.instruction[:MAX_TEXT], clips=proposals.propose_clips(opening, len(episode))
            ),
            lag=lag,
            active=None if poses is None else proposals.active_range(poses[:, :3, 3], opening),
            poses=None if poses is None else with_angles(poses),
        )


@contextlib.contextmanager
def open_project(data: PathLike, workdir: PathLike, skip_damaged: bool = False, **given: Any) -> Iterator[Project]:
    """Starts annotating a dataset, or goes on. `given` are the command's options, and the folder remembers them."""
    validate(Annotating, given)
    dataset, folder = open_dataset(data, skip_damaged=skip_damaged), Folder(local_path(workdir))
    if str(folder.path).startswith(f"{dataset.root}/") or folder.path == dataset.root:
        raise UserError(f"{folder.path} is inside the dataset, which is never written to. Choose another --workdir.")
    if given.get("calibration"):
        given["calibration"] = str(any_path(given["calibration"]))
    with claim_output(folder.path, "annotate", DESCRIPTION):
        before = folder.description() if (folder.path / DESCRIPTION).exists() else {}
        if before and not before.get("data"):
            raise UserError(f"{folder.path} holds a simulator's exact annotations. Choose another --workdir.")
        given = before.get("settings", {}) | given
        settings = validate(Annotating, known_settings(dataset) | given)
        camera = chosen_camera(dataset, settings.camera or before.get("camera", ""))
        if before.get("camera", camera) != camera:
            raise UserError(f"{folder.path} annotates the camera {before['camera']}. Use a new folder for {camera}.")
        if not settings.position and (settings.calibration or settings.rotation or settings.fix != "none"):
            raise UserError("--calibration, --rotation and --fix need the hand's --position, such as state[0:3].")
        project = Project(dataset, folder, dataclasses.replace(settings, camera=camera))
        if project.read_log(dataset[0]).opening is None and dataset.fields:
            log.warning("No gripper signal is known, so no clips are proposed. Name one with --gripper.")
        recipe = digest([getattr(settings, option) for option in _OF_THE_LOG])
        if not before:
            folder.describe(str(any_path(data)), camera, settings=given, log="")
        project.take_in(is_log_new=before.get("log") != recipe)
        folder.describe(str(any_path(data)), camera, settings=given, log=recipe)
        yield project
