"""LIBERO and LIBERO-Plus, by the protocol of openpi and OpenVLA. Both install as the package `libero`."""

import contextlib
import functools
import io
import re
import types
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from jaxtyping import Float

from visuomotor.backbones.torch_file import read_array
from visuomotor.data.images import Image
from visuomotor.errors import UserError
from visuomotor.files import read_json
from visuomotor.sim.metaworld_scene import render_without_a_screen
from visuomotor.sim.rollouts import Suite
from visuomotor.sim.settings import Rollout

STEP_LIMITS = {"spatial": 220, "object": 280, "goal": 300, "10": 520, "90": 400}
SUITES = [*(f"libero_{name}" for name in STEP_LIMITS), *(f"libero_plus_{name}" for name in list(STEP_LIMITS)[:4])]
WAIT_STEPS, WAITING = 10, [0.0] * 6 + [-1.0]  # While the objects, which start in the air, come to rest.
_SEED, _SIZE, _MOST_PLAIN_TASKS = 7, 256, 90
# Earlier releases of LIBERO-Plus make the instruction from a file name that ends with its perturbation.
_VARIANT = re.compile(r" (view -?\d.*|(table|tb|light|add) \d+|(moved )?level\d.*)$")
_INSTALL = "docs/rollouts.md says how to install it with its assets."


def suite(settings: Rollout, metadata: Mapping[str, Any]) -> Suite:
    if len(low := metadata.get("action_low", ())) == len(WAITING) and low[-1] >= 0:
        raise UserError(
            "This policy's gripper is never negative, so it could not open LIBERO's. If its data runs from 0 to 1, say "
            "what 1 means, with --gripper open or --gripper closed, to `serve` or to a local `rollout`."
        )
    if settings.perturb != "none":
        raise UserError("--perturb is for Meta-World. The libero_plus suites are LIBERO's perturbed variants.")
    is_plus, name = "_plus_" in settings.suite, settings.suite.replace("_plus", "")
    benchmark = _imported("benchmark")
    with contextlib.redirect_stdout(io.StringIO()):
        tasks = benchmark.get_benchmark_dict()[name]()
    if (tasks.n_tasks > _MOST_PLAIN_TASKS) != is_plus:
        installed, wanted = ("LIBERO", "LIBERO-Plus")[:: 1 if is_plus else -1]
        raise UserError(f"{settings.suite} needs {wanted}, and the package `libero` here is {installed}. {_INSTALL}")
    numbers = {task: number for number, task in enumerate(tasks.get_task_names())}
    if unknown := [task for task in settings.tasks if task not in numbers]:
        raise UserError(
            f"{settings.suite} has no task '{unknown[0]}'. Its tasks are such as: {', '.join(list(numbers)[:10])}."
        )
    categories = _categories(Path(benchmark.__file__).with_name("task_classification.json"), name) if is_plus else {}
    groups = {task: categories.get(task, "other" if is_plus else task) for task in settings.tasks or numbers}
    episodes, limit = settings.episodes or (1 if is_plus else 50), settings.max_steps or STEP_LIMITS[name.split("_")[1]]

    def make(task: str) -> _Episodes:
        if len(states := initial_states(tasks, numbers[task])) < episodes:
            raise UserError(f"{task} has {len(states)} initial states. Set --episodes to that or less.")
        return _Episodes(
            tasks.get_task_bddl_file_path(numbers[task]),
            _VARIANT.sub("", tasks.get_task(numbers[task]).language),
            states,
            settings.seed,
        )

    # robosuite 1.4 does not switch OpenGL contexts, so two of its environments cannot share a process.
    return Suite(groups, episodes, limit, settings.replan or 5, len(WAITING), 1, make)


def initial_states(tasks: Any, number: int) -> Float[np.ndarray, "episodes values"]:
    """LIBERO finds the file, and reads it with our restricted reader in place of `torch.load`."""
    reader = types.SimpleNamespace(load=lambda path, **_: read_array(Path(path)))
    with mock.patch.object(_imported("benchmark"), "torch", reader):
        return tasks.get_task_init_states(number)


def _categories(path: Path, name: str) -> dict[str, str]:
    return {task["name"]: task["category"] for task in read_json(path).get(name, ())} if path.exists() else {}


@functools.cache
def _imported(part: str) -> Any:
    render_without_a_screen()
    try:
        return __import__(f"libero.libero.{part}", fromlist=[part])
    except ImportError as error:
        raise UserError(f"LIBERO cannot be imported ({error}). {_INSTALL}") from error


def axis_angle(quaternion: Float[np.ndarray, " 4"]) -> Float[np.ndarray, " 3"]:
    """From (x, y, z, w). As in robosuite, the angle runs to 2 pi: the hand points down, at about pi."""
    w = np.clip(quaternion[3], -1, 1)
    return quaternion[:3] * 2 * np.arccos(w) / sine if (sine := np.sqrt(1 - w * w)) else np.zeros(3)


class _Episodes:
    def __init__(self, scene: str, instruction: str, states: Float[np.ndarray, "episodes values"], seed: int) -> None:
        self._instruction, self._states, self._seed = instruction, states, _SEED + seed
        environment = _imported("envs").OffScreenRenderEnv
        try:
            self._env = environment(bddl_file_name=scene, camera_heights=_SIZE, camera_widths=_SIZE)
        except (OSError, ValueError) as error:
            raise UserError(f"LIBERO cannot build {Path(scene).stem} ({error}). {_INSTALL}") from error

    def reset(self, number: int) -> None:
        """Episode i starts from state i. The furniture is not part of a state, so it is seeded for each."""
        self._env.seed(self._seed + 1000 * number)
        self._env.reset()
        self._observation = self._env.set_init_state(self._states[number])
        for _ in range(WAIT_STEPS):
            self.step(np.array(WAITING))

    def observe(self) -> dict[str, Any]:
        seen = self._observation
        state = np.concatenate(
            [seen["robot0_eef_pos"], axis_angle(seen["robot0_eef_quat"]), seen["robot0_gripper_qpos"]]
        )
        frames = {"observation/image": self.picture(), "observation/wrist_image": self.picture("robot0_eye_in_hand")}
        return frames | {"observation/state": state, "prompt": self._instruction}

    def picture(self, camera: str = "agentview") -> Image:
        """Turned by 180 degrees, as the published training sets are. Nothing else turns a frame."""
        return np.ascontiguousarray(self._observation[f"{camera}_image"][::-1, ::-1])

    def step(self, action: Float[np.ndarray, " 7"]) -> bool:
        self._observation, _, done, _ = self._env.step(action.tolist())
        return bool(done)

    def close(self) -> None:
        self._env.close()
