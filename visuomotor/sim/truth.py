"""What the simulator knows at each step, and a recording's frames do not say."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

GRIPPER, NOTHING = -2, -1  # In `segments`, where objects count from 0.


class Truth(NamedTuple):
    """Of one step, or with a leading axis of a whole episode. An object is a body that has a joint of its own."""

    segments: Int[np.ndarray, "*steps height width"]
    intrinsics: Float[np.ndarray, "*steps 3 3"]  # In pixels, whose corners lie at whole numbers.
    camera_pose: Float[np.ndarray, "*steps 4 4"]  # In the world. x is right, y is down and z is ahead.
    hand_pose: Float[np.ndarray, "*steps 4 4"]  # Its z points to the fingertips, and its y from finger to finger.
    fingers: Float[np.ndarray, "*steps 2 2 3"]  # The left one's root and tip, then the right one's.
    places: Float[np.ndarray, "*steps objects 3"]
    touches: Bool[np.ndarray, "*steps objects 3"]  # By the left finger's inside, the right's, and the rest of the hand.


class Witness:
    """Reads the truth from a Meta-World model."""

    def __init__(self, mujoco: Any, model: Any) -> None:
        self._model, self._kinds = model, mujoco.mjtObj
        robot = model.body_rootid[model.body("hand").id]
        self._objects = [body for body in dict.fromkeys(model.jnt_bodyid) if model.body_rootid[body] != robot]
        hand = [model.body(name).id for name in ("leftclaw", "rightclaw", "right_hand")]
        self._object_of, self._part_of = self._owners(self._objects), self._owners(hand)
        self._segment_of = np.where(self._part_of == NOTHING, self._object_of, GRIPPER).astype(np.int8)

    def _owners(self, roots: list[int]) -> Int[np.ndarray, " bodies"]:
        """The place in `roots` of each body's nearest ancestor there. MuJoCo lists parents first."""
        owners = np.full(self._model.nbody, NOTHING)
        for body, parent in enumerate(self._model.body_parentid):
            owners[body] = roots.index(body) if body in roots else owners[parent]
        return owners

    def observe(self, data: Any, camera: str, seen: Int[np.ndarray, "height width 2"], is_turned: bool) -> Truth:
        """`seen` has the number and the kind of what each pixel shows. `is_turned` is by 180 degrees."""
        model, segments = self._model, np.full(seen.shape[:2], NOTHING, np.int8)
        for kind, bodies in ((self._kinds.mjOBJ_GEOM, model.geom_bodyid), (self._kinds.mjOBJ_SITE, model.site_bodyid)):
            shows = seen[..., 1] == int(kind)
            segments[shows] = self._segment_of[bodies[seen[shows, 0]]]

        height, width, _ = seen.shape
        focal = height / 2 / np.tan(np.radians(model.camera(camera).fovy[0]) / 2)
        intrinsics = np.array([[focal, 0, width / 2], [0, focal, height / 2], [0, 0, 1]])
        lens, hand = data.camera(camera), data.body("hand")
        camera_pose = _pose(lens.xmat.reshape(3, 3) * ([-1, 1, -1] if is_turned else [1, -1, -1]), lens.xpos)
        hand_pose = _pose(hand.xmat.reshape(3, 3)[:, ::-1] * [1, -1, 1], hand.xpos)

        tips = np.array([data.site(f"{side}EndEffector").xpos for side in ("left", "right")])
        roots = 2 * np.array([data.body(f"{side}claw").xpos for side in ("left", "right")]) - tips
        fingers, touches = np.stack([roots, tips], axis=1), self._touches(data, hand_pose[:3, 1])
        return Truth(segments, intrinsics, camera_pose, hand_pose, fingers, data.xipos[self._objects], touches)

    def _touches(self, data: Any, rightwards: Float[np.ndarray, " 3"]) -> Bool[np.ndarray, "objects 3"]:
        """A contact's normal points from its first geom to its second."""
        touches = np.zeros((len(self._objects), 3), bool)
        for pair, normal in zip(self._model.geom_bodyid[data.contact.geom], data.contact.frame[:, :3], strict=True):
            for part, thing, sign in zip(self._part_of[pair], self._object_of[pair[::-1]], (1, -1), strict=True):
                if NOTHING not in (part, thing):
                    is_inside = sign * (normal @ rightwards) * (1, -1, 0)[part] > 0.5
                    touches[thing, part if is_inside else 2] = True
        return touches


def _pose(rotation: Float[np.ndarray, "3 3"], position: Float[np.ndarray, " 3"]) -> Float[np.ndarray, "4 4"]:
    return np.vstack([np.c_[rotation, position], [0, 0, 0, 1]])
