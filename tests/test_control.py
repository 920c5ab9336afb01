"""RoboInter-CV's control videos."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra.numpy import arrays

from robointer_jax import Annotation, Perturbation, control_video, controls_of
from robointer_jax.control import Controls
from robointer_jax.masks import Masks
from tests.properties import quick
from visuomotor import UserError

PATH = np.linspace([0.1, 0.2], [0.9, 0.6], 30)
CONTROLS = Controls(PATH[:, None] * [1, 0] + np.array([[0, 0.8], [0.05, 0.9]]), PATH)
NONE = {"jitter": 0, "drift": 0, "dropped_points": 0, "dropped_frames": 0}


def annotated(masks=None):
    boxes = np.tile([[0.2, 0.4], [0.3, 0.9]], (len(masks or PATH), 1, 1))
    return Annotation("a", "a", (20, 10), boxes, boxes, PATH[: len(boxes)], read_masks=masks and (lambda: masks))


def centre(channel):
    return (np.argwhere(channel).mean(0)[::-1] + 0.5) / channel.shape[::-1]


@quick
@given(arrays(bool, (7, 9)))
def test_points_lie_on_the_mask_and_move_with_it(mask):
    masks = np.array([np.pad(mask, [(0, 3), (0, 11)]), np.pad(mask, [(3, 0), (5, 6)])])
    points = controls_of(annotated(Masks.of_one(masks))).points * [20, 10]
    if mask.any():
        assert masks[0][points[0, :, 1].astype(int), points[0, :, 0].astype(int)].all()
        np.testing.assert_allclose(points[1] - points[0], np.tile([5, 3], (16, 1)), atol=1e-4)
    else:
        assert np.isnan(points).all()


def test_without_masks_points_fill_the_box():
    points = controls_of(annotated()).points[0]
    np.testing.assert_allclose([points.min(0), points.max(0)], [[0.2, 0.4], [0.3, 0.9]], atol=0.02)


def test_a_video_shows_the_points_the_gripper_and_only_its_past():
    video = control_video(CONTROLS, range(5, 25), (100, 200))
    assert video.shape == (20, 100, 200, 3) and video.dtype == np.uint8 and (video.max(-1) == 0).mean() > 0.99
    for frame, picture in enumerate(video, 5):
        np.testing.assert_allclose(centre(picture[..., 0]), PATH[frame], atol=0.006)
        np.testing.assert_allclose(centre(picture[..., 2]), CONTROLS.points[frame].mean(0), atol=0.006)
        trail = np.flatnonzero(picture[..., 1].any(0))
        np.testing.assert_allclose(trail[[0, -1]] / 200, PATH[[max(frame - 9, 5), frame], 0], atol=0.006)
    assert (control_video(CONTROLS, [5, 9, 24], (100, 200)) == video[[0, 4, 19]]).all()


def test_what_is_unknown_or_outside_is_not_drawn():
    controls = Controls(CONTROLS.points + 1, np.where(np.arange(30)[:, None] < 10, PATH, np.nan))
    assert control_video(controls, range(30), 32).any((1, 2, 3)).tolist() == [True] * 19 + [False] * 11
    assert controls.valid.sum() == 10
    with pytest.raises(UserError, match="frames from 0 to 29"):
        control_video(controls, [30], 32)
    with pytest.raises(UserError, match="from 0 to 1"):
        Perturbation(jitter=3)


def test_perturbations_are_seeded_and_of_their_stated_sizes():
    def drawn(**some):
        return np.array([control_video(CONTROLS, [5, 20], 200, Perturbation(**NONE | some), n) for n in range(150)])

    def spread(videos, frame):
        return np.std([centre(video[frame, ..., 0]) for video in videos], axis=0).mean()

    usual = [control_video(CONTROLS, range(30), 64, Perturbation(), seed) for seed in ([1, 2], [1, 2], [1, 3])]
    assert (usual[0] == usual[1]).all() and (usual[0] != usual[2]).any()
    assert (drawn()[0] == (clean := control_video(CONTROLS, [5, 20], 200))).all()
    assert spread(drawn(jitter=0.02), 0) == pytest.approx(0.02, rel=0.15)
    assert spread(drifting := drawn(drift=0.04), 0) < 1e-9 and spread(drifting, 1) == pytest.approx(0.04, rel=0.15)
    assert drawn(dropped_points=0.3)[..., 2].mean() / clean[..., 2].mean() == pytest.approx(0.7, abs=0.08)
    assert drawn(dropped_frames=0.2).any((2, 3, 4)).mean() == pytest.approx(0.8, abs=0.07)
