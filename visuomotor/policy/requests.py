"""A client's observation, checked and named as the policy's robot has it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float32

from visuomotor.data import images
from visuomotor.data.frames import short_name
from visuomotor.errors import UserError
from visuomotor.policy.protocol import EPISODE
from visuomotor.policy.robot import Robot
from visuomotor.policy.senses import MAX_INSTRUCTION

PROMPT = "prompt"
# The names that openpi's LIBERO and ALOHA clients use.
_BY_ROLE = {"main": ("observation/image", "images/cam_high"), "wrist": ("observation/wrist_image",)}


class Request(NamedTuple):
    frames: list[images.Image | None]  # One for each slot.
    state: Float32[np.ndarray, " state"]
    instruction: str
    episode: str | None  # Tells the requests of one episode from others, for a policy that remembers.


def camera_keys(robot: Robot) -> dict[str, list[str]]:
    """The keys under which each camera may come, its own first."""
    own = {camera: [f"observation/{camera}", f"images/{camera}"] for camera in robot.cameras if camera}
    taken = {key for keys in own.values() for key in keys}
    for role, camera in robot.roles.items():
        own.get(camera, []).extend(key for key in _BY_ROLE[role] if key not in taken)
    return own


def state_keys(robot: Robot) -> dict[str, list[str]]:
    return {field: [f"observation/{short_name(field)}", short_name(field)] for field in robot.state_fields}


def parse_request(request: Any, robot: Robot, default: str | None) -> Request:
    """`default` is the instruction of a request that has none."""
    if not isinstance(request, Mapping):
        raise UserError(f"A request must be a map of an observation's keys, not {type(request).__name__}.")
    cameras = {
        camera: _frame(*_find(request, keys), robot.frames.get(camera)) for camera, keys in camera_keys(robot).items()
    }
    fields = {
        field: _vector(*_find(request, keys), robot.state_fields[field]) for field, keys in state_keys(robot).items()
    }
    state = np.concatenate(
        [np.zeros(0, np.float32), *(fields[field][start:stop] for field, start, stop in robot.state)]
    )
    prompt = _text(_find(request, [PROMPT])[1]) if default is None or PROMPT in request else default
    prompt = "" if robot.instruction == "" else prompt  # A policy that never read one would only be put off.
    return Request(
        list(map(cameras.get, robot.cameras)), state, prompt, str(request[EPISODE]) if EPISODE in request else None
    )


def _find(request: Mapping[str, Any], keys: Sequence[str]) -> tuple[str, Any]:
    """A key `a/b` also stands for `b` in a map under `a`."""
    for key in keys:
        outer, _, inner = key.partition("/")
        if key in request:
            return key, request[key]
        if isinstance(request.get(outer), Mapping) and inner in request[outer]:
            return key, request[outer][inner]
    given = ", ".join(str(key)[:60] for key in list(request)[:20]) or "no keys"
    raise UserError(f"The request lacks the key '{keys[0]}'. It has: {given}.")


def _frame(key: str, value: Any, trained: Sequence[int] | None) -> images.Image:
    if not isinstance(value, np.ndarray):
        raise UserError(f"'{key}' must be a uint8 array of shape [height, width, 3], not {type(value).__name__}.")
    frame = value.transpose(1, 2, 0) if value.ndim == 3 and value.shape[0] == 3 != value.shape[2] else value
    if (
        frame.dtype != np.uint8
        or frame.ndim != 3
        or frame.shape[2] != 3
        or not 3 < min(frame.shape[:2]) <= max(frame.shape) <= images.MAX_SIDE
    ):
        raise UserError(
            f"'{key}' must be uint8 of shape [height, width, 3], with sides from 4 to {images.MAX_SIDE}, but it is "
            f"{value.dtype} of shape {list(value.shape)}."
        )
    return np.ascontiguousarray(without_bars(frame, *trained) if trained else frame)


def without_bars(frame: images.Image, height: int, width: int) -> images.Image:
    """openpi's clients pad a frame to a square, which training never saw. `height` and `width` are the camera's."""
    ratio = max(height / frame.shape[0], width / frame.shape[1])
    inner = int(height / ratio), int(width / ratio)
    top, left = ((outer - side) // 2 for outer, side in zip(frame.shape, inner, strict=False))
    bottom, right = top + inner[0], left + inner[1]
    bars = frame[:top], frame[bottom:], frame[:, :left], frame[:, right:]
    is_padded = max(top, left) > 0 and min(inner) > 0 and not any(bar.any() for bar in bars)
    return frame[top:bottom, left:right] if is_padded else frame


def _vector(key: str, value: Any, width: int) -> Float32[np.ndarray, " width"]:
    try:
        vector = np.asarray(value)
    except ValueError as error:
        raise UserError(f"'{key}' must have the shape [{width}], but its rows differ in length.") from error
    if vector.dtype.kind not in "fiub" or np.atleast_1d(vector).shape != (width,):
        raise UserError(
            f"'{key}' must be numbers of shape [{width}], but it is {vector.dtype} of shape {list(vector.shape)}."
        )
    with np.errstate(over="ignore"):
        vector = np.atleast_1d(vector).astype(np.float32)
    if not np.isfinite(vector).all():
        raise UserError(f"'{key}' has a NaN or an infinity at index {np.isfinite(vector).argmin()}.")
    return vector


def _text(value: Any) -> str:
    value = value.item() if isinstance(value, np.ndarray) and value.size == 1 else value
    value = value.decode(errors="replace") if isinstance(value, bytes) else value
    if not isinstance(value, str) or len(value) > MAX_INSTRUCTION:
        raise UserError(f"'{PROMPT}' must be text of at most {MAX_INSTRUCTION:,} characters.")
    return value
