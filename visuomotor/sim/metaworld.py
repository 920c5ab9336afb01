"""Meta-World: demonstrations by its scripted experts, and a suite of unseen goals for policies."""

import functools
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import grain
import numpy as np
from jaxtyping import Float

from visuomotor.data import distractor, images
from visuomotor.errors import UserError
from visuomotor.settings import validate
from visuomotor.sim.metaworld_scene import MAX_STEPS, Scene, require_task
from visuomotor.sim.recording import Recording
from visuomotor.sim.rollouts import Suite
from visuomotor.sim.settings import Rollout
from visuomotor.sim.truth import Truth
from visuomotor.storage import PathLike

NOISE_MEMORY = 0.9  # Correlation of the action noise between neighbouring steps.
STEPS_AFTER_SUCCESS = 12
JPEG_QUALITY = 95
_UNSEEN = 1  # Ends a rollout's seed, so that it is no recording's.


class Demonstration(NamedTuple):
    task: str
    trajectory: str  # The same in any recording that differs only in its cameras.
    steps: dict[str, Any]
    truth: Truth | None  # As the first camera sees it.


def record(path: PathLike, recording: Recording, annotate: Callable[..., None] | None = None) -> Path:
    """Writes demonstrations as RLDS, with the tasks in turn. An interrupted recording resumes.

    `annotate` gets the folder that becomes the dataset, and each episode's number and `Demonstration`.
    """
    from visuomotor.data.formats.rlds_writer import write_rlds

    scenes = {task: Scene(task, recording) for task in recording.tasks}
    plan = [(task, number) for number in range(recording.episodes) for task in recording.tasks]

    @functools.lru_cache(1)
    def demonstration(place: int) -> Demonstration:
        return _demonstration(scenes[plan[place][0]], recording, *plan[place], bool(annotate))

    def beside(folder: Path, place: int) -> None:
        if annotate:
            annotate(folder, place, demonstration(place))

    episodes: Any = grain.MapDataset.range(len(plan)).map(lambda place: demonstration(place).steps)
    try:
        return write_rlds(path, episodes, jpeg_quality=JPEG_QUALITY, recipe=recording.recipe, beside=beside)
    finally:
        for scene in scenes.values():
            scene.close()


def _rng(seed: int, task: str, *more: int) -> np.random.Generator:
    return np.random.default_rng([seed, zlib.crc32(task.encode()), *more])


def _demonstration(scene: Scene, recording: Recording, task: str, number: int, with_truth: bool) -> Demonstration:
    """An episode that depends only on the recording's settings, the task and `number`."""
    *columns, truths = zip(
        *_expert_steps(scene, recording, _rng(recording.seed, task, number), with_truth), strict=True
    )
    frames, states, actions, rewards, solved = map(np.array, columns)
    steps = {
        "observation": dict(zip(recording.cameras, frames.swapaxes(0, 1), strict=True)) | {"state": states},
        "action": actions.astype(np.float32),
        "reward": rewards.astype(np.float32),
        "success": solved,
        "language_instruction": scene.instruction,
    }
    truth = Truth(*map(np.array, zip(*truths, strict=True))) if with_truth else None
    return Demonstration(task, f"{task}/{recording.seed}/{number}", steps, truth)


def _expert_steps(scene: Scene, recording: Recording, rng: np.random.Generator, with_truth: bool) -> Iterator[Any]:
    scene.reset(rng)
    noise, since_success = rng.normal(size=3), 0
    for _ in range(recording.max_steps):
        # Drifting noise keeps the scene from giving the action away. The gripper gets none.
        noise = NOISE_MEMORY * noise + np.sqrt(1 - NOISE_MEMORY**2) * rng.normal(size=3)
        action = np.clip(scene.expert_action() + np.append(recording.noise * noise, 0), -1, 1)
        frames, hand = list(map(scene.render, recording.cameras.values())), scene.hand
        truth = scene.truth(recording.cameras["image"]) if with_truth else None
        reward, success = scene.step(action)
        yield frames, hand, action, reward, success, truth
        since_success += bool(since_success or success)
        if since_success > STEPS_AFTER_SUCCESS:
            return


def suite(settings: Rollout, metadata: Mapping[str, Any]) -> Suite:
    """With the cameras that the policy's data was recorded with, or else `record`'s defaults."""
    if not metadata.get("recording") and not settings.tasks:
        raise UserError(
            "This policy's data is not from `visuomotor record`. Choose its --suite, or name Meta-World's --tasks to "
            "use the default camera."
        )
    if settings.max_steps > MAX_STEPS:
        raise UserError(f"--max-steps is {settings.max_steps}, and Meta-World allows {MAX_STEPS}.")
    recording = validate(Recording, metadata.get("recording") or {})
    for task in (tasks := settings.tasks or recording.tasks):
        require_task(task)
    wanted = metadata.get("cameras")
    cameras = [name for name in recording.cameras if wanted is None or f"observation/{name}" in wanted]
    make = functools.partial(_Episodes, recording, cameras if metadata.get("recording") else ["image"], settings)
    protocol = settings.episodes or 25, settings.max_steps or 200, settings.replan
    return Suite(dict(zip(tasks, tasks, strict=True)), *protocol, 4, settings.environments, make)


class _Episodes:
    """Renders only when it is observed, and only the cameras that the policy looks at."""

    def __init__(self, recording: Recording, cameras: list[str], settings: Rollout, task: str) -> None:
        self.scene, self._names, self._cameras = Scene(task, recording), recording.cameras, cameras
        self._settings, self._task = settings, task
        self._film = distractor.load_film() if settings.perturb == "distractor" else None

    def reset(self, number: int) -> None:
        rng = _rng(self._settings.seed, self._task, number, _UNSEEN)
        [chance] = rng.spawn(1)  # So that a perturbation leaves the goal as it is.
        if change := {"camera": self.scene.move_cameras, "lighting": self.scene.relight}.get(self._settings.perturb):
            change(chance)
        self.scene.reset(rng)
        self._steps, self._seed = 0, int(chance.integers(2**31))

    def observe(self) -> dict[str, Any]:
        """Frames pass through JPEG, as recorded ones have."""
        frames = {
            f"observation/{name}": images.decode(images.encode_jpeg(self.picture(name), JPEG_QUALITY))
            for name in self._cameras
        }
        return frames | {"observation/state": self.scene.hand, "prompt": self.scene.instruction}

    def picture(self, name: str = "image") -> images.Image:
        frame = self.scene.render(self._names[name])
        return frame if self._film is None else distractor.distract(self._film, 1.0, frame, self._seed, self._steps)

    def step(self, action: Float[np.ndarray, " 4"]) -> bool:
        self._steps += 1
        return self.scene.step(action)[1]

    def close(self) -> None:
        self.scene.close()
