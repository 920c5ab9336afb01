"""The built-in records and mixtures. docs/sources.md gives their origins, and what is unconfirmed in them."""

from typing import Any

from visuomotor.config import SourceConfig

# The styles in which sources were written.
_RT1: dict[str, Any] = {
    "translation": "action/world_vector",
    "rotation": "action/rotation_delta",
    "gripper": "action/gripper_closedness_action",
    "text": "observation/natural_language_instruction",
}
_FLAT: dict[str, Any] = {"translation": "action[0:3]", "rotation": "action[3:6]", "gripper": "action[6]"}
_QUATERNION = _FLAT | {"rotation": "action[3:7]", "rotation_form": "quaternion", "gripper": "action[7]"}
_PLANAR: dict[str, Any] = {"translation": "action"}
_WRIST = {"wrist_camera": "wrist_image"}
_ROBOSUITE = _FLAT | _WRIST | {"gripper_form": "signed_closed", "rotation_form": "axis_angle"}
_BOTH_BGR = _WRIST | {"bgr_cameras": "image,wrist_image"}
# Bridge's commands differ from what the arm did, so its motion is the change of state. Its first step does nothing.
_BRIDGE = {
    "translation": "observation/state[0:3]",
    "rotation": "observation/state[3:6]",
    "motion": "state",
    "skip_first": 1,
}


def _record(rate_hz: float, style: dict[str, Any], **own: Any) -> SourceConfig:
    usual: dict[str, Any] = {"camera": "image", "motion": "delta", "text": "language_instruction"}
    return SourceConfig(rate_hz=float(rate_hz), **usual | style | own)


RECORDS = {
    "fractal20220817_data": _record(3, _RT1, gripper_form="relative"),
    "kuka": _record(10, _RT1, gripper_form="relative", keep_if="success"),
    "bridge_oxe": _record(
        5,
        _RT1 | _BRIDGE,
        action="action/world_vector,action/rotation_delta,action/open_gripper",
        gripper="action/open_gripper",
        gripper_form="open",
    ),
    "bridge_orig": _record(5, _FLAT | _BRIDGE, camera="image_0", gripper_form="thresholded"),
    "taco_play": _record(
        15,
        _RT1,
        camera="rgb_static",
        wrist_camera="rgb_gripper",
        translation="action/rel_actions_world[0:3]",
        rotation="action/rel_actions_world[3:6]",
        gripper="action/rel_actions_world[6]",
        gripper_form="signed_open",
    ),
    "jaco_play": _record(10, _RT1, wrist_camera="image_wrist", rotation=None, gripper_form="relative"),
    "berkeley_cable_routing": _record(10, _RT1, wrist_camera="wrist45_image", gripper=None),
    "roboturk": _record(10, _RT1, camera="front_rgb", gripper_form="signed_closed"),
    "viola": _record(20, _RT1, camera="agentview_rgb", wrist_camera="eye_in_hand_rgb", gripper_form="signed_closed"),
    "berkeley_autolab_ur5": _record(
        5, _RT1, wrist_camera="hand_image", bgr_cameras="hand_image", gripper_form="relative"
    ),
    "toto": _record(30, _RT1, gripper="action/open_gripper", gripper_form="open", motion="unknown"),
    "language_table": _record(10, _PLANAR, camera="rgb", text="observation/instruction"),
    "stanford_hydra_dataset": _record(10, _FLAT | _BOTH_BGR, gripper_form="closed"),
    "austin_buds_dataset": _record(20, _ROBOSUITE),
    "nyu_franka_play_dataset": _record(
        3, {}, translation="action[7:10]", rotation="action[10:13]", gripper="action[13]", gripper_form="signed_open"
    ),
    "furniture_bench_dataset": _record(10, _QUATERNION | _WRIST, gripper_form="signed_closed"),
    "ucsd_kitchen_dataset": _record(2, _FLAT, gripper_form="open", motion="unknown"),
    "austin_sailor_dataset": _record(20, _ROBOSUITE),
    "austin_sirius_dataset": _record(20, _ROBOSUITE),
    "dlr_edan_shared_control": _record(5, _FLAT, gripper_form="closed", motion="unknown"),
    "iamlab_cmu_pickup_insert": _record(20, _QUATERNION | _WRIST, gripper_form="open", motion="unknown"),
    "utaustin_mutex": _record(20, _ROBOSUITE | _BOTH_BGR),
    "berkeley_fanuc_manipulation": _record(
        10, _FLAT | _BOTH_BGR, gripper="observation/state[6]", gripper_form="closed"
    ),
    "cmu_stretch": _record(10, _FLAT, gripper_form="open", motion="unknown"),
    "bc_z": _record(
        10,
        _RT1,
        translation="action/future/xyz_residual[0:3]",
        rotation="action/future/axis_angle_residual[0:3]",
        rotation_form="axis_angle",
        gripper="action/future/target_close[0]",
        gripper_form="closed",
    ),
    "fmb": _record(
        10,
        _FLAT,
        camera="image_side_1",
        wrist_camera="image_wrist_1",
        bgr_cameras="image_side_1,image_side_2,image_wrist_1,image_wrist_2",
        gripper_form="open",
        motion="unknown",
    ),
    "dobbe": _record(3.75, _FLAT, camera="wrist_image", gripper_form="open", motion="unknown"),
    "berkeley_gnm_recon": _record(3, _PLANAR),
    "berkeley_gnm_cory_hall": _record(5, _PLANAR),
    "berkeley_gnm_sac_son": _record(10, _PLANAR),
    "droid": _record(
        15,
        {
            "camera": "exterior_image_1_left",
            "other_camera": "exterior_image_2_left",
            "wrist_camera": "wrist_image_left",
        },
        translation="action_dict/cartesian_velocity[0:3]",
        rotation="action_dict/cartesian_velocity[3:6]",
        gripper="action_dict/gripper_position",
        gripper_form="closed",
        motion="velocity",
        idle_below=1e-5,
    ),
    **{f"libero_{suite}": _record(20, _ROBOSUITE) for suite in ("spatial", "object", "goal", "10", "90")},
}

# Other names of a source's folder. Where there are several candidates, the schema decides.
ALIASES = {
    **dict.fromkeys(("bridge", "bridge_dataset", "bridge_oxe", "bridge_orig"), ("bridge_oxe", "bridge_orig")),
    "fmb_dataset": ("fmb",),
    "droid_100": ("droid",),
}
# The script that makes `preprocessed` copies leaves these sources' colours as they were.
NEVER_CORRECTED = ("fmb",)
SUFFIXES = ("_converted_externally_to_rlds", "_no_noops")

# Weights multiply each source's count of frames.
_SHARED = {
    "taco_play": 2.0,
    "jaco_play": 1.0,
    "berkeley_cable_routing": 1.0,
    "roboturk": 2.0,
    "viola": 2.0,
    "berkeley_autolab_ur5": 2.0,
    "toto": 1.0,
    "language_table": 0.1,
    "stanford_hydra_dataset": 2.0,
    "austin_buds_dataset": 1.0,
    "nyu_franka_play_dataset": 3.0,
    "furniture_bench_dataset": 0.1,
    "ucsd_kitchen_dataset": 2.0,
    "austin_sailor_dataset": 1.0,
    "austin_sirius_dataset": 1.0,
    "dlr_edan_shared_control": 1.0,
    "iamlab_cmu_pickup_insert": 1.0,
    "utaustin_mutex": 1.0,
    "berkeley_fanuc_manipulation": 2.0,
    "cmu_stretch": 1.0,
    "bc_z": 0.2,
    "fmb": 1.0,
    "dobbe": 0.2,
}
_NAVIGATION = {f"berkeley_gnm_{place}": 1.0 for place in ("recon", "cory_hall", "sac_son")}
MIXTURES = {
    "terra": {"fractal20220817_data": 0.5, "kuka": 0.1, "bridge_oxe": 1.0} | _SHARED | _NAVIGATION,
    "openvla": {"fractal20220817_data": 0.54087, "kuka": 0.8341, "bridge_orig": 1.0} | _SHARED | {"droid": 0.06},
}
