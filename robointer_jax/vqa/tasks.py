"""RoboInter-VQA's 29 tasks, under the release's names: where each is filed, and how it is answered."""

import enum
from typing import NamedTuple

LETTERS = "ABCD"
GENERATION, UNDERSTANDING, PLANNING = "Generation", "Understanding", "Task_planning"


class Kind(enum.StrEnum):
    BOX = "box"
    POINTS = "points"
    TRACE = "trace"
    CHOICE = "choice"
    DECIDE = "decide"
    TEXT = "planning"


class Task(NamedTuple):
    name: str
    folder: str
    kind: Kind
    is_spatial: bool = False
    key: str = ""  # Of the answer's JSON object, if it holds coordinates.


TASKS = {
    task.name: task
    for task in (
        Task("current_box_qa", GENERATION, Kind.BOX, True, "current_bbox"),
        Task("contact_box_qa", GENERATION, Kind.BOX, True, "contact_bbox"),
        Task("contact_point_qa", GENERATION, Kind.POINTS, True, "contact_point"),
        Task("final_box_qa", GENERATION, Kind.BOX, True, "final_bbox"),
        Task("gripper_det_qa", GENERATION, Kind.BOX, True, "gripper_det_bbox"),
        Task("grounding_choice", UNDERSTANDING, Kind.CHOICE, True),
        Task("grasppose_choice", UNDERSTANDING, Kind.CHOICE, True),
        Task("Scene_Understanding", PLANNING, Kind.CHOICE, True),
        Task("contact_decide", UNDERSTANDING, Kind.DECIDE, True),
        Task("traj_choice", UNDERSTANDING, Kind.CHOICE),
        Task("traj_direction_choice", UNDERSTANDING, Kind.CHOICE),
        Task("trajlang_choice", UNDERSTANDING, Kind.CHOICE),
        Task("Past_Multi_task_Selection", PLANNING, Kind.CHOICE),
        Task("Future_Multi_task_Selection", PLANNING, Kind.CHOICE),
        Task("Past_Primitive_Selection", PLANNING, Kind.CHOICE),
        Task("Future_Primitive_Selection", PLANNING, Kind.CHOICE),
        Task("Temporal_Understanding", PLANNING, Kind.CHOICE),
        Task("Success_Positive_Task", PLANNING, Kind.DECIDE),
        Task("Success_Negative_Task", PLANNING, Kind.DECIDE),
        Task("Discriminative_Affordance_Positive_Task", PLANNING, Kind.DECIDE),
        Task("Discriminative_Affordance_Negative_Task", PLANNING, Kind.DECIDE),
        Task("traj_qa", GENERATION, Kind.TRACE, key="future_traj"),
        Task("traj_qa_wo_init_pos", GENERATION, Kind.TRACE, key="future_traj"),
        Task("Planning_Task", PLANNING, Kind.TEXT),
        Task("Planning_with_Context_Task", PLANNING, Kind.TEXT),
        Task("Planning_Remaining_Steps_Task", PLANNING, Kind.TEXT),
        Task("Generative_Affordance_Task", PLANNING, Kind.TEXT),
        Task("Future_Prediction_Task", PLANNING, Kind.TEXT),
        Task("Past_Description_Task", PLANNING, Kind.TEXT),
    )
}
