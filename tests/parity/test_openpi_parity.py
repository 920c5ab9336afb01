"""`visuomotor serve` with the released openpi-client, for policies trained on shards with LIBERO's schema."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.helpers import POLICY, UNIVLA, request_at, train
from visuomotor import load_policy, open_dataset, write_rlds
from visuomotor.backbones.pi05 import letterboxed

PEER = Path(__file__).parents[2] / ".venv-openpi" / "bin" / "python"
DEBUG = {"steps": 200, "batch_size": 8, "mesh__fsdp": 1, "dtype": "float32", "optimizer__learning_rate": 3e-3}
DEBUG |= {"backbone__image_size": 28, "backbone__lora_rank": 4, "head__width": 16, "head__layers": 2, "head__heads": 2}
DEBUG |= {"compute__scan": False, "compute__remat": False}
STEPS = 24
UVT = DEBUG | {"target__vae_steps": 300}


def episode(seed):
    """The gripper closes, +1, when the top of the image is bright. Frames are 3:4, so that the client pads them."""
    rng, closes = np.random.default_rng(seed), np.arange(STEPS) >= 6 + seed % 12
    frames = np.full((STEPS, 168, 224, 3), 60, np.uint8)
    frames[closes, :84], frames[~closes, 84:] = 220, 220
    observation = {"image": frames, "wrist_image": frames // 2, "state": rng.normal(size=(STEPS, 8)).astype(np.float32)}
    actions = np.c_[np.outer(closes, np.full(6, 0.1)) + 0.3, 2.0 * closes - 1].astype(np.float32)
    return {"observation": observation, "action": actions, "language_instruction": "lift"}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_rlds(tmp_path_factory.mktemp("data") / "libero_goal_no_noops", [episode(seed) for seed in range(16)])


@pytest.fixture(scope="module")
def univla(data, tmp_path_factory):
    return train(data, tmp_path_factory.mktemp("runs") / "univla", **UNIVLA)


def served(run, requests, path):
    """What the released client gets, having padded the frames."""
    keys = "image", "wrist_image", "state"
    np.savez(path, **{key: [one[f"observation/{key}"] for one in requests] for key in keys})
    command = [sys.executable, "-m", "visuomotor", "serve", run, "--port", "0"]
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, env=os.environ | {"VISUOMOTOR_API_KEY": "sesame"}
    ) as server:
        try:
            port = next(
                filter(None, (re.match(r"Serving on ws://127\.0\.0\.1:(\d+)", line) for line in server.stderr))
            )[1]
            peer = subprocess.run(
                [PEER, Path(__file__).with_name("openpi_peer.py"), port, path], capture_output=True, text=True
            )
        finally:
            server.send_signal(signal.SIGTERM)
        assert peer.returncode == 0, peer.stderr
        assert "lacks the key 'observation/image'" in peer.stdout and server.wait(30) == 0
    return np.load(path)


def test_the_released_client_gets_liberos_actions(data, tmp_path):
    settings = {"target__kind": "actions", "steps": 200, "checkpoint_every": 200, "horizon": 5}
    run, recorded = train(data, tmp_path / "run", **POLICY | settings), open_dataset(data)[3]
    requests = [request_at(recorded, step) for step in range(STEPS)]
    got, policy = served(run, requests, tmp_path / "io.npz"), load_policy(run)
    np.testing.assert_array_equal(got["chunks"], [policy.infer(request)["actions"] for request in requests])
    np.testing.assert_array_equal(got["one_by_one"], got["chunks"][0, :3])
    np.testing.assert_array_equal(np.sign(got["chunks"][:, 0, 6]), recorded.actions[:, 6])
    np.testing.assert_allclose(got["chunks"][:, 0, :6], recorded.actions[:, :6], atol=0.03)
    np.testing.assert_array_equal(got["padded"], [letterboxed(x, (224, 224)) for x in got["unpadded"]])


def assert_right_way_up(run, data, folder):
    """LIBERO's gripper is -1 when open. A frame that is turned over shows the opposite, and must get the opposite."""
    upright = [request_at(open_dataset(data)[3], step) for step in (0, STEPS - 1)]
    turned = [{key: x[::-1, ::-1] if "image" in key else x for key, x in one.items()} for one in upright]
    chunks = served(run, upright + turned, folder / "io.npz")["chunks"]
    assert chunks.shape[2] == 7 and np.sign(chunks[:, 0, 6]).tolist() == [-1, 1, 1, -1]


def test_terras_recipe_from_the_tokenizer_to_the_client(data, tmp_path):
    own = DEBUG | {"backbone__model": "random-openvla", "backbone__text_tokens": 56}
    own |= {"tokenizer": train(data, tmp_path / "tokenizer")}
    base = train(data, tmp_path / "base", **own | {"preset": "terra/pretrain_policy", "steps": 20})
    assert_right_way_up(train(data, tmp_path / "run", preset="terra/libero", **own, init_from=base), data, tmp_path)


@pytest.mark.parametrize(("name", "tokens"), [("adapter", 144), ("pi05", 8)])
def test_uvts_recipes_from_the_tokenizer_to_the_client(data, univla, tmp_path, name, tokens):
    own = UVT | {
        "backbone__model": f"random-{name}",
        "backbone__text_tokens": tokens,
        "backbone__queries": 2 * (name == "adapter"),
    }
    run = train(data, tmp_path / "run", preset=f"uvt/libero_{name}", tokenizer=univla, **own)
    assert_right_way_up(run, data, tmp_path)
