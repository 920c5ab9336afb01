"""Meta-World demonstrations by its scripted experts."""

import dataclasses
import json
import os
import sys
import warnings
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import grain
import numpy as np
from jaxtyping import Float, UInt8

from visuomotor.data.formats.rlds_writer import Steps, write_rlds
from visuomotor.errors import UserError
from visuomotor.sim.recording import Recording
from visuomotor.storage import PathLike

NOISE_MEMORY = 0.9  # Correlation of the action noise between neighbouring steps.
STEPS_AFTER_SUCCESS = 12


def record(path: PathLike, recording: Recording) -> Path:
    """Writes demonstrations as RLDS, with the tasks in turn. An interrupted recording resumes."""
    scenes = {task: _Scene(task, recording) for task in recording.tasks}
    plan = [(task, number) for number in range(recording.episodes) for task in recording.tasks]
    episodes: Any = grain.MapDataset.source(plan).map(lambda job: scenes[job[0]].demonstrate(job[1]))
    recipe = f"Meta-World demonstrations: {json.dumps(dataclasses.asdict(recording))}"
    try:
        return write_rlds(path, episodes, recipe=recipe)
    finally:
        for scene in scenes.values():
            scene.renderer.close()


def _import_simulator() -> tuple[Any, Any, Any]:
    if sys.platform == "linux":
        os.environ.setdefault("MUJOCO_GL", "egl")  # Renders without a screen.
    try:
        import mujoco
        from metaworld.env_dict import ALL_V3_ENVIRONMENTS
        from metaworld.policies import ENV_POLICY_MAP
    except ModuleNotFoundError as error:
        raise UserError('Recording needs Meta-World. In the checkout, run: pip install ".[sim]"') from error
    except (ImportError, AttributeError, RuntimeError) as error:
        raise _no_opengl(error) from error
    return mujoco, ALL_V3_ENVIRONMENTS, ENV_POLICY_MAP


def _no_opengl(error: Exception) -> UserError:
    return UserError(
        f"MuJoCo cannot start OpenGL ({error}). On Debian or Ubuntu, run: apt-get install libegl1 libgl1-mesa-dri "
        "libopengl0. MUJOCO_GL chooses another backend."
    )


def _require_among(what: str, name: str, known: Sequence[str]) -> None:
    if name not in known:
        raise UserError(f"Meta-World has no {what} '{name}'. Choose from: {', '.join(known)}.")


class _Scene:
    """One task's environment, expert and renderer."""

    def __init__(self, task: str, recording: Recording) -> None:
        self.mujoco, environments, experts = _import_simulator()
        _require_among("task", task, sorted(name.removesuffix("-v3") for name in environments))
        self.task, self.recording, self.expert = task, recording, experts[f"{task}-v3"]()
        self.env = env = environments[f"{task}-v3"]()
        # Fresh, seeded goals in place of the benchmark's fifty; the expert has to see them.
        env._freeze_rand_vec, env._set_task_called, env.seeded_rand_vec = False, True, True
        env._partially_observable = False
        env.__dict__.pop("sawyer_observation_space", None)

        model = env.model
        _require_among("camera", recording.camera, [model.camera(i).name for i in range(model.ncam)])
        model.camera(recording.camera).fovy[:] /= recording.zoom
        model.vis.quality.offsamples = 0
        model.vis.global_.offwidth = model.vis.global_.offheight = recording.size
        try:
            self.renderer = self.mujoco.Renderer(model, recording.size, recording.size)
        except Exception as error:  # Each OpenGL backend has errors of its own.
            raise _no_opengl(error) from error
        for effect in (self.mujoco.mjtRndFlag.mjRND_SHADOW, self.mujoco.mjtRndFlag.mjRND_REFLECTION):
            self.renderer.scene.flags[effect] = False

    def demonstrate(self, number: int) -> Steps:
        """An episode that depends only on the recording's settings, the task and `number`."""
        rng = np.random.default_rng([self.recording.seed, zlib.crc32(self.task.encode()), number])
        frames, states, actions, rewards, solved = map(np.array, zip(*self._steps(rng), strict=True))
        return {
            "observation": {"image": frames, "state": states.astype(np.float32)},
            "action": actions.astype(np.float32),
            "reward": rewards.astype(np.float32),
            "success": solved,
            "language_instruction": self.task.replace("-", " "),
        }

    def _steps(self, rng: np.random.Generator) -> Iterator[tuple[Any, ...]]:
        self.env.seed(int(rng.integers(2**31)))
        observation, _ = self.env.reset()
        noise, since_success = rng.normal(size=3), 0
        for _ in range(self.recording.max_steps):
            # Drifting noise keeps the scene from giving the action away. The gripper gets none.
            noise = NOISE_MEMORY * noise + np.sqrt(1 - NOISE_MEMORY**2) * rng.normal(size=3)
            action = np.clip(self._expert_action(observation) + np.append(self.recording.noise * noise, 0), -1, 1)
            frame, hand = self._render(), observation[:4].copy()  # The rest is the objects' poses and the goal.
            observation, reward, _, _, info = self.env.step(action.astype(np.float32))
            yield frame, hand, action, reward, bool(info["success"])
            since_success += bool(since_success or info["success"])
            if since_success > STEPS_AFTER_SUCCESS:
                return

    def _expert_action(self, observation: Float[np.ndarray, " values"]) -> Float[np.ndarray, " 4"]:
        with warnings.catch_warnings(action="ignore"):  # The experts warn whenever they saturate.
            return np.clip(self.expert.get_action(observation.copy()), -1, 1)

    def _render(self) -> UInt8[np.ndarray, "size size 3"]:
        self.mujoco.mj_forward(self.env.model, self.env.data)  # Poses are stale after a reset.
        self.renderer.update_scene(self.env.data, self.recording.camera)
        frame = self.renderer.render()
        return frame[::-1, ::-1] if self.recording.camera.startswith("corner") else frame  # These hang upside down.
