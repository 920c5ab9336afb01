"""A planner's weights and habits: from its run folder, from its export, or from any VLM."""

import dataclasses
import functools
from pathlib import Path
from typing import Any

import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from robointer_jax.annotated import Seen
from robointer_jax.planner.config import PlanConfig, PlannerConfig, VlmConfig
from robointer_jax.vqa.coordinates import LLAVA, SMART_RESIZE
from visuomotor.backbones import hub, qwen_vl
from visuomotor.backbones.pretrained import Pretrained, find_vlm, in_folder
from visuomotor.backbones.vlm_parts import Family
from visuomotor.errors import UserError
from visuomotor.files import read_json, write_json
from visuomotor.nn import lora
from visuomotor.nn.trees import Params, joined
from visuomotor.settings import validate
from visuomotor.storage import PathLike, any_path, reaching
from visuomotor.train.run_folder import Run, open_run

FORMAT_VERSION = 1
DESCRIPTION = "planner.json"


@dataclasses.dataclass(frozen=True)
class Habits:
    """How a model was taught to see and to answer."""

    form: str  # Of the coordinates in its answers to questions.
    image_size: int = 0
    answer_tokens: int = VlmConfig.answer_tokens
    plan: PlanConfig | None = None  # None if it has learned no plans.


@dataclasses.dataclass(frozen=True, eq=False)
class PlannerModel:
    vlm: Pretrained
    habits: Habits
    seen: Seen
    run: Run | None = None

    @functools.cached_property
    def fingerprint(self) -> str:
        return (
            f"{self.run.record['id']} at step {self.run.latest()[1]}" if self.run else hub.fingerprint(self.vlm.folder)
        )

    def write(self, folder: Path) -> None:
        """Into a local folder, which transformers loads too."""
        self.vlm.write(folder, self.habits.image_size)
        record = {"format_version": FORMAT_VERSION, "habits": dataclasses.asdict(self.habits)}
        record |= {
            "origin": self.fingerprint,
            "asked_from": self.seen.asked_from,
            "trained_ids": self.seen.ids.tolist(),
        }
        write_json(folder / DESCRIPTION, record)


def usual_form(family: Family) -> str:
    return SMART_RESIZE if family is qwen_vl.FAMILY else LLAVA


def open_model(name: PathLike) -> PlannerModel:
    with reaching(path := any_path(name)):
        if (path / "run.json").is_file():
            return of_run(open_run(path).pinned())
    (vlm := find_vlm(str(name))).weights()  # Checks every tensor's name and shape, and reads none.
    if not (file := vlm.folder / DESCRIPTION).exists():
        return PlannerModel(vlm, Habits(usual_form(vlm.family)), Seen(np.zeros(0, np.uint64)))
    if (version := (record := read_json(file)).get("format_version")) != FORMAT_VERSION:
        raise UserError(f"{file} has format {version}, and this release reads {FORMAT_VERSION}. Upgrade visuomotor.")
    seen = Seen(np.array(record.get("trained_ids", []), np.uint64), record.get("asked_from", 1.0))
    return PlannerModel(vlm, validate(Habits, record.get("habits", {})), seen)


def seen_by(run: Run) -> Seen:
    return Seen(run.trained_ids(), run.record.get("asked_from", 1.0))


def of_run(run: Run) -> PlannerModel:
    if (system := run.record["config"].get("system")) != PlannerConfig.system:
        raise UserError(f"{run.path} is a run of {system}. Give a planner's run or export, or a VLM.")
    config, span = validate(PlannerConfig, run.record["config"]), run.latest()[0]
    plan = config.plan if run.record["plans"] else None
    habits = Habits(run.record["form"], config.vlm.image_size, config.vlm.answer_tokens, plan)

    def read() -> Params:
        return on_host(lora.merged(flatten_dict(joined(*run.model(span, "cpu")))))

    return PlannerModel(in_folder(run.backbone, read), habits, seen_by(run), run)


def on_host(leaves: dict[tuple[str, ...], Any]) -> Params:
    return unflatten_dict({path: np.asarray(leaf) for path, leaf in leaves.items()})


def export_weights(name: PathLike, folder: PathLike) -> Path:
    model = open_model(name)
    with hub.new_folder(target := any_path(folder)) as draft:
        model.write(draft)
    return target
