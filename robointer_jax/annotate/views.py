"""What the review page is sent."""

import functools
from typing import Any

import cv2
import numpy as np

from robointer_jax.annotate.background import Background
from robointer_jax.annotate.project import Project
from robointer_jax.annotation import TRACE_POINTS, Skill
from robointer_jax.drawing import COLOURS
from robointer_jax.masks import Masks
from robointer_jax.sheet import MAX_OBJECTS, MAX_TEXT, as_json
from visuomotor.data import images
from visuomotor.errors import Damaged


class Views:
    def __init__(self, project: Project, background: Background) -> None:
        self._project, self._background = project, background
        self._stored_masks = functools.lru_cache(2)(self._read_masks)

    def listing(self) -> dict[str, Any]:
        episodes = [[key, summary.name, summary.verdict] for key, summary in self._project.summaries.items()]
        limits = {"trace": TRACE_POINTS, "text": MAX_TEXT, "objects": MAX_OBJECTS}
        return {
            "name": self._project.dataset.name,
            "episodes": episodes,
            "skills": list(Skill),
            "colours": COLOURS,
            "limits": limits,
        }

    def episode(self, key: str) -> dict[str, Any]:
        writes = self._project.summaries[key].writes  # Taken first, so that the page misses no later write.
        sheet = self._project.sheet(key)
        annotation = self._project.folder.annotation(sheet)
        return sheet.model_dump(include={"name", "length", "size", "revision", "marks", "lag"}, mode="json") | {
            "writes": writes,
            "object_box": as_json(annotation.object_boxes),
            "gripper_box": as_json(annotation.gripper_boxes),
            "path": as_json(annotation.path),
            "clips": [_plain(clip._asdict()) for clip in annotation.clips],
            "contacts": [_plain(contact._asdict()) for contact in annotation.contacts],
        }

    def status(self, key: str) -> dict[str, Any]:
        project, summary = self._project, self._project.summaries[key]
        work = " ".join(
            f"Tracking object {thing}: {len(done)} of {len(project.episodes[key])} frames."
            for thing, done in self._under_way(key).items()
        )
        fault = self._background.faults.get(key) or self._background.faults.get("", "")
        work = "" if fault or summary.verdict == "rejected" else work
        return {"writes": summary.writes, "work": work, "fault": fault, "camera": project.measurer.note_on(key)}

    def frame(self, key: str, frame: int) -> bytes:
        return images.encode_jpeg(self._project.frame(key, frame), 95)

    def masks(self, key: str, frame: int) -> bytes:
        """A transparent picture, which includes an object that is still being tracked."""
        stored = self._stored_masks(key, self._project.summaries[key].tracked)
        layers = [done[frame][0][0] for done in self._under_way(key).values() if frame in done]
        layers += [*stored[frame]] if stored else []
        covered = np.any(layers, axis=0) if layers else np.zeros((1, 1), bool)
        return cv2.imencode(".png", covered[..., None] * np.array([*COLOURS["masks"][::-1], 100], np.uint8))[
            1
        ].tobytes()

    def _under_way(self, key: str) -> dict[int, dict[int, Masks]]:
        untracked, live = self._project.summaries[key].untracked, self._project.measurer.live
        return {thing: live.get((key, thing, stamp), {}) for thing, stamp in untracked.items()}

    def _read_masks(self, key: str, version: object) -> Masks | None:
        try:
            return self._project.folder.annotation(self._project.sheet(key)).masks
        except Damaged as error:
            self._background.faults[key] = str(error)
            return None


def _plain(values: dict[str, Any]) -> dict[str, Any]:
    return {name: as_json(value) if isinstance(value, np.ndarray) else value for name, value in values.items()}
