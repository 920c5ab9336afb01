"""A trained policy, for use on a robot's observations."""

import collections
import contextlib
import functools
import logging
import time
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Float32

from visuomotor.errors import UserError
from visuomotor.nn.calls import in_calls
from visuomotor.nn.precision import resolve_dtype
from visuomotor.policy import requests
from visuomotor.policy.backbones import Observation
from visuomotor.policy.config import PolicyConfig, Sizes, without_recomputing
from visuomotor.policy.labels import find_target
from visuomotor.policy.model import PolicyModel, build_model
from visuomotor.policy.robot import Robot, stored_robots, widened
from visuomotor.policy.senses import framed, open_senses
from visuomotor.policy.weights import on_devices, read_variables
from visuomotor.presets import find_system
from visuomotor.settings import validate
from visuomotor.storage import PathLike
from visuomotor.train.compilation import use_compilation_cache
from visuomotor.train.run_folder import Run, open_run

log = logging.getLogger(__name__)

_LIBERO_SIGNS = {"open": -1, "closed": 1}
_act = jax.jit(PolicyModel.act, static_argnums=0)


class Network:
    """A run's latest weights, with the preprocessing that it recorded."""

    def __init__(self, run: Run) -> None:
        use_compilation_cache()
        self.run, self.step, self.config = run, run.latest()[1], validate(PolicyConfig, run.record["config"])
        self.robots, self.senses = stored_robots(run.record, run.path), open_senses(self.config, run.backbone)
        if "sizes" not in run.record or run.record["inputs"].get("resize") != self.senses.method:
            raise UserError(
                f"{run.path} lacks its sizes, or resizes frames in a way unknown here. Restore its run.json."
            )
        self.sizes = validate(Sizes, run.record["sizes"])
        self.model = build_model(
            without_recomputing(self.config), self.sizes, find_target(self.config.target.kind).model, self.senses.vlm
        )
        self.variables, self._mesh = on_devices(read_variables(run, self.model), resolve_dtype(self.config.dtype))
        self.counts = collections.Counter[str]()

    def __call__(self, observation: Observation) -> Float32[np.ndarray, "batch horizon action"]:
        """Normalised chunks. Batches are padded to a power of two, so that few are compiled."""

        def act(*arrays: np.ndarray) -> Any:
            with jax.set_mesh(self._mesh) if self._mesh else contextlib.nullcontext():
                return _act(self.model, self.variables, dict(zip(observation, arrays, strict=True)))

        return in_calls(act, 1 << (len(observation["state"]) - 1).bit_length(), *observation.values())

    def respond(self, parsed: Sequence[requests.Request], robot: Robot) -> Float32[np.ndarray, "batch horizon action"]:
        senses, filmed = self.senses, np.tile(np.array(list(map(bool, robot.cameras)), bool), (len(parsed), 1))
        frames = np.zeros((*filmed.shape, senses.size, senses.size, 3), np.uint8)
        for row, slot in np.argwhere(filmed):
            frames[row, slot] = framed(senses, parsed[row].frames[slot])
        body = body_of(parsed, robot, self.sizes)
        states = list(body["state"][:, : len(robot.state_mean)])
        text = senses.text([one.instruction for one in parsed], filmed, states, stretch=True)
        return self({"text": text, "cameras": senses.see(frames), "filmed": filmed} | body)


def body_of(parsed: Sequence[requests.Request], robot: Robot, sizes: Sizes) -> Observation:
    return {
        "state": robot.standard_state(np.stack([one.state for one in parsed]), sizes.state),
        "dimensions": np.tile(widened(np.array(robot.dimensions), sizes.action), (len(parsed), 1)),
    }


class Policy:
    """Observations in, with openpi's keys, and chunks of commands out, as the robot's dataset stored them."""

    def __init__(self, network: Network, source: str = "", prompt: str = "", gripper: str = "") -> None:
        acting = {robot.name: (robot, scale) for robot, scale in network.robots if robot.dimensions}
        if not acting:
            raise UserError(f"{network.run.path} has seen only video. Fine-tune it on a robot's data, with init_from.")
        if (source := source or (next(iter(acting)) if len(acting) == 1 else "")) not in acting:
            raise UserError(f"Say which robot this is, with --source or source=. The run has: {', '.join(acting)}.")
        self.network, (self.robot, self._scale) = network, acting[source]
        self._prompt, self._gripper, self.counts = prompt or self.robot.instruction, gripper, network.counts
        if gripper not in ("", *_LIBERO_SIGNS):
            raise UserError(f"The gripper cannot be {gripper!r}. Say what its stored value 1 means: open or closed.")
        self._extremes = np.outer([-1, 1], np.ones(network.sizes.action))
        if gripper and (least := self.robot.commands(self._scale, self._extremes)[:, -1].min()) < -0.01:
            raise UserError(
                f"--gripper is for data whose gripper runs from 0 to 1, and this one's reaches {least:.2g}."
            )

    @functools.cached_property
    def metadata(self) -> dict[str, Any]:
        """Plain values only: a server sends this to each client."""
        robot, network = self.robot, self.network
        cameras = {
            keys[0]: [*robot.frames.get(name, (224, 224)), 3] for name, keys in requests.camera_keys(robot).items()
        }
        state = {keys[0]: [robot.state_fields[field]] for field, keys in requests.state_keys(robot).items()}
        limits = self._commands(self._extremes)
        return {
            "policy": f"{network.run.record['id']}/{network.step}/{robot.name}/{self._gripper}".rstrip("/"),
            "cameras": cameras,
            "state": state,
            "needs_prompt": self._prompt is None,
            "horizon": network.sizes.horizon,
            "action_dim": limits.shape[1],
            "action_low": limits.min(0).tolist(),
            "action_high": limits.max(0).tolist(),
            "recording": robot.recording,
        }

    def infer(self, observation: Mapping[str, Any]) -> dict[str, Any]:
        """As openpi's policies do: `actions` is float32 [horizon, dim]."""
        began = time.perf_counter()
        return {
            "actions": self.act([observation])[0],
            "policy_timing": {"infer_ms": 1e3 * (time.perf_counter() - began)},
            **self.counts,
        }

    def act(self, observations: Sequence[Mapping[str, Any]]) -> Float32[np.ndarray, "batch horizon dim"]:
        """`infer` for several observations at once."""
        if isinstance(observations, Mapping) or not len(observations):
            raise UserError("act() takes a list of one or more observations. infer() takes one.")
        parsed = [requests.parse_request(one, self.robot, self._prompt) for one in observations]
        chunks = self.network.respond(parsed, self.robot)
        if not np.isfinite(chunks).all():
            raise UserError(
                f"The policy's actions are not finite, so the weights in {self.network.run.path} are damaged."
            )
        return self._commands(chunks)

    def _commands(self, chunks: np.ndarray) -> np.ndarray:
        commands = self.robot.commands(self._scale, chunks)
        if self._gripper:
            commands[..., -1] = _LIBERO_SIGNS[self._gripper] * (2 * commands[..., -1] - 1)
        return commands

    def example(self) -> dict[str, Any]:
        """A blank observation with every key that this policy needs."""
        cameras = {key: np.zeros(shape, np.uint8) for key, shape in self.metadata["cameras"].items()}
        state = {key: np.zeros(shape, np.float32) for key, shape in self.metadata["state"].items()}
        return cameras | state | {requests.PROMPT: ""}


def load_policy(workdir: PathLike, source: str = "", prompt: str = "", gripper: str = "") -> Policy:
    """A run's latest weights, compiled and ready.

    Args:
        workdir: The run folder.
        source: The robot, if the run had several.
        prompt: The instruction for observations that have none. By default the training data's, if it had only one.
        gripper: `open` or `closed`, whichever 1 means in data whose last action runs from 0 to 1. Commands then have
            LIBERO's gripper: -1 when open and 1 when closed.
    """
    if not hasattr(system := find_system(name := (run := open_run(workdir)).record["config"].get("system")), "Network"):
        raise UserError(f"{run.path} is a run of {name}, not of a policy. Train one, such as uvt/small.")
    policy = Policy(system.Network(run), source, prompt, gripper)
    if note := run.unfinished():
        log.warning(f"{run.path}: {note}")
    policy.infer(policy.example())
    policy.counts.clear()
    return policy
