"""The automatic steps of `visuomotor annotate` against the simulator's truth. tracking.py has SAM 2's.

--seed chooses the episodes. The pipeline was tuned on seed 100.
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from benchmarks.timing import emit
from robointer_jax import boxes, open_annotations, open_project
from robointer_jax.annotate import motion, proposals
from robointer_jax.annotation import Skill
from robointer_jax.sheet import GRIPPER, Click
from robointer_jax.simulated import tasks_with_objects, write_exact
from visuomotor.files import digest, local_cache
from visuomotor.sim.recording import Recording

CLICKS, CLICK_NOISE, CAMERAS = 12, 1.0, 5  # Noise in pixels.
CLICKED_EPISODES = 4


def recorded(tasks, episodes, seed, size=224):
    """A recording with exact annotations, kept in the cache."""
    recording = Recording(tuple(tasks), episodes, seed=seed, size=size)
    if not any((path := local_cache() / "recordings" / f"annotated-{digest(recording.recipe)}").glob("[!.]*")):
        from visuomotor.sim import metaworld

        metaworld.record(path, recording, write_exact)
    return path


def perturbed(camera, rng):
    """By 5 cm, 3 degrees and 5% of its focal length."""
    pose, intrinsics = np.array(camera["pose"]), np.array(camera["intrinsics"])
    shift, axis = (direction / np.linalg.norm(direction) for direction in rng.normal(size=(2, 3)))
    pose[:3, 3] += 0.05 * shift
    pose[:3, :3] = pose[:3, :3] @ Rotation.from_rotvec(np.radians(3) * axis).as_matrix()
    intrinsics[[0, 1], [0, 1]] *= rng.choice([0.95, 1.05])
    return camera | {"pose": pose.tolist(), "intrinsics": intrinsics.tolist()}


def noisy_click(truth, frame, rng):
    x, y = (truth.path[frame] + rng.normal(0, CLICK_NOISE, 2) / truth.size).clip(0, 1).tolist()
    return Click(frame=frame, x=x, y=y, object=GRIPPER)


def pixels_off(path, truth):
    """Where the truth is in view. A point that is missing counts as a tenth of the image."""
    misses = np.nan_to_num(np.linalg.norm((path - truth.path) * truth.size, axis=1), nan=0.1 * truth.size[0])
    return misses[~np.isnan(truth.path[:, 0])]


def calibration(data, truths, seed, starts_from_a_camera):
    """Scored on the episodes that have no click."""
    exact, found = json.loads(next(data.glob("*/annotations/camera.json")).read_text()), []
    for trial in range(CAMERAS):
        rng = np.random.default_rng([seed, trial])
        with tempfile.TemporaryDirectory() as scratch:
            (file := Path(scratch, "camera.json")).write_text(json.dumps(perturbed(exact, rng)))
            with open_project(data, Path(scratch, "work"), calibration=str(file) * starts_from_a_camera) as project:
                clicked = rng.choice(len(truths), CLICKED_EPISODES, replace=False).tolist()
                rest = [number for number in range(len(truths)) if number not in clicked]

                def error(rest=rest, project=project):
                    project.measure()
                    return np.concatenate([pixels_off(project.annotation(n).path, truths[n]) for n in rest]).mean()

                before = error()
                for number in clicked:
                    seen = np.flatnonzero(~np.isnan(truths[number].path[:, 0]))
                    frames = seen[np.linspace(0, len(seen) - 1, CLICKS // CLICKED_EPISODES + 1)[1:].astype(int)]
                    project.mark(number, clicks=[noisy_click(truths[number], int(frame), rng) for frame in frames])
                after = error()
                overlaps = [boxes.iou(project.annotation(n).gripper_boxes, truths[n].gripper_boxes) for n in rest]
                found.append((before, after, np.nanmean(np.concatenate(overlaps))))
    before, after, overlap = np.array(found).T
    results = {"after_px": after.mean(), "worst_trial_px": after.max(), "gripper_box_iou": overlap.mean()}
    return ({"before_px": before.mean()} if starts_from_a_camera else {}) | results


def contacts(data):
    """A grasp is a hold by both fingers that carries the object. Its nearest proposal counts."""
    truths, misses, spare = open_annotations(data), {}, []
    for truth in truths:
        if Skill.TRANSFER in [clip.skill for clip in truth.clips]:
            opening = truths.footage.episode_of(truth).field("observation/state")[:, 3].astype(float)
            proposed = [cut.contact for cut in proposals.propose_clips(opening, len(truth)) if cut.contact is not None]
            miss = min((abs(frame - truth.contacts[0].frame) for frame in proposed), default=np.inf)
            misses.setdefault(truth.instruction, []).append(miss)
            spare.append(max(len(proposed) - 1, 0))
    tasks = {task: f"{sum(miss <= 2 for miss in some)}/{len(some)}" for task, some in misses.items()}
    within = np.mean(np.concatenate(list(misses.values())) <= 2)
    return {"grasps": len(spare), "within_2_steps": within, "other_proposals": np.mean(spare), "tasks": tasks}


def from_video(annotations, truths, seed):
    """Lags of up to 5 frames put into the log, and flow from one click or from one in every 30 frames."""
    rng, lags, flows = np.random.default_rng(seed), [], {"one_click_px": [], "every_30_frames_px": []}
    for truth in truths:
        episode = annotations.footage.episode_of(truth)
        frames, lag = episode.frames("image", range(len(truth))), int(rng.integers(-5, 6))
        early = episode.field("observation/state")[:, :3].take(np.arange(len(truth)) + lag, axis=0, mode="clip")
        lags.append(motion.video_lag(frames, early) - lag)
        seen = np.flatnonzero(~np.isnan(truth.path[:, 0])).tolist()
        for errors, clicked in zip(flows.values(), (seen[:1], seen[::30] + seen[-1:]), strict=True):
            path = motion.track_point(frames.__getitem__, len(truth), [noisy_click(truth, n, rng) for n in clicked])
            errors.append(pixels_off(path, truth).mean())
    return {"lag_within_1_frame": np.mean(np.abs(lags) <= 1)} | {name: np.mean(x) for name, x in flows.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    seed = parser.parse_args().seed
    annotations = open_annotations(data := recorded(tasks_with_objects(), 1, seed))
    truths = list(annotations)
    emit(
        {
            "perturbed_camera": calibration(data, truths, seed, starts_from_a_camera=True),
            "no_camera": calibration(data, truths, seed, starts_from_a_camera=False),
            "contact": contacts(recorded(tasks_with_objects(carried=True), 12, seed, size=16)),
            "video": from_video(annotations, truths, seed),
        }
    )
