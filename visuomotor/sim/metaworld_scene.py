"""One Meta-World task with seeded goals, its scripted expert and its cameras."""

import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from visuomotor.data.images import Image
from visuomotor.errors import UserError, missing_extra
from visuomotor.sim.recording import Recording
from visuomotor.sim.truth import Truth, Witness

MAX_STEPS = 500  # Meta-World refuses any more.
_CAMERA_SHIFT, _CAMERA_TURN = 0.05, np.radians(3)


def render_without_a_screen() -> None:
    if sys.platform == "linux":
        os.environ.setdefault("MUJOCO_GL", "egl")


def _import_simulator() -> tuple[Any, Any, Any]:
    render_without_a_screen()
    try:
        import mujoco
        from metaworld.env_dict import ALL_V3_ENVIRONMENTS
        from metaworld.policies import ENV_POLICY_MAP
    except ModuleNotFoundError as error:
        raise missing_extra("This needs Meta-World", "sim") from error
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


def require_task(task: str) -> None:
    _require_among("task", task, sorted(name.removesuffix("-v3") for name in _import_simulator()[1]))


def _hangs_upside_down(camera: str) -> bool:
    return camera.startswith("corner")


class Scene:
    def __init__(self, task: str, recording: Recording) -> None:
        require_task(task)
        self._mujoco, environments, experts = _import_simulator()
        self.instruction, self._expert = task.replace("-", " "), experts[f"{task}-v3"]()
        self._env = env = environments[f"{task}-v3"]()
        # Fresh, seeded goals in place of the benchmark's fifty; the expert has to see them.
        env._freeze_rand_vec, env._set_task_called, env.seeded_rand_vec = False, True, True
        env._partially_observable = False
        env.__dict__.pop("sawyer_observation_space", None)

        model = env.model
        for camera in recording.cameras.values():
            _require_among("camera", camera, [model.camera(i).name for i in range(model.ncam)])
            model.camera(camera).fovy[:] /= recording.zoom
        self._witness = Witness(self._mujoco, model)
        model.vis.quality.offsamples = 0
        model.vis.global_.offwidth = model.vis.global_.offheight = recording.size
        self._poses, self._lights = (model.cam_pos.copy(), model.cam_quat.copy()), [x.copy() for x in self._colours()]
        try:
            self._renderer = self._mujoco.Renderer(model, recording.size, recording.size)
        except Exception as error:  # Each OpenGL backend has errors of its own.
            raise _no_opengl(error) from error
        for effect in (self._mujoco.mjtRndFlag.mjRND_SHADOW, self._mujoco.mjtRndFlag.mjRND_REFLECTION):
            self._renderer.scene.flags[effect] = False

    def reset(self, rng: np.random.Generator) -> None:
        self._env.seed(int(rng.integers(2**31)))
        self._observation, _ = self._env.reset()
        self._settle()

    @property
    def hand(self) -> Float[np.ndarray, " 4"]:
        """Its position and opening. The rest of Meta-World's observation is the objects' poses and the goal."""
        return self._observation[:4].astype(np.float32)

    def expert_action(self) -> Float[np.ndarray, " 4"]:
        with warnings.catch_warnings(action="ignore"):  # The experts warn whenever they saturate.
            return np.clip(self._expert.get_action(self._observation.copy()), -1, 1)

    def step(self, action: Float[np.ndarray, " 4"]) -> tuple[float, bool]:
        """The reward, and whether the task is solved."""
        self._observation, reward, _, _, info = self._env.step(action.astype(np.float32))
        self._settle()
        return reward, bool(info["success"])

    def _settle(self) -> None:
        """Poses are stale after a reset. This also warms the solver, so it must not depend on what is rendered."""
        self._mujoco.mj_forward(self._env.model, self._env.data)

    def render(self, camera: str) -> Image:
        self._renderer.update_scene(self._env.data, camera)
        frame = self._renderer.render()
        return frame[::-1, ::-1] if _hangs_upside_down(camera) else frame

    def truth(self, camera: str) -> Truth:
        self._renderer.enable_segmentation_rendering()
        try:
            return self._witness.observe(self._env.data, camera, self.render(camera), _hangs_upside_down(camera))
        finally:
            self._renderer.disable_segmentation_rendering()

    def move_cameras(self, rng: np.random.Generator) -> None:
        """Each fixed camera by 5 cm and 3 degrees from its own pose, in random directions. Call it before `reset`."""
        model = self._env.model
        model.cam_pos[:], model.cam_quat[:] = self._poses
        for camera in np.flatnonzero(model.cam_bodyid == 0):
            shift, axis = (direction / np.linalg.norm(direction) for direction in rng.normal(size=(2, 3)))
            model.cam_pos[camera] += _CAMERA_SHIFT * shift
            self._mujoco.mju_quatIntegrate(model.cam_quat[camera], axis, _CAMERA_TURN)

    def relight(self, rng: np.random.Generator) -> None:
        """All lights at 0.4 to 1.6 times their own strength, and each colour channel within 20% of that."""
        gain = rng.uniform(0.4, 1.6) * rng.uniform(0.8, 1.2, 3)
        for colours, own in zip(self._colours(), self._lights, strict=True):
            colours[:] = gain * own

    def _colours(self) -> list[np.ndarray]:
        model = self._env.model
        return [model.light_diffuse, model.light_ambient, model.vis.headlight.diffuse, model.vis.headlight.ambient]

    def close(self) -> None:
        # The renderer frees its textures in whichever OpenGL context is current, which may be another scene's.
        if context := self._renderer._gl_context:
            context.make_current()
            self._renderer._mjr_context.free()
        self._renderer.close()
