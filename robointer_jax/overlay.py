"""An annotation drawn over its frames. The review page uses the same colours."""

import urllib.parse
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np

from robointer_jax import drawing, plans
from robointer_jax.annotation import TRACE_POINTS, Annotation
from robointer_jax.control import control_video, controls_of
from robointer_jax.opening import Annotations
from robointer_jax.outputs import claim_output
from visuomotor.data import frames
from visuomotor.data.images import Image
from visuomotor.data.video_writing import write_video
from visuomotor.progress import progress
from visuomotor.storage import PathLike, local_path
from visuomotor.workers import in_order, worker_count

_SHORTEST_SIDE = 360  # Smaller frames are enlarged, so that lines do not hide a small object.


def overlaid(annotation: Annotation, frame: int, image: Image) -> Image:
    scale = -(-_SHORTEST_SIDE // min(image.shape[:2]))
    image = cv2.resize(image, [side * scale // 2 * 2 for side in image.shape[1::-1]])
    if annotation.masks:
        covered = cv2.resize(annotation.masks[frame].max(0).view(np.uint8), image.shape[1::-1]) > 0
        image[covered] = 0.65 * image[covered] + 0.35 * np.array(drawing.COLOURS["masks"])
    step = annotation.at(frame)
    image = plans.drawn(image, step._asdict())
    drawing.caption(image, f"{frame}  {step.subtask or step.skill or ''}"[:200].replace("\0", ""))
    return image


def write_videos(annotations: Annotations, path: PathLike) -> Path:
    """For each episode, its overlaid frames beside its control video."""
    folder, footage = local_path(path), annotations.footage

    def write(annotation: Annotation) -> None:
        steps, controls = range(len(annotation)), controls_of(annotation)

        def shown(frame: int, image: Image) -> Image:
            image, trail = overlaid(annotation, frame, image), [max(frame - TRACE_POINTS, 0), frame]
            return np.hstack([image, control_video(controls, trail, image.shape[:2])[1]])

        film = map(shown, steps, frames.read_rgb(footage.episode_of(annotation), footage.camera, steps))
        rate = footage.rate
        write_video(folder / f"{urllib.parse.quote(annotation.name, ' ')}.mp4", film, rate, preset="veryfast")

    with (
        claim_output(folder, "videos"),
        progress("Drawing", len(annotations), "episodes") as advance,
        ThreadPoolExecutor(worker_count(0)) as pool,
    ):
        filmed = (
            annotation for _, annotation in annotations.numbered(range(len(annotations)), filmed=True, masks=True)
        )
        for _ in in_order(pool, write, filmed):
            advance()
    return folder
