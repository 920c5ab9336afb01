"""`visuomotor imagine`: a video of the truth, the control and the prediction, side by side."""

import itertools
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np

from robointer_jax import drawing
from robointer_jax.annotation import TRACE_POINTS
from robointer_jax.control import Controls, control_video, controls_of
from robointer_jax.planner.config import AnnotatedConfig, AnnotationConfig
from robointer_jax.planner.inference import load_planner
from robointer_jax.settings import Imagining
from robointer_jax.sources import Data, open_data
from robointer_jax.world.inference import World, require_inside
from robointer_jax.world.stored import StoredWorld, open_world
from visuomotor.config import DataConfig
from visuomotor.data import frames, images
from visuomotor.data.images import Image
from visuomotor.data.video_writing import write_video
from visuomotor.errors import UserError
from visuomotor.progress import progress
from visuomotor.storage import any_path, local_path

log = logging.getLogger(__name__)

RECORDED, PLANNED, NONE = "recorded", "planned", "none"
_SHORTEST_SIDE, _USUAL_RATE = 288, 10
_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"


class Scene(NamedTuple):
    past: np.ndarray  # Frames at the model's stride, up to the present.
    instruction: str = ""
    truth: Iterator[Image] | None = None
    steps: int | None = None  # That the episode still has.
    controls: Controls | None = None
    actions: np.ndarray | None = None


def imagine(model: str, data: str | None, image: str | None, output: Path, wanted: Imagining) -> None:
    if output.suffix.lower() != ".mp4" or (data and output == any_path(data)):
        raise UserError(f"--output is {output}. Give an .mp4 that is not the data.")
    kind = wanted.trace.strip().lower() or (PLANNED if wanted.planner else "")
    drawn = None if kind in ("", RECORDED, PLANNED, NONE) else parse_trace(wanted.trace)
    if (kind == PLANNED) != bool(wanted.planner):
        raise UserError("--trace planned and --planner go together.")
    stored = open_world(model)
    opened = _dataset(stored, data, wanted) if data else None
    robot = wanted.source or (_known_source(stored, opened) if opened else "")
    world = World(stored, robot)
    if kind not in ("", NONE) and not world.config.takes("trace"):
        raise UserError(f"{model} was trained without traces. Leave --trace out, or train a model with them.")
    if opened:
        scene = _from_episode(world, opened, wanted, bool(robot))
    else:
        scene = Scene(images.read_image(local_path(image or ""))[None])
    instruction = wanted.instruction or scene.instruction
    length = world.steering(None, None, None, wanted.frames or None)[1]
    steps, given = length * world.stride, dict[str, Any]()
    if drawn is not None:
        given["trace"] = along(drawn, steps + 1)
    elif kind == PLANNED:
        given["trace"] = _padded(_planned(wanted.planner, scene.past[-1], instruction), steps + 1)
    elif kind != NONE:
        given = _recorded(world, scene, length, kind == RECORDED)
    conditions = [*["text"] * bool(instruction and world.config.takes("text")), *given]
    log.info(f"Conditions: {', '.join(conditions) or 'the past alone'}.")
    sampling = {name: value for name in ("steps", "guidance") if (value := getattr(wanted, name))}
    predicted = world.stream(scene.past, instruction, length=length, seed=wanted.seed, **given, **sampling)
    rate = (world.source.rate_hz or _USUAL_RATE) / world.stride
    write_video(output, _panels(world, scene, given, predicted, length), rate, crf="18")


def parse_trace(text: str) -> np.ndarray:
    """Pairs of numbers, among any spaces, commas, semicolons and brackets."""
    words = re.split(r"[\s,;()\[\]]+", f" {text} ")[1:-1]
    if len(words) < 4 or len(words) % 2 or not all(re.fullmatch(_NUMBER, word) for word in words):
        raise UserError(
            f'--trace is {text[:80]!r}. Give {RECORDED}, {PLANNED}, {NONE}, or two or more points such as "0.5,0.3 '
            '0.6,0.5", with x and y in fractions of the image.'
        )
    require_inside(points := np.array(words, float).reshape(-1, 2), "trace")
    return points


def along(points: np.ndarray, count: int) -> np.ndarray:
    """With the same time between each point and the next."""
    return np.stack([np.interp(np.linspace(0, len(x) - 1, count), np.arange(len(x)), x) for x in points.T], axis=1)


def _padded(values: np.ndarray, count: int) -> np.ndarray:
    return np.concatenate([values[:count], np.full((max(count - len(values), 0), *values.shape[1:]), np.nan)])


def _planned(planner: str, image: Image, instruction: str) -> np.ndarray:
    model = load_planner(planner)
    if not model.habits.plan or "trace" not in model.habits.plan.names:
        raise UserError(f"The planner {planner} writes no trace. Train one with that among its plan.fields.")
    if not instruction:
        raise UserError("A planner needs to know the task. Give --instruction.")
    if (trace := (model.plan(image, instruction) or {}).get("trace")) is None:
        raise UserError("The planner's answer has no valid trace. `visuomotor ask --plan` shows what it writes.")
    return trace


def _recorded(world: World, scene: Scene, length: int, needs_trace: bool) -> dict[str, np.ndarray]:
    """All that the episode has and the model takes."""
    if needs_trace and not (scene.controls and np.isfinite(scene.controls.path).any()):
        raise UserError("There is no recorded trace. Give --data with annotations, or another --trace.")
    steps, given = length * world.stride, dict[str, np.ndarray]()
    if scene.steps is not None and steps > scene.steps:
        pace = world.predictor.model.vae.pace
        most = scene.steps // (world.stride * pace) * pace
        remedy = f"The nearest valid --frames is {most}" if most else "Give an earlier --step"
        raise UserError(f"{length} frames take {steps} steps, and the episode has {scene.steps} more. {remedy}.")
    for name, values in zip(("points", "trace"), scene.controls or (), strict=False):
        values = _padded(values, steps + 1)
        given[name] = np.where(((values < 0) | (values > 1)).any(-1, keepdims=True), np.nan, values)
    given |= {"actions": scene.actions[:steps]} if scene.actions is not None else {}
    return {name: values for name, values in given.items() if world.config.takes(name)}


def _dataset(stored: StoredWorld, path: str, wanted: Imagining) -> Data:
    """One that the model trained on is read as it was then."""
    settings = DataConfig(wanted.camera, skip_damaged=stored.model.config.data.skip_damaged)
    config = AnnotatedConfig(data=settings, annotations=AnnotationConfig(wanted.frames_from, wanted.masks))
    try:
        data = open_data([path], config, {one["name"]: one for one in stored.record["sources"]})
    except UserError as error:  # Its messages name a config's keys.
        text = str(error).replace("--config.annotations.frames", "--frames-from")
        raise UserError(text.replace("--config.data.camera", "--camera")) from error
    if len(data.sources) > 1:
        raise UserError(f"{path} holds {len(data.sources)} datasets. Give one of them.")
    return data


def _known_source(stored: StoredWorld, data: Data) -> str:
    """The model's source with the dataset's content, or else its name, or ''."""
    by_content = [one.name for one in stored.sources if one.content == data.contents[0]]
    return next(iter(by_content + [one.name for one in stored.sources if one.name == data.sources[0].dataset.name]), "")


def _from_episode(world: World, data: Data, wanted: Imagining, knows_robot: bool) -> Scene:
    """An unknown robot's actions are left out."""
    dataset, notes = data.sources[0].dataset, data.notes[0]
    if wanted.episode >= len(dataset):
        raise UserError(f"--episode is {wanted.episode}. The nearest valid value is {len(dataset) - 1}.")
    episode, stride = dataset[wanted.episode], world.stride
    if (step := wanted.step) >= len(episode):
        raise UserError(f"--step is {step}. The nearest valid value is {len(episode) - 1}.")
    annotation = notes.annotation(episode.number) if notes else None
    return Scene(
        episode.frames(episode.camera, [max(step - stride * back, 0) for back in range(world.past)][::-1]),
        data.instruction(0, episode.number),
        frames.read_rgb(episode, episode.camera, range(step, len(episode), stride)),
        len(episode) - 1 - step,
        Controls(*(part[step:] for part in controls_of(annotation))) if annotation else None,
        episode.standard_actions[step:] if knows_robot and dataset.action_dim else None,
    )


def _panels(
    world: World, scene: Scene, given: dict[str, np.ndarray], predicted: Iterator[Image], length: int
) -> Iterator[Image]:
    """From the present on. Where there is no truth, the present stands in, dimmed."""
    present, steps = scene.past[-1], length * world.stride + 1
    scale = max(_SHORTEST_SIDE, world.size) / min(present.shape[:2])
    height, width = (
        min(2 * round(side * scale / 2), 4 * max(_SHORTEST_SIDE, world.size)) for side in present.shape[:2]
    )
    marks = given.get("points", np.zeros((0, 0, 2))), given.get("trace", np.zeros((0, 2)))
    controls, truths = Controls(*(_padded(part, steps) for part in marks)), scene.truth or iter([present])
    with progress("Imagining", length + 1, "frames") as advance:
        for number, frame in enumerate(itertools.chain([images.resize(present, world.size)], predicted)):
            step, truth = number * world.stride, next(truths, None)
            panels = {
                "truth" if truth is not None else "no truth": present // 2 if truth is None else truth,
                "control": control_video(controls, [max(step - TRACE_POINTS, 0), step], (height, width))[1],
                "prediction" if number else "present": frame,
            }
            shown = [_panel(panel, title, width, height) for title, panel in panels.items()]
            yield np.hstack(shown)
            advance()


def _panel(image: Image, title: str, width: int, height: int) -> Image:
    image = cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA if len(image) > height else cv2.INTER_CUBIC)
    drawing.caption(image, title)
    return image
