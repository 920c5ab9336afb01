"""SAM 2's real weights, through the project, on a scene whose truth is known."""

import numpy as np

from robointer_jax import boxes, open_project
from tests import tabletop
from visuomotor import write_rlds


def test_one_click_is_followed_forwards_and_backwards(tmp_path):
    steps, frames = tabletop.episode(0), slice(14, 38, 2)
    data = write_rlds(
        tmp_path / "data", [{"image": steps["observation"]["image"][frames], "action": steps["action"][frames]}]
    )
    corners = tabletop.block_corners(0)[frames]
    truth = np.stack([corners, np.add(corners, [12, 10])], axis=1) / tabletop.SIZE
    assert boxes.iou(truth[0], truth[5]) == boxes.iou(truth[5], truth[-1]) == 0
    with open_project(data, tmp_path / "work") as project:
        project.click(0, 5, *truth[5].mean(0))
        project.measure()
        overlaps = boxes.iou(project.annotation(0).object_boxes, truth)
    assert overlaps.min() > 0.7
