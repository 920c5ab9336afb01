"""`visuomotor serve` with the released openpi-client, for a policy trained on shards with LIBERO's schema."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np

from tests.helpers import POLICY, request_at, train
from visuomotor import load_policy, open_dataset, write_rlds

PEER = Path(__file__).parents[2] / ".venv-openpi" / "bin" / "python"


def episode(seed):
    """The gripper closes, +1, when the top of the image is bright. Frames are 3:4, so that the client pads them."""
    rng, closes = np.random.default_rng(seed), np.arange(10) >= 2 + seed % 6
    frames = np.full((10, 168, 224, 3), 60, np.uint8)
    frames[closes, :84], frames[~closes, 84:] = 220, 220
    observation = {"image": frames, "wrist_image": frames // 2, "state": rng.normal(size=(10, 8)).astype(np.float32)}
    actions = np.c_[np.outer(closes, np.full(6, 0.1)) + 0.3, 2.0 * closes - 1].astype(np.float32)
    return {"observation": observation, "action": actions, "language_instruction": "lift"}


def test_the_released_client_gets_liberos_actions(tmp_path):
    data = write_rlds(tmp_path / "libero_goal_no_noops", [episode(seed) for seed in range(16)])
    run = train(
        data,
        tmp_path / "run",
        **POLICY | {"target__kind": "actions", "steps": 200, "checkpoint_every": 200, "horizon": 5},
    )
    recorded = open_dataset(data)[3]
    requests = [request_at(recorded, step) for step in range(10)]
    np.savez(
        tmp_path / "io.npz",
        **{key: [one[f"observation/{key}"] for one in requests] for key in ("image", "wrist_image", "state")},
    )

    command = [sys.executable, "-m", "visuomotor", "serve", run, "--port", "0"]
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, env=os.environ | {"VISUOMOTOR_API_KEY": "sesame"}
    ) as server:
        try:
            port = next(
                filter(None, (re.match(r"Serving on ws://127\.0\.0\.1:(\d+)", line) for line in server.stderr))
            )[1]
            peer = subprocess.run(
                [PEER, Path(__file__).with_name("openpi_peer.py"), port, tmp_path / "io.npz"],
                capture_output=True,
                text=True,
            )
        finally:
            server.send_signal(signal.SIGTERM)
        assert peer.returncode == 0, peer.stderr
        assert "lacks the key 'observation/image'" in peer.stdout and server.wait(30) == 0

    served, policy = np.load(tmp_path / "io.npz"), load_policy(run)
    np.testing.assert_array_equal(served["chunks"], [policy.infer(request)["actions"] for request in requests])
    np.testing.assert_array_equal(served["one_by_one"], served["chunks"][0, :3])
    np.testing.assert_array_equal(np.sign(served["chunks"][:, 0, 6]), recorded.actions[:, 6])
    np.testing.assert_allclose(served["chunks"][:, 0, :6], recorded.actions[:, :6], atol=0.03)
