"""The standard action: translation (3), rotation (3), and a gripper that is 1 when open and 0 when closed.

Units and frames stay each source's own. Rotation is roll, pitch and yaw, or axis-angle where it is stored so; the two
agree for small turns. A dimension that a robot lacks is 0, and masked.
"""

from collections.abc import Mapping

import numpy as np
from jaxtyping import Bool, Float, Float32, Int

from visuomotor.config import GripperForm, SourceConfig

DIM = 7
PARTS = {"translation": 0, "rotation": 3, "gripper": 6}  # Where each begins.
_COMMAND = 0.1  # A relative gripper value past this is a command.
_DECIDED = 0.05  # A thresholded one this near to 0 or 1 is a state.

Parts = Mapping[str, Float[np.ndarray, "steps width"]]


def check_widths(record: SourceConfig, widths: Mapping[str, int]) -> None:
    """Raises ValueError unless the record's parts, which have these widths, make a standard action."""
    allowed = {
        "translation": (1, 2, 3),
        "rotation": (4,) if record.rotation_form == "quaternion" else (3,),
        "gripper": (1,),
    }
    for part, width in widths.items():
        if width not in allowed[part]:
            raise ValueError(f"its {part} has {width} values, not {' or '.join(map(str, allowed[part]))}")
    if "gripper" in widths and not record.gripper_form:
        raise ValueError("its gripper needs a gripper_form, which says what the values mean")


def dimension_mask(widths: Mapping[str, int]) -> Bool[np.ndarray, " 7"]:
    mask = np.zeros(DIM, bool)
    for part, width in widths.items():
        mask[PARTS[part] : PARTS[part] + min(width, 3)] = True
    return mask


def to_standard(
    record: SourceConfig, parts: Parts, lengths: Int[np.ndarray, " episodes"]
) -> Float32[np.ndarray, "steps 7"]:
    """`parts` holds whole episodes end to end, since a gripper's state can depend on any earlier or later step."""
    lengths = lengths[lengths > 0]
    standard = np.zeros(
        (DIM, lengths.sum()), np.float32
    )  # Transposed, so that statistics read each dimension in order.
    for part, values in parts.items():
        if part == "gripper":
            values = _opening(values[:, 0], record.gripper_form, lengths)[:, None]
        elif part == "rotation" and record.rotation_form == "quaternion":
            values = _euler(values)
        standard[PARTS[part] : PARTS[part] + values.shape[1]] = values.T
    if record.motion == "state":
        standard[:6, :-1] = np.diff(standard[:6])
        standard[3:6] -= 2 * np.pi * np.round(standard[3:6] / (2 * np.pi))  # An angle that wraps has barely moved.
        standard[:6, np.cumsum(lengths) - 1] = 0
    return standard.T


def from_standard(record: SourceConfig, actions: Float[np.ndarray, "... 7"], widths: Mapping[str, int]) -> Parts:
    """The parts as the robot takes them. Where the record's `motion` is `state`, they are changes of state."""
    parts = {part: actions[..., PARTS[part] : PARTS[part] + min(width, 3)] for part, width in widths.items()}
    if "gripper" in parts:
        opening = parts["gripper"]
        forms = {"closed": 1 - opening, "signed_open": 2 * opening - 1, "signed_closed": 1 - 2 * opening}
        parts["gripper"] = (forms | {"relative": 1 - 2 * opening}).get(str(record.gripper_form), opening)
    if "rotation" in parts and record.rotation_form == "quaternion":
        from scipy.spatial.transform import Rotation

        quaternions = Rotation.from_euler("xyz", parts["rotation"].reshape(-1, 3)).as_quat(canonical=True)
        parts["rotation"] = quaternions.reshape(*actions.shape[:-1], 4).astype(actions.dtype)
    return parts


def to_robot(
    record: SourceConfig, actions: Float[np.ndarray, "... dim"], widths: Mapping[str, int]
) -> Float[np.ndarray, "... stored_dim"]:
    """Those parts side by side. Without any, actions are as stored."""
    return np.concatenate(list(from_standard(record, actions, widths).values()), axis=-1) if widths else actions


def _opening(
    values: Float[np.ndarray, " steps"], form: GripperForm | None, lengths: Int[np.ndarray, " episodes"]
) -> Float[np.ndarray, " steps"]:
    if form in ("open", "closed"):
        return values if form == "open" else 1 - values
    if form in ("signed_open", "signed_closed"):
        return values.clip(0, 1) if form == "signed_open" else 1 - values.clip(0, 1)
    steps, stops = np.arange(len(values)), np.repeat(np.cumsum(lengths), lengths)
    decided = np.abs(values) > _COMMAND if form == "relative" else np.abs(values - 0.5) > 0.5 - _DECIDED
    following = np.minimum.accumulate(np.where(decided, steps, len(steps))[::-1])[::-1]
    next_value = values[np.minimum(following, stops - 1)]
    if form == "thresholded":  # A value in between takes the next state, or at the episode's end its last value.
        return np.where(np.isfinite(values), np.where(following < stops, next_value > 0.5, next_value), np.nan)
    # A command holds until the next. Before the first, the gripper was the other way; with none, it is open.
    previous = np.maximum.accumulate(np.where(decided, steps, -1))
    commanded = previous >= stops - np.repeat(lengths, lengths)
    opening = np.where(commanded, values[previous] < 0, (following >= stops) | (next_value > 0))
    return np.where(np.isfinite(values), opening, np.nan)


def _euler(quaternions: Float[np.ndarray, "steps 4"]) -> Float[np.ndarray, "steps 3"]:
    """Roll, pitch and yaw about fixed axes, from (x, y, z, w) of any length. All zeros, which pads, is no rotation."""
    x, y, z, w = quaternions.astype(np.float64).T
    sine = 2 * (w * y - x * z) / np.maximum(x * x + y * y + z * z + w * w, 1e-300)
    roll = np.arctan2(2 * (w * x + y * z), w * w - x * x - y * y + z * z)
    yaw = np.arctan2(2 * (w * z + x * y), w * w + x * x - y * y - z * z)
    return np.stack([roll, np.arcsin(sine.clip(-1, 1)), yaw], axis=1)
