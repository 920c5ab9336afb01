"""F-CoT: a frame's plan as one JSON object, with some of the fields in a fixed order.

In Python a plan is a dict of text, of fractions of the image, and of None for what is unknown or past.
"""

import functools
import json
from collections.abc import Mapping
from typing import Annotated, Any

import numpy as np
import pydantic

from robointer_jax import drawing
from robointer_jax.annotation import TRACE_POINTS, Skill
from robointer_jax.planner.config import PlanConfig
from robointer_jax.vqa.tasks import Kind
from visuomotor.data.images import Image

Plan = Mapping[str, Any]

KINDS = {
    "subtask": Kind.TEXT,
    "skill": Kind.CHOICE,
    **dict.fromkeys(("gripper_box", "object_box", "placement", "affordance_box"), Kind.BOX),
    "contact_points": Kind.POINTS,
    "trace": Kind.TRACE,
}
_POSE, _POSE_UNITS = "grasp_pose", 1000  # Millimetres and milliradians.


def question(instruction: str) -> str:
    """Case, spacing and a full stop differ between datasets and clients, and mean nothing."""
    return f"Task: {' '.join(instruction.casefold().split()).removesuffix('.')}. Plan:"


def written(plan: Plan, config: PlanConfig) -> str:
    def whole(field: str) -> Any:
        if isinstance(value := plan[field], np.ndarray) and field == _POSE:
            return (value * _POSE_UNITS).round().astype(int).tolist()
        if not isinstance(value, np.ndarray):
            return value or None
        units = np.floor(value * config.units).clip(0, config.units - 1).astype(int)
        if KINDS[field] == Kind.POINTS:  # The release has one point or two.
            units = units[[0, -1]]
        return units.tolist()

    return json.dumps({field: whole(field) for field in config.names}, separators=(",", ":"), ensure_ascii=False)


def parsed(text: str, config: PlanConfig) -> Plan | None:
    """None unless it has just the config's fields, each of its kind and within the image."""
    try:
        values = _model(config).model_validate_json(text).model_dump()
    except pydantic.ValidationError:
        return None
    plan = {
        field: (np.divide(value, _POSE_UNITS) if field == _POSE else np.add(value, 0.5) / config.units)
        if isinstance(value, list)
        else value
        for field, value in values.items()
    }
    boxes = (box for field, box in plan.items() if KINDS.get(field) == Kind.BOX and box is not None)
    return plan if all((box[0] <= box[1]).all() for box in boxes) else None


def blank(config: PlanConfig) -> Plan:
    return dict.fromkeys(config.names)


def longest(subtask: str) -> Plan:
    """As long as any plan with that subtask."""
    points = {field: np.ones((TRACE_POINTS if kind == Kind.TRACE else 2, 2)) for field, kind in KINDS.items()}
    return points | {"subtask": subtask, "skill": Skill.TRANSFER, _POSE: np.full(6, -3.142)}


def drawn(image: Image, plan: Plan) -> Image:
    """A copy, with the plan's boxes and points."""
    image = image.copy()
    for field, colour in drawing.COLOURS.items():
        if (value := plan.get(field)) is not None:
            {Kind.POINTS: drawing.dots, Kind.TRACE: drawing.line}.get(KINDS[field], drawing.box)(image, value, colour)
    return image


@functools.cache
def _model(config: PlanConfig) -> type[pydantic.BaseModel]:
    def exactly(count: int, kind: Any) -> Any:
        return Annotated[list[kind], pydantic.Field(min_length=count, max_length=count)]

    point = exactly(2, Annotated[int, pydantic.Field(ge=0, lt=config.units)])
    kinds = {
        "subtask": str,
        "skill": Skill,
        "trace": exactly(TRACE_POINTS, point),
        _POSE: exactly(6, Annotated[int, pydantic.Field(gt=-(10**9), lt=10**9)]),
    }
    fields: Any = {field: (kinds.get(field, exactly(2, point)) | None, ...) for field in config.names}
    return pydantic.create_model("Plan", __config__={"strict": True, "extra": "forbid"}, **fields)
