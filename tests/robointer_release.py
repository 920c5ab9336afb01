"""Files in the documented layouts of RoboInter-Data, of which no released row is at hand."""

import json
import pickle

import lmdb
import numpy as np

from tests.helpers import write_table, write_video

DROID, RH20T = "3072_exterior_image_1_left", "RH20T_cfg1_task_0001_user_0002_scene_0003_cfg_0001_036422060215"
TEXTS = ("instruction_add", "substask", "primitive_skill", "segmentation")
THINGS = ("cup", "towel", "lid", "marker", "sponge", "block", "spoon", "apple", "bowl", "brush", "cable", "plug")


def raw_episode(size=(320, 180)):
    """40 frames. The first two clips share frame 12, frames 21 to 24 are in no clip, and the ends are not reached."""
    scale = size[0] / 320
    path = np.c_[100 + 4 * np.arange(40), 150 - 2 * np.arange(40)] * scale
    path[20] = -3, 50  # Outside, which voids the traces of frames 11 to 20.
    path[39] = size[0] + 5, 60  # Within the margin.
    things = {t: {"obj_box": (np.array([[50 + t, 60], [90 + t, 100]]) * scale)} for t in range(40) if t != 5}
    things[0] = {"obj_box": [[-4, 60 * scale], [90 * scale, 100 * scale]]}
    grippers = {t: {"gripper_box": (path[t] + [[-10, -20], [10, 0]]).tolist()} for t in range(40)}
    touch = {"contact_frame": np.int64(8), "contact_pt": path[8] + [[-6, 0], [6, 0]], "contact_box": None}
    return {
        "all_language": {
            "frames": 40,
            "time_clip": [(2, 12), (12, 20), (25, 37)],
            "instruction": "make a crêpe",
            "task_steps": ["pick up the pan", "move the pan to the stove", "hit the egg"],
            "action_steps": ["pick", "Move with Object", "Strick"],
        },
        "all_gripper_box": grippers,
        "all_grounding_box": things,
        "all_contact_point": {
            (3, 18): touch,
            (26, 36): {"contact_frame": 30, "contact_pt": [200, 90], "contact_box": None},
        },
        "all_traj": {"trace": path},
        "origin_shape": size,
    }


def random_episode(seed, frames=60):
    """Four steps with one of twelve things, in 320 x 180."""
    rng = np.random.default_rng(seed)
    thing, goal = rng.choice(THINGS, 2, replace=False).tolist()
    stops = rng.uniform([110, 65], [210, 115], (5, 2))
    path = np.stack([np.interp(np.arange(frames), np.linspace(0, frames, 5), axis) for axis in stops.T], axis=1)
    quarter, touch = frames // 4, frames // 4 - 4
    held = path[np.arange(frames).clip(touch, 3 * quarter)]
    skills = ["pick", "transfer", "place", str(rng.choice(["push", "press", "twist", "slide"]))]
    texts = [
        f"pick up the {thing}",
        f"transfer the {thing}",
        f"place the {thing} by the {goal}",
        f"{skills[3]} the {goal}",
    ]
    return {
        "all_language": {
            "frames": frames,
            "time_clip": [(n * quarter, (n + 1) * quarter - 1) for n in range(4)],
            "instruction": f"put the {thing} by the {goal}",
            "task_steps": texts,
            "action_steps": skills,
        },
        "all_gripper_box": {t: {"gripper_box": (path[t] + [[-12, -24], [12, 2]]).tolist()} for t in range(frames)},
        "all_grounding_box": {t: {"obj_box": (held[t] + [[-9, -8], [9, 8]]).tolist()} for t in range(frames)},
        "all_contact_point": {
            (0, 3 * quarter): {
                "contact_frame": touch,
                "contact_pt": path[touch] + [[-7, 0], [7, 0]],
                "contact_box": None,
            }
        },
        "all_traj": {"trace": path},
        "origin_shape": (320, 180),
    }


def records_of(raw):
    """By the rules that the release documents for its LMDB."""
    language, (width, height) = raw["all_language"], raw["origin_shape"] or (224, 224)
    length, clips = language["frames"], [list(clip) for clip in language["time_clip"]]
    clips[0][0], clips[-1][1] = 0, length - 1

    def whole(points):
        return None if points is None else np.round(np.maximum(points, 0)).astype(int).tolist()

    def box(kind, frame):
        return next(iter(raw[kind].get(frame, {None: None}).values()))

    records = {}
    for frame in range(length):
        step = max((n for n, (start, end) in enumerate(clips) if start <= frame <= end), default=0)
        gripper, trace = np.array(box("all_gripper_box", frame)), raw["all_traj"]["trace"][frame : frame + 10]
        trace = np.r_[trace, trace[[-1] * (10 - len(trace))]]
        is_traced = (trace > 0).all() and (trace <= [width + 9, height + 9]).all()
        record = {"origin_shape": (width, height), "time_clip": clips, "instruction_add": language["instruction"]}
        record |= {"substask": language["task_steps"][step], "primitive_skill": language["action_steps"][step]}
        record |= {
            "segmentation": None,
            "object_box": whole(box("all_grounding_box", frame)),
            "placement_proposal": whole(box("all_grounding_box", clips[step][1])),
            "trace": whole(np.minimum(trace, [width - 1, height - 1])) if is_traced else None,
            "gripper_box": whole(gripper) if (gripper > 0).all() and (gripper < [width, height]).all() else None,
        }
        contact = None, None, None, None
        for (start, end), touch in raw["all_contact_point"].items():
            if start <= frame <= end:
                at = int(touch["contact_frame"])
                ahead = (
                    at,
                    [0.4, -0.1, 0.2, 3.1, 0.0, at / 100],
                    whole(box("all_gripper_box", at)),
                    whole(touch["contact_pt"]),
                )
                contact = ahead if frame <= at else (-1, [], [], [])
        names = "contact_frame", "state_affordance", "affordance_box", "contact_points"
        records[frame] = record | dict(zip(names, contact, strict=True))
    return records


def write_raw(path, episodes, protocol=4):
    path.write_bytes(pickle.dumps(episodes, protocol))
    return path


def write_lmdb(path, episodes):
    """`episodes` gives names with their records, or with the bytes to store."""
    with lmdb.open(str(path), map_size=2**36) as store, store.begin(write=True) as transaction:
        for name, records in episodes.items() if isinstance(episodes, dict) else episodes:
            transaction.put(name.encode(), records if isinstance(records, bytes) else pickle.dumps(records))
    return path


def columns_of(name, records):
    """All are text. The traces are graded Secondary, and the rest Primary."""
    columns = {"episode_name": [name] * len(records)}
    for field in records[0]:
        cells = [record[field] for record in records.values()]
        cells = columns[f"annotation.{field}"] = [
            "" if x is None else x if field in TEXTS else json.dumps(x) for x in cells
        ]
        if field not in ("time_clip", "origin_shape"):
            columns[f"Q_annotation.{field}"] = [
                cell and ("Secondary" if field == "trace" else "Primary") for cell in cells
            ]
    return columns


def write_release(path, episodes, videos=True, edit=lambda columns: None):
    """A LeRobot set whose videos are half of 320 x 180, and show the object as a white box on an episode's own grey."""
    features = {"observation.images.primary": "video", "action": "float64", "state": "float64", "timestamp": "float32"}
    for number, (name, records) in enumerate(episodes.items()):
        edit(columns := columns_of(name, records))
        features |= dict.fromkeys(columns, "string")
        steps = np.arange(len(records))
        columns |= {key: list(np.outer(steps, np.arange(7.0)) + number) for key in ("action", "state")}
        write_table(path / f"data/chunk-000/episode_{number:06d}.parquet", columns | {"timestamp": steps / 10})
        if videos:
            frames = np.full((len(records), 90, 160, 3), 20 + 3 * number % 100, np.uint8)
            for frame, record in zip(frames, records.values(), strict=True):
                if record["object_box"]:
                    (left, top), (right, bottom) = np.multiply(record["object_box"], 160) // record["origin_shape"][0]
                    frame[top:bottom, left:right] = 255
            write_video(path / f"videos/chunk-000/observation.images.primary/episode_{number:06d}.mp4", frames)
    info = {"codebase_version": "v2.1", "fps": 10, "features": {key: {"dtype": kind} for key, kind in features.items()}}
    info["data_path"] = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"
    info["video_path"] = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"
    (path / "meta").mkdir()
    (path / "meta" / "info.json").write_text(json.dumps(info))
    return path


def write_one_task(path, episodes=10):
    """Short episodes with one instruction, on which even a tiny planner learns a plan's form."""
    raws = [random_episode(seed, 24) for seed in range(episodes)]
    for raw in raws:
        raw["all_language"]["instruction"] = "tidy up"
    return write_release(path, {str(seed): records_of(raw) for seed, raw in enumerate(raws)})
