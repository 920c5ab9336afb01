"""The work that a project's marks call for: the gripper's track from the camera or the flow, and objects' masks."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from robointer_jax.annotate import motion, sam
from robointer_jax.annotate.calibration import Calibration, calibrate
from robointer_jax.annotate.gripper import project_gripper
from robointer_jax.annotate.robot_log import Log
from robointer_jax.annotation import KEY_POINTS, unknown
from robointer_jax.camera import EVERY_EPISODE, read_cameras
from robointer_jax.masks import Masks, write_masks
from robointer_jax.sheet import GRIPPER, Hand, Track
from visuomotor.errors import UserError
from visuomotor.files import digest
from visuomotor.progress import progress
from visuomotor.storage import any_path, remove_file

if TYPE_CHECKING:
    from robointer_jax.annotate.project import Project

log = logging.getLogger(__name__)

_BY_FLOW = "flow"
_OF_THE_HAND = ("gripper", "gripper_range", "position", "rotation", "rotation_form", "width", "finger", "fix")


class Job(NamedTuple):
    key: str
    object: int  # Or GRIPPER.
    stamp: str  # Changes with what it depends on.
    start: Callable[[], Iterator[None]]  # The work may be put aside, or dropped, wherever it yields.


class Measurer:
    def __init__(self, project: Project) -> None:
        self._project, settings = project, project.settings
        self.live: dict[tuple[str, int, str], dict[int, Masks]] = {}  # The frames so far, of each job under way.
        self._fits: dict[str, tuple[str, Calibration]] = {}
        size = project.dataset.cameras[settings.camera][::-1]
        self._given = read_cameras(any_path(settings.calibration), size) if settings.calibration else {}

    @functools.cached_property
    def tracker(self) -> sam.Tracker:
        return sam.Sam(self._project.settings.tracker, self._project.settings.tracker_size)

    def jobs(self, first: str = "") -> Iterator[Job]:
        """As the marks stand now, beginning with the episode `first`. Rejected episodes need nothing."""
        summaries = self._project.summaries
        fits = functools.cache(self._calibration)
        for key in sorted(summaries, key=lambda key: key != first):
            if (summary := summaries[key]).verdict == "rejected":
                continue
            fit = fits(self._setup_of(key))
            recipe = self._recipe(fit) if fit.camera else _BY_FLOW if summary.gripper_clicks else None
            # What was projected and accepted does not move when other episodes refine the camera.
            if summary.hand != recipe and not (summary.verdict == "accepted" and summary.hand not in (None, _BY_FLOW)):
                yield Job(key, GRIPPER, "", functools.partial(self._measure_hand, key, fit, recipe))
            for thing, stamp in summary.untracked.items():
                yield Job(key, thing, stamp, functools.partial(self._track, key, thing))

    def finish(self) -> None:
        jobs = list(self.jobs())
        for _, fit in list(self._fits.values())[:3]:
            log.info(fit.note)
        with progress("Tracking", len(jobs), "objects and grippers") as advance:
            for job in jobs:
                for frames, _ in enumerate(job.start(), 1):
                    advance(0, f"frame {frames:,}")
                advance()

    def still_wants(self, key: str, thing: int, stamp: str) -> bool:
        summary = self._project.summaries[key]
        return summary.verdict != "rejected" and summary.untracked.get(thing) == stamp

    def note_on(self, key: str) -> str:
        """Where the episode's gripper track comes from."""
        if fitted := self._fits.get(self._setup_of(key)):
            return fitted[1].note
        return (
            "" if self._project.settings.position else "Without --position, clicks on the gripper are followed by flow."
        )

    def _setup_of(self, key: str) -> str:
        is_own = self._project.settings.setups == "many" or (self._given and EVERY_EPISODE not in self._given)
        return key if is_own else EVERY_EPISODE

    def _log(self, key: str) -> Log:
        return self._project.read_log(self._project.episodes[key]).delayed(self._project.summaries[key].lag)

    def _calibration(self, setup: str) -> Calibration:
        project, settings = self._project, self._project.settings
        if not settings.position:
            return Calibration(None, np.zeros(3), "")
        members = {setup: project.summaries[setup]} if setup else dict(project.summaries)
        clicked = {
            key: one.gripper_clicks for key, one in members.items() if one.gripper_clicks and one.verdict != "rejected"
        }
        if self._fits.get(setup, ("",))[0] != (stamp := repr(clicked)):
            some = next(iter(members.values()))
            poses = [self._log(key).poses[click.frame] for key in clicked for click in clicked[key]]  # type: ignore[index]
            points = [[click.x, click.y] for clicks in clicked.values() for click in clicks]
            given = self._given.get(EVERY_EPISODE) or self._given.get(some.name)
            fit = calibrate(
                np.reshape(poses, (-1, 4, 4)), np.reshape(points, (-1, 2)), some.size, given, settings.reach
            )
            self._fits[setup] = stamp, fit
        return self._fits[setup][1]

    def _recipe(self, fit: Calibration) -> str:
        options = [getattr(self._project.settings, option) for option in _OF_THE_HAND]
        return digest(options, *(np.round(values, 6).tobytes() for values in (*(fit.camera or ()), fit.tool)))

    def _measure_hand(self, key: str, fit: Calibration, recipe: str | None) -> Iterator[None]:
        project, sheet, hand = self._project, self._project.sheet(key), None
        if fit.camera:
            points, boxes = project_gripper(self._log(key), fit.camera, fit.tool, project.settings)
        else:
            points, boxes = unknown(sheet.length, len(KEY_POINTS), 2), unknown(sheet.length, 2, 2)
            if clicks := sheet.marks.clicks_on(GRIPPER):
                points[:, 0] = motion.track_point(functools.partial(project.frame, key), sheet.length, clicks)
        if recipe:
            snaps, stamp = project.settings.fix in ("position", "both"), sheet.marks.stamp(GRIPPER)
            hand = Hand(stamp=stamp, boxes=boxes, key_points=points, recipe=recipe, snaps=snaps)
        project.update(key, lambda sheet: sheet.changed(hand=hand))
        yield from ()

    def _track(self, key: str, thing: int) -> Iterator[None]:
        project, sheet = self._project, self._project.sheet(key)
        if not (stamp := sheet.marks.untracked(sheet.objects).get(thing)):
            return
        frames, done = functools.partial(project.frame, key), self.live.setdefault((key, thing, stamp), {})
        try:
            for frame, mask in self.tracker(frames, sheet.length, sheet.marks.clicks_on(thing)):
                done[frame] = Masks.of_one([mask])
                yield
            if len({one.bits.shape for one in done.values()}) > 1:
                raise UserError(f"The frames of {sheet.name} differ in size, so nothing can be tracked through them.")
            masks = Masks.of_one(done[frame][0][0] for frame in range(sheet.length))
            write_masks(project.folder.masks_file(sheet, thing), masks)
            track = Track(stamp=stamp, boxes=masks.boxes()[0])
            project.update(key, lambda now: now.changed(objects=now.objects | {thing: track}))
        finally:
            self.live.pop((key, thing, stamp), None)
        if (replaced := sheet.objects.get(thing)) and replaced.stamp != stamp:
            remove_file(project.folder.masks_file(sheet, thing, replaced.stamp))
