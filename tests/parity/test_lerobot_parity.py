"""LeRobot datasets against lerobot itself: release 0.4.4 for format v3.0, and 0.3.3 for v2.x."""

import pickle
import re

import numpy as np
import pytest

from benchmarks.lerobot import with_lerobot
from robointer_jax import open_annotations, open_project, write_lerobot
from tests import tabletop
from tests.helpers import SHARED, needs_shared
from visuomotor import open_dataset

WRITTEN = ["video_v30", "image_v30", "image_v21", "annotated"]
RECORDED = ["fractal_v30", "bridge_v30", "droid_v30", "cr5_v21", "gr1_sim_v20"]
# lerobot shows the frame nearest to a row's timestamp, and we show frame i for row i. CR5's clock drifts from its
# video's, and GR1's starts one frame late.
UNTIDY = {"cr5_v21", "gr1_sim_v20"}


@pytest.fixture(scope="module")
def peer_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lerobot")
    with open_project(tabletop.write_tabletop(folder / "tabletop"), folder / "work", **tabletop.OPTIONS):
        write_lerobot(open_annotations(folder / "work"), folder / "annotated")
    for packages in ("", "v2"):
        with_lerobot("tests.parity.lerobot_peer", folder, SHARED / "lerobot", packages=packages)
    return folder


@pytest.fixture(scope="module", params=[*WRITTEN, *(pytest.param(name, marks=needs_shared) for name in RECORDED)])
def name(request):
    return request.param


@pytest.fixture(scope="module")
def dataset(name, peer_folder):
    return open_dataset((peer_folder if name in WRITTEN else SHARED / "lerobot") / name)


@pytest.fixture(scope="module")
def pairs(name, dataset, peer_folder):
    """Each episode as we read it and as lerobot does."""
    theirs = pickle.loads((peer_folder / f"{name}.pickle").read_bytes())
    assert len(dataset) == len(theirs) > 0
    return [(dataset[number], episode) for number, episode in enumerate(theirs)]


def test_we_read_the_rows_that_lerobot_reads(pairs):
    for ours, theirs in pairs:
        columns = theirs["columns"]
        parts = [columns[key] for key in columns if key.startswith("action.")]
        actions = columns["action"] if "action" in columns else np.column_stack(parts)
        assert len(ours) == len(actions)
        assert ours.instruction == theirs["task"]
        np.testing.assert_array_equal(ours.actions, actions.astype(np.float32), strict=True)
        states = [key for key in columns if key.startswith(("observation.state", "state"))]
        assert states
        for key in states:
            state = ours.field(key).astype(columns[key].dtype)  # lerobot's dataset class rounds to float32.
            np.testing.assert_array_equal(state.reshape(len(ours), -1), columns[key].reshape(len(ours), -1))


def test_we_read_the_frames_that_lerobot_reads(name, dataset, pairs):
    assert all(theirs["shown"] == theirs["steps"] for _, theirs in pairs) == (name not in UNTIDY)
    for ours, theirs in pairs:
        cameras = {re.sub(r"^observation\.(images?\.)?", "", key): frames for key, frames in theirs["frames"].items()}
        assert dataset.cameras == {camera: frames.shape[1:3] for camera, frames in cameras.items()}
        for camera, frames in cameras.items():
            np.testing.assert_array_equal(ours.frames(camera, theirs["shown"]), frames, strict=True)


def test_the_written_videos_hold_several_episodes_each(peer_folder):
    assert len(list((peer_folder / "video_v30").rglob("*.mp4"))) == 2 < len(open_dataset(peer_folder / "video_v30"))
