"""LIBERO's environment without its assets: it checks the protocol, and twelve closings of the gripper solve it."""

import numpy as np


class Environment:
    started = []  # noqa: RUF012

    def __init__(self, bddl_file_name, camera_heights, camera_widths):
        assert (camera_heights, camera_widths) == (256, 256)
        self.scene = bddl_file_name

    def seed(self, seed):
        self.seeded = seed

    def reset(self):
        self.actions = []

    def set_init_state(self, state):
        self.started.append((self.scene, state))
        return self.seen()

    def step(self, action):
        assert len(action) == 7 and (len(self.actions) >= 10 or action == [0, 0, 0, 0, 0, 0, -1])
        self.actions.append(action)
        return self.seen(), 0.0, sum(one[6] > 0 for one in self.actions) >= 12, {}

    def seen(self):
        frame = np.zeros((256, 256, 3), np.uint8)
        frame[-32:, -32:] = 255  # The top left, once it is turned.
        hand = {"robot0_eef_pos": np.full(3, len(self.actions)), "robot0_gripper_qpos": np.array([0.04, -0.04])}
        hand["robot0_eef_quat"] = np.array([np.sin(1.6), 0, 0, np.cos(1.6)])
        return hand | {"agentview_image": frame, "robot0_eye_in_hand_image": frame // 2}

    def close(self):
        del self.actions


class Closer:
    """A policy that checks its requests, and closes the gripper only for instructions that name a ramekin."""

    def __init__(self):
        self.metadata, self.steps = {}, []

    def act(self, observations):
        [request] = observations
        assert [request[f"observation/{name}"][0, 0, 0] for name in ("image", "wrist_image")] == [255, 127]
        np.testing.assert_allclose(request["observation/state"][3:], [3.2, 0, 0, 0.04, -0.04])
        assert "view" not in request["prompt"]
        self.steps.append(request["observation/state"][0])
        return np.full((1, 10, 7), 1.0 if "ramekin" in request["prompt"] else -1.0)
