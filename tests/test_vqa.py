"""RoboInter-VQA's generators, files and scores."""

import collections
import functools
import itertools
import json
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from nltk.translate.bleu_score import SmoothingFunction, sentence_bleu

from robointer_jax import open_annotations, read_vqa, score_vqa, write_vqa
from robointer_jax.settings import Asking
from robointer_jax.vqa import answers, generating, metrics
from robointer_jax.vqa.coordinates import FORMS
from robointer_jax.vqa.tasks import TASKS, Kind
from tests import robointer_release as release
from tests.blind import VISUAL, blind, one_letter
from tests.helpers import refusal, snapshot
from tests.properties import quick
from visuomotor import cli
from visuomotor.data import images
from visuomotor.data.images import smart_size

RAW = {f"{n // 2}_exterior_image_{1 + n % 2}_left": release.random_episode(n // 2) for n in range(300)}


@pytest.fixture(scope="module")
def annotations(tmp_path_factory):
    return open_annotations(release.write_raw(tmp_path_factory.mktemp("data") / "droid.pkl", RAW))


@pytest.fixture(scope="module")
def questions(annotations, tmp_path_factory):
    write_vqa(annotations, folder := tmp_path_factory.mktemp("vqa"), images=False, val_fraction=0.5)
    return folder


@pytest.fixture(scope="module")
def items(questions):
    return {split: list(read_vqa(questions, split)) for split in ("train", "val")}


def test_all_29_tasks_are_filed_as_in_the_release_and_split_by_trajectory(questions, items):
    assert collections.Counter(task.is_spatial for task in TASKS.values()) == {True: 9, False: 20}
    trajectories = [{re.search(r"/(\d+)_exterior", item.id)[1] for item in some} for some in items.values()]
    assert not trajectories[0] & trajectories[1] and min(map(len, trajectories)) > 55
    for some in items.values():
        assert {item.task.name for item in some} == set(TASKS) and len({item.id for item in some}) == len(some)
        assert all(item.prompt.count("<image>") == len(item.images) for item in some)
        assert {len(item.images) for item in some if item.task.kind == Kind.TEXT} == {8}
    for name in ("Understanding/meta/val/traj_choice.json", "Task_planning/meta/val/decide/task_planning.json"):
        assert json.loads((questions / name).read_text())
    file = questions / "Generation/meta/train/droid/smart_resize_format/droid_traj_qa.json"
    record = json.loads(file.read_text())[0]
    assert list(record) == ["id", "task", "conversations", "images", "gt", "h", "w", "new_h", "new_w"]
    assert [record[key] for key in ("h", "w", "new_h", "new_w")] == [180, 320, 168, 308]
    human, model = record["conversations"]
    points = json.loads(model["value"])["future_traj"]
    assert (human["from"], model["from"], len(points)) == ("human", "gpt", 10) and f"starts at {points[0]}" in human[
        "value"
    ]


def from_the_raw_episode(item):
    """The answer, for tasks whose last picture's name gives its frame. Each step has 15 frames."""
    raw, frame = RAW[item.id.split("/")[1]], int(item.images[-1].stem.partition("_")[2])
    steps, clip = raw["all_language"]["task_steps"], frame // 15

    def letter(text):
        return (found := re.search(f"(.). {text}\n", item.prompt)) and found[1]

    return {
        "current_box_qa": raw["all_grounding_box"][frame]["obj_box"],
        "gripper_det_qa": raw["all_gripper_box"][frame]["gripper_box"],
        "final_box_qa": raw["all_grounding_box"][15 * clip + 14]["obj_box"],
        "contact_box_qa": raw["all_gripper_box"][11]["gripper_box"],
        "contact_point_qa": raw["all_contact_point"][0, 45]["contact_pt"],
        "contact_decide": "Yes" if frame >= 11 else "No",
        "Past_Description_Task": frame % 15 == 14 and steps[clip],
        "Future_Prediction_Task": steps[clip] in item.prompt and steps[(clip + 1) % 4],
        "Planning_Remaining_Steps_Task": " ".join(f"{n}. {step}." for n, step in enumerate(steps[clip:], 1)),
        "Discriminative_Affordance_Positive_Task": f": {steps[clip]}." in item.prompt and "Yes",
        "Discriminative_Affordance_Negative_Task": f": {steps[clip]}." not in item.prompt and "No",
        "Success_Positive_Task": frame % 15 == 14 and "Yes",
        "Success_Negative_Task": frame % 15 < 5 and "No",
        **dict.fromkeys(
            ("traj_qa", "traj_qa_wo_init_pos"),
            raw["all_traj"]["trace"][np.linspace(frame, 15 * clip + 14, 10).round().astype(int)],
        ),
        **dict.fromkeys(
            ("Planning_Task", "Planning_with_Context_Task", "Generative_Affordance_Task"),
            frame % 15 == 0 and steps[clip],
        ),
        **dict.fromkeys(("Past_Multi_task_Selection", "Future_Multi_task_Selection"), letter(steps[clip])),
        **dict.fromkeys(("Past_Primitive_Selection", "Future_Primitive_Selection"), letter(steps[clip].split()[0])),
    }[item.task.name]


def test_answers_agree_with_the_raw_annotations(items):
    for item in (item for item in items["val"] if item.task.name not in VISUAL or item.task.kind == Kind.DECIDE):
        truth = from_the_raw_episode(item)
        assert item.truth == truth if isinstance(item.truth, str) else np.abs(item.truth - truth).max() <= 0.5


@pytest.mark.parametrize("form", FORMS)
def test_true_answers_score_perfectly_in_each_form(questions, items, form):
    some = [item for item in read_vqa(questions, "val", form) if form == "origin" or item.task.key]
    rows = score_vqa(some, {item.id: item.answer for item in some})
    perfect = {"accuracy": 1, "iou": 1, "rmse": 0, "dtw": 0, "bleu": 100, "malformed": 0}
    assert all(row[metric] == perfect[metric] for row in rows.values() for metric in row if metric != "questions")
    pixels = {item.id: item.truth for item in items["val"]}
    assert max(np.abs(item.truth - pixels[item.id]).max() for item in some if item.task.key) < 1.1


def test_a_model_that_cannot_see_scores_near_chance(items):
    train, val = ([item for item in some if item.task.name in VISUAL] for some in items.values())
    for model in (blind(train), *map(one_letter, "ABCD")):
        rows = score_vqa(val, {item.id: model(item) for item in val})
        for task in VISUAL:
            chance, count = 0.5 if task == "contact_decide" else 0.25, rows[task]["questions"]
            assert count > 150 and abs(rows[task]["accuracy"] - chance) < 3.5 * (chance * (1 - chance) / count) ** 0.5


def test_a_subtask_that_never_has_a_path_is_never_offered_for_one(tmp_path):
    raws = {str(seed): release.random_episode(seed) for seed in range(20)}
    for raw in raws.values():
        start, end = raw["all_language"]["time_clip"][1]
        raw["all_language"]["task_steps"][1] = "wait"
        raw["all_traj"]["trace"][start : end + 1] = [raw["all_traj"]["trace"][start]] * (end + 1 - start)
    asked = generating.ask(open_annotations(release.write_raw(tmp_path / "a.pkl", raws)), Asking(), filmed=False)
    texts = [question.text for one in asked for task, _, question in one.questions if task.name == "trajlang_choice"]
    assert len(texts) > 20 and not any("wait" in text for text in texts)


def test_no_picture_crosses_the_split_and_the_right_mark_is_the_true_one(annotations):
    asked = list(generating.ask(annotations.first(60), Asking(val_fraction=0.5), filmed=False))
    for one in asked:
        for task, _, question in one.questions:
            panels = [panel for picture in question.pictures for panel in picture]
            assert {asked[panel.episode].split for panel in panels} == {one.split}
            if task.name in ("traj_choice", "grasppose_choice"):
                [mark], clip = panels["ABCD".index(question.answer)].marks, one.annotation.clip_at(panels[0].frame)
                truth = one.annotation.path[clip.end] if mark.shape == "route" else one.annotation.contacts[0].points[1]
                assert [np.allclose(panel.marks[0].points[-1], truth) for panel in panels].count(True) == 1
                assert np.allclose(mark.points[-1], truth)
            elif task.name == "traj_direction_choice":
                colour = {"red": (1, 0, 0), "green": (0, 1, 0), "blue": (0, 0, 1), "yellow": (1, 1, 0)}
                named = colour[re.search(f"{question.answer}\\. (\\w+)", question.text)[1]]
                [arrow] = [mark.points for mark in panels[0].marks if tuple(np.greater(mark.colour, 200)) == named]
                path = one.annotation.path[panels[0].frame : one.annotation.clip_at(panels[0].frame).end + 1]
                assert np.dot((arrow[1] - arrow[0]) * [320, 180], (path[-1] - path[0]) * [320, 180]) > 0


def test_pictures_show_what_their_answers_say(tmp_path, capsys):
    raws = {f"{n}_exterior_image_1_left": release.random_episode(n) for n in range(6)}
    raws["0_exterior_image_1_left"]["all_language"]["instruction"] = "look at <image>"
    source = release.write_release(tmp_path / "anno", {name: release.records_of(raw) for name, raw in raws.items()})
    for name in ("a", "b"):
        assert cli.main(["vqa", str(source), "--output", str(tmp_path / name), "--val-fraction", "1"]) == 0
    assert list(snapshot(tmp_path / "a").values()) == list(snapshot(tmp_path / "b").values())
    for item in read_vqa(tmp_path / "a"):
        assert all(path.exists() for path in item.images) and item.prompt.count("<image>") == len(item.images)
        if item.task.name in ("current_box_qa", "grounding_choice"):
            picture = images.decode(item.images[0].read_bytes()).astype(int)
        if item.task.name == "current_box_qa":
            rows, columns = np.nonzero(picture.min(-1) > 150)
            np.testing.assert_allclose([[columns.min(), rows.min()], [columns.max(), rows.max()]], item.truth, atol=3)
        elif item.task.name == "grounding_choice":
            panels = picture.reshape(2, 180, 2, 320, 3).swapaxes(1, 2).reshape(4, 180, 320, 3)
            white = np.argwhere(panels[:, 20:].min((0, -1)) > 200).mean(0) + np.array([20, 0])
            purple = [np.argwhere(panel[..., 2] - panel[..., 1] > 50).mean(0) for panel in panels]
            assert "ABCD"[np.linalg.norm(purple - white, axis=1).argmin()] == item.answer
    assert "holds questions already" in refusal(capsys, ["vqa", source, "--output", tmp_path / "a"])

    counts = write_vqa(open_annotations(source), tmp_path / "best", images=False, grade="primary")["questions"]
    assert sum(counts["traj_qa"].values()) == 0 < sum(counts["current_box_qa"].values())


def test_idle_frames_are_not_asked_about(tmp_path):
    name, source = next(iter(RAW)), release.write_raw(tmp_path / "a.pkl", dict(itertools.islice(RAW.items(), 1)))
    (tmp_path / "idle.json").write_text(json.dumps({name: [20, 24, 5]}))
    [one] = generating.ask(open_annotations(source, idle=tmp_path / "idle.json"), Asking(per_episode=30), filmed=False)
    assert {question.pictures[0][0].frame for task, _, question in one.questions if task.key} == set(range(20, 25))
    films = [question.pictures for task, _, question in one.questions if task.kind == Kind.TEXT]
    assert {picture[0].frame for film in films for picture in film} == set(range(20, 25))


def test_clips_without_subtasks_and_few_skills_give_no_misleading_question(tmp_path):
    raws = {str(seed): release.random_episode(seed) for seed in range(8)}
    for raw in raws.values():
        raw["all_language"] |= {"task_steps": None, "action_steps": ["pick", "transfer", "place", "place"]}
    annotations = open_annotations(release.write_raw(tmp_path / "a.pkl", raws))
    asked = [one for some in generating.ask(annotations, Asking(per_episode=9), False) for one in some.questions]
    frames = [question.pictures[0][0].frame for task, _, question in asked if task.name in ("final_box_qa", "traj_qa")]
    assert min(frames) >= 45 and not any("Primitive" in task.name for task, *_ in asked)


def released(folder, name, *records):
    (file := folder / name).parent.mkdir(parents=True, exist_ok=True)
    turns = [
        {"conversations": [{"from": "human", "value": "<image>?"}, {"from": "gpt", "value": x["gt"]}]} for x in records
    ]
    file.write_text(
        json.dumps([turn | record for turn, record in zip(turns, records, strict=True)]), encoding="utf-8-sig"
    )


def test_the_command_scores_files_in_the_released_layout(tmp_path, capsys):
    size = {"images": "image/val/a.jpg", "h": 180, "w": 320, "new_h": 168, "new_w": 308}
    within, box = "Generation/meta/val/llava_format/all_", '{"final_bbox": [[0, 0], [0.5, 0.5]]}'
    released(tmp_path, f"{within}final_box_qa.json", *({"id": n, "gt": box} | size for n in range(3)))
    released(
        tmp_path, f"{within}traj_qa_wo_init_pos.json", *({"id": n, "gt": "[[0, 0], [0.1, 0]]"} | size for n in (0, 5))
    )
    released(tmp_path, "Understanding/meta/val/contact_decide.json", {"id": "c", "gt": "No"})
    released(
        tmp_path, "Task_planning/meta/val/choice/task_planning.json", {"id": "7#Past_Primitive_Selection#1", "gt": "B"}
    )
    said = [
        {"id": 0, "task": "final_box_qa", "answer": "```json\n[0.25, 0, 0.75, 0.5]\n```"},
        {"id": 1, "answer": {"final_bbox": [[0.46, 0], [1, 0.5]]}},
        {"id": 2, "answer": "somewhere"},
        {"id": 0, "task": "traj_qa_wo_init_pos", "pred": '{"future_traj": [[0, 0.1], [0.1, 0.1]]}'},
        {"id": "c", "answer": ""},
        {"id": "7#Past_Primitive_Selection#1", "answer": " B. pick"},
    ]
    arguments = ["score", str(tmp_path), str(file := tmp_path / "answers.jsonl"), "--form", "llava"]
    for text in ("\n\n".join(map(json.dumps, said)), json.dumps(said, indent=1)):
        file.write_text(text, encoding="utf-8-sig", newline="\r\n")
        assert cli.main([*arguments, "--json"]) == 0
        rows = json.loads(capsys.readouterr().out)
        expected = {"accuracy": 1 / 3, "iou": (1 / 3 + 0.04) / 3, "malformed": 1 / 3, "questions": 3}
        assert rows["final_box_qa"] == pytest.approx(expected)
        assert rows["traj_qa_wo_init_pos"]["dtw"] == pytest.approx((2 * 18 + 2 * np.hypot(320, 180)) / 2)
        assert (rows["contact_decide"]["accuracy"], rows["all choice"]["accuracy"]) == (0, 1)
    assert cli.main(arguments) == 0 and re.search(r"final_box_qa +0\.333", capsys.readouterr().out)
    for rows, message in [
        ([{"id": 0, "answer": ""}], "Several tasks"),
        ([{"id": "typo", "answer": ""}], "1 answers are to no question"),
        ([said[1], said[1] | {"answer": ""}], "a second time"),
        ([{"answer": "A"}], "Item 1"),
    ]:
        file.write_text(json.dumps(rows))
        assert message in refusal(capsys, arguments)


@pytest.mark.parametrize(
    ("task", "answer"),
    [
        *(("traj_choice", text) for text in ("", "A or B", "ABCD", "A cup", "a cup", "E")),
        *(("contact_decide", text) for text in ("yes no", "not sure", "Nope")),
        *(("final_box_qa", text) for text in ("[[5, 5], [1, 1]]", "[[0, 0], [NaN, 1]]", '{"box": [[0, 0], [1, 1]]}')),
        *(("traj_qa", text) for text in ("[]", "[[1]]", "[" * 5000, "[[1e999, 0]]")),
    ],
)
def test_hedges_and_broken_answers_are_malformed(task, answer):
    assert answers.parse(TASKS[task], answer) is None


@quick
@given(st.sampled_from(list(TASKS.values())), st.text('[],{}":.0123456789 AYesNo`', max_size=30))
def test_any_answer_is_parsed_or_malformed(task, answer):
    said = answers.parse(task, answer)
    assert said is None or (np.isfinite(said).all() and said.shape[1] == 2 if task.key else said.strip())


WORDS = st.lists(st.sampled_from(["pick", "up", "the", "cup"]), min_size=1, max_size=8)
PATHS = st.lists(st.tuples(st.integers(0, 99), st.integers(0, 99)), min_size=1, max_size=6).map(np.array)


@quick
@given(WORDS, WORDS)
def test_bleu_is_nltks(said, wanted):
    orders, smoothing = [min(n, len(wanted)) for n in (1, 2, 3, 4)], SmoothingFunction().method1
    expected = np.mean([sentence_bleu([wanted], said, [1 / n] * n, smoothing) for n in orders])
    assert metrics.bleu(" ".join(said).upper(), " ".join(wanted)) == pytest.approx(expected)


@quick
@given(PATHS, PATHS)
def test_dtw_is_the_cheapest_matching(first, second):
    @functools.cache
    def least(i, j):
        before = [least(i - a, j - b) for a, b in ((0, 1), (1, 0), (1, 1)) if i >= a and j >= b]
        return np.hypot(*(first[i] - second[j])) + min(before, default=0)

    assert metrics.dtw(first, second) == pytest.approx(least(len(first) - 1, len(second) - 1))


def test_rmse_and_qwens_sizes():
    assert metrics.points_rmse(np.array([[3, 1], [4, 1]]), np.zeros((2, 2))) == pytest.approx((12.5**0.5 + 1) / 2)
    sizes = [(640, 360), (1920, 1080), (30, 30)]
    assert [smart_size(*size) for size in sizes] == [(644, 364), (1316, 728), (56, 56)]
