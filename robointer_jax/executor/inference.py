"""A trained executor, behind the interface of any policy."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import numpy as np
from flax.traverse_util import flatten_dict
from jaxtyping import Float32

from robointer_jax.executor.config import TRUTH, ExecutorConfig
from robointer_jax.executor.foresight import Foresight
from robointer_jax.executor.model import Batch, ExecutorModel
from robointer_jax.executor.planning import Planning
from robointer_jax.executor.prompts import Scene
from robointer_jax.executor.reading import Reader
from robointer_jax.planner.model import PlannerModel, on_host, open_model
from robointer_jax.world.stored import open_world
from visuomotor.backbones import hub
from visuomotor.backbones.pretrained import in_folder
from visuomotor.errors import UserError
from visuomotor.nn.calls import in_calls
from visuomotor.policy.config import Sizes, without_recomputing
from visuomotor.policy.inference import body_of
from visuomotor.policy.requests import Request
from visuomotor.policy.robot import Robot, stored_robots
from visuomotor.policy.weights import read_variables
from visuomotor.settings import validate
from visuomotor.train.compilation import use_compilation_cache
from visuomotor.train.run_folder import Run

PLANNER, WORLD = "planner", "world"  # Folders within the run's backbone.


def kept_planner(run: Run) -> PlannerModel | None:
    return open_model(run.backbone / PLANNER) if hub.has_model(run.backbone / PLANNER) else None


def kept_foresight(run: Run, config: ExecutorConfig) -> Foresight | None:
    world = open_world(run.backbone / WORLD) if config.foresight.world else None
    return Foresight(config, world) if config.foresight.is_on else None


class Network:
    def __init__(self, run: Run) -> None:
        use_compilation_cache()
        config = without_recomputing(validate(ExecutorConfig, run.record["config"]))
        self.run, self.step, self.config = run, run.latest()[1], config
        self.robots, self.sizes = stored_robots(run.record, run.path), validate(Sizes, run.record["sizes"])
        vlm = in_folder(run.backbone)
        model = ExecutorModel(config, self.sizes, vlm.shape, vlm.family.layout(vlm.shape))
        variables = on_host(flatten_dict(read_variables(run, model)))
        if tuned := variables.pop("vlm", None):
            vlm = dataclasses.replace(vlm, read=lambda: tuned)
        self._act = functools.partial(jax.jit(model.act), jax.device_put(variables))
        self.reader, self.planner, self.foresight = Reader(config, vlm), kept_planner(run), kept_foresight(run, config)
        self.planning = Planning(self.reader, self.planner)
        self.counts, self.can_plan = self.planning.counts, bool(self.planner or config.plans_itself)

    def __call__(self, batch: Batch) -> Float32[np.ndarray, "batch horizon action"]:
        """Normalised chunks. Batches are padded to a power of two, so that few are compiled."""
        size = 1 << (len(batch["seed"]) - 1).bit_length()
        return in_calls(lambda *arrays: self._act(dict(zip(batch, arrays, strict=True))), size, *batch.values())

    def respond(self, parsed: Sequence[Request], robot: Robot) -> Float32[np.ndarray, "batch horizon action"]:
        config, prompts = self.config, self.reader.prompts
        if config.has_plan and not self.can_plan:
            raise UserError(
                f"{self.run.path} was trained without a planner, so it can only be scored on true plans. Run its "
                "`visuomotor train` command again with --config.planner."
            )
        if config.foresight.shows == TRUTH:
            raise UserError(f"{self.run.path} was trained on the recorded future, so it can be scored but cannot act.")
        frames = [[frame for frame in one.frames if frame is not None] for one in parsed]
        memories = [self.planning.recollection(one.episode, one.instruction) for one in parsed]
        # A trace that steers must begin at the present.
        refresh = 1 if config.foresight.reads_trace else config.refresh * config.has_plan
        if due := [n for n, memory in enumerate(memories) if refresh and memory.queries % refresh == 0]:
            texts = self.planning.write([frames[n] for n in due], [parsed[n].instruction for n in due])
            for number, text in zip(due, texts, strict=True):
                self.planning.adopt(memories[number], text)
        scenes = [
            Scene(len(own), one.instruction, memory.plan if config.has_plan else None, list(map(prompts.resize, own)))
            for own, one, memory in zip(frames, parsed, memories, strict=True)
        ]
        seeds = np.array([memory.queries for memory in memories], np.int32)
        for memory in memories:
            memory.queries += 1
        batch = self.reader(scenes) | body_of(parsed, robot, self.sizes) | {"seed": seeds}
        if self.foresight:
            present, instructions = self.foresight.seen([own[0] for own in frames]), [one.instruction for one in parsed]
            batch["glimpse"] = self.foresight(present, instructions, [one.plan for one in memories], seeds.tolist())
        return self(batch)
