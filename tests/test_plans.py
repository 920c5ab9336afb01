"""F-CoT's text, the open-loop score, diffusion, and the benchmarks besides RoboInter-VQA."""

import json

import jax.numpy as jnp
import numpy as np
import PIL.Image
import pytest
from hypothesis import given
from hypothesis import strategies as st

from robointer_jax import Skill, plans, read_benchmark, score_benchmark
from robointer_jax.executor import scores
from robointer_jax.planner.asking import drawn
from robointer_jax.planner.config import FIELDS, PlanConfig
from robointer_jax.planner.model import Habits
from robointer_jax.planner.scores import mean_plan, score_plans
from tests import helpers
from tests.properties import quick
from visuomotor import UserError, cli
from visuomotor.data.formats import tfrecord
from visuomotor.data.images import encode_jpeg, read_image
from visuomotor.nn import diffusion

BOX = PlanConfig("object_box,skill", 100)
YES = "<PRED:ANSWER><PRED:DISCRETE><PRED:BINARY>yes</PRED:BINARY></PRED:DISCRETE></PRED:ANSWER>"
EXCHANGES = (
    f"<task:success:discrete:True>\nlift the banana: Q: done? <PRED>A: {YES}\n</PRED>"
    "<task:past_description:freeform>\nQ: what happened? <PRED>A: put the red cup down\n</PRED>"
)


@quick
@given(st.sets(st.sampled_from(FIELDS), min_size=1), st.integers(10, 10_000), st.text(min_size=1), st.integers(0, 99))
def test_any_subset_of_fields_comes_back_within_half_a_unit(fields, units, subtask, seed):
    config, rng = PlanConfig(" , ".join(sorted(fields)), units), np.random.default_rng(seed)
    plan = {field: np.sort(rng.random((2, 2)), 0) for field in FIELDS} | {"subtask": subtask, "skill": Skill.POUR}
    plan |= {"trace": rng.random((10, 2)), "grasp_pose": rng.normal(size=6), "placement": None}
    back = plans.parsed(text := plans.written(plan, config), config)
    assert (
        list(json.loads(text)) == [field for field in FIELDS if field in fields] and plans.written(back, config) == text
    )
    for field, value in back.items():
        limit = 0.5 / (1000 if field == "grasp_pose" else units) + 1e-9
        assert np.abs(value - plan[field]).max() <= limit if isinstance(value, np.ndarray) else value == plan[field]


@pytest.mark.parametrize(
    "change",
    [
        ("}", ""),
        ('"skill":"pick",', ""),
        ("}", ',"trace":null}'),
        ("pick", "dance"),
        *(("40", wrong) for wrong in ("100", "-1", "4.5", "1", '"40"', "40,41", "[" * 100_000)),
    ],
)
def test_a_malformed_plan_is_no_plan(change):
    assert plans.parsed(text := '{"skill":"pick","object_box":[[10,20],[30,40]]}', BOX)["skill"] == "pick"
    assert plans.parsed(text.replace(*change), BOX) is None


def test_plans_scores_by_hand():
    config, line = PlanConfig("object_box,gripper_box,trace"), np.linspace([0, 0], [0.9, 0], 10)
    truth = {"object_box": np.array([[0, 0], [0.5, 0.5]]), "gripper_box": None, "trace": line}
    said = {"object_box": np.array([[0, 0], [0.5, 0.25]]), "gripper_box": line[:2], "trace": line + np.array([0, 0.1])}
    found = score_plans([said, None], [(truth, (40, 30))] * 2, config)
    wanted = {"box_accuracy": 0.5, "box_iou": 0.25, "trace_dtw": (10 * 3 + 10 * 50) / 2, "parsed": 0.5}
    assert {name: found[name] for name in wanted} == pytest.approx(wanted)
    np.testing.assert_allclose(mean_plan([truth, said], config)["object_box"], [[0, 0], [0.5, 0.375]])


@pytest.mark.parametrize(
    ("answer", "form"),
    [
        ('{"skill":null,"object_box":[[25,50],[74,89]]}', "llava"),
        ('{"current_bbox": [[0.25, 0.5], [0.75, 0.9]]}', "llava"),
        ('```json\n[{"bbox_2d": [168, 224, 504, 403]}]```', "smart_resize"),
    ],
)
def test_an_answer_is_drawn_where_it_says(answer, form):
    ys, xs = np.nonzero(drawn(np.zeros((450, 660, 3), np.uint8), answer, Habits(form, plan=BOX)).max(-1) > 100)
    np.testing.assert_allclose([xs.min(), ys.min(), xs.max(), ys.max()], [165, 225, 495, 405], atol=6)


def test_a_photograph_is_read_upright(tmp_path):
    (exif := PIL.Image.Exif())[0x0112] = 6
    PIL.Image.new("L", (40, 20)).save(tmp_path / "a.jpg", exif=exif)
    assert read_image(tmp_path / "a.jpg").shape == (40, 20, 3)


@quick
@given(st.integers(0, 999), st.sampled_from([1.0, 0.75, 0.5]))
def test_the_open_loop_score_against_loops(seed, tolerance):
    rng = np.random.default_rng(seed)
    errors, mask = rng.normal(size=(6, 4, 3)) * rng.choice([0.01, 0.04, 0.1], (6, 1, 1)), np.ones((6, 4, 3), bool)
    mask[:2, 2:], mask[4:, :, 2] = False, False
    steps = [
        [np.abs(step[real]).mean() for step, real in zip(*one, strict=True) if real.any()]
        for one in zip(errors, mask, strict=True)
    ]
    wanted = [[np.mean(np.array(own) < limit) >= tolerance for limit in (0.1, 0.05, 0.03, 0.01)] for own in steps]
    assert scores.passes(np.where(mask, errors, 9), 0 * errors, mask, tolerance).tolist() == wanted


def test_ddim_with_the_exact_denoiser_reaches_the_datas_distribution():
    curve = np.cos((np.arange(1, 101) / 100 + 0.008) / 1.008 * np.pi / 2) ** 2 / np.cos(0.008 / 1.008 * np.pi / 2) ** 2
    ones = jnp.ones((99, 1, 1))
    np.testing.assert_allclose(diffusion.noised(ones, 0 * ones, jnp.arange(99)).ravel() ** 2, curve[:99], rtol=1e-5)

    def posterior_mean(noisy, levels):
        signal = jnp.array(curve)[levels, None, None]
        return 0.3 + signal**0.5 * 0.25 / (signal * 0.25 + 1 - signal) * (noisy - signal**0.5 * 0.3)

    noise = jnp.array([-1.0, 0, 1])[:, None, None]
    np.testing.assert_allclose(diffusion.sample(posterior_mean, noise, 100).ravel(), [-0.2, 0.3, 0.8], atol=0.02)


def picture(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    PIL.Image.fromarray(pixels).save(path, "PNG")


def lines(path, rows):
    """As Windows saves them."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\r\n" for row in rows) + "\r\n", "utf-8-sig", newline="")
    return path


@pytest.mark.parametrize(
    ("split", "form", "answer", "accuracy"),
    [
        ("point", "llava", "[(0.1, 0.5), (0.9, 0.5), (100, 9), (1.5, 0.5)]", 0.5),
        ("point", "llava", "nowhere", 0),
        ("bbox", "origin", "(0.25, 0.0, 1.5, 1.0)", 1 / 3),
        ("bbox", "smart_resize", '{"final_bbox": [[161,\xa00], [483, 476]]}', 0.5),
    ],
)
def test_where2place(tmp_path, split, form, answer, accuracy):
    picture(tmp_path / "masks" / "07.jpg", np.tile(np.arange(640) < 320, (480, 1)).astype(np.uint8) * 255)
    lines(
        tmp_path / f"{split}_questions.jsonl",
        [{"question_id": 7, "image": "07.jpg", "text": "Where?", "category": "seen"}],
    )
    rows = score_benchmark(read_benchmark(tmp_path, split, form), {"7": answer})
    assert (
        rows["seen"] == rows["all"] == {"accuracy": pytest.approx(accuracy), "malformed": not accuracy, "questions": 1}
    )


def test_roborefit(tmp_path, capsys):
    picture((folder := tmp_path / "final_dataset" / "testA") / "image" / "0.png", np.zeros((480, 640, 3), np.uint8))
    record = {"text": "the glue", "bbox": [0, 0, 320, 240], "rgb_path": "final_dataset\\testA\\image\\0.png", "num": 0}
    (file := folder / "roborefit_testA.json").write_text(json.dumps([record] * 3))
    said = [{"id": n, "answer": [[0, 0], [0.5, y]], "form": "llava"} for n, y in enumerate((0.4, 0.25))]
    assert cli.main(["score", str(tmp_path), str(answers := lines(tmp_path / "a.jsonl", said)), "--json"]) == 0
    wanted = {"accuracy": 1 / 3, "iou": 1.3 / 3, "malformed": 1 / 3, "questions": 3}
    assert json.loads(capsys.readouterr().out) == {"all": pytest.approx(wanted)}
    assert "may be: testA" in helpers.refusal(capsys, ["score", tmp_path, answers, "--split", "val"])
    assert "cannot be both" in helpers.refusal(capsys, ["score", tmp_path, answers, "--form", "origin"])
    file.write_text(json.dumps([record | {"rgb_path": "../secret.png"}]))
    assert "outside it" in helpers.refusal(capsys, ["score", tmp_path, answers])


@pytest.mark.parametrize("layout", ["json", "tfrecord"])
def test_robovqa(tmp_path, layout):
    from tensorflow_datasets.proto import tf_example_pb2

    frames = np.arange(0, 240, 15, np.uint8)[:, None, None, None] + np.zeros((32, 32, 3), np.uint8)
    lines(tmp_path / "json" / "json" / "val" / "a.json", [{"uid": "5", "text": EXCHANGES, "video": "5.mp4"}])
    helpers.write_video(tmp_path / "json" / "videos" / "5.mp4", frames)
    lists = (example := tf_example_pb2.SequenceExample()).feature_lists.feature_list
    for name, value in [("texts", EXCHANGES.encode()), *(("images", encode_jpeg(frame, 95)) for frame in frames)]:
        lists[name].feature.add().bytes_list.value.append(value)
    (shard := tmp_path / "tfrecord" / "tfrecord" / "val" / "val-0").parent.mkdir(parents=True)
    shard.write_bytes(tfrecord.framed(example.SerializeToString()))

    first, second = exercises = list(read_benchmark(tmp_path / layout))
    assert (first.prompt, second.prompt) == ("lift the banana: Q: done?", "Q: what happened?")
    np.testing.assert_allclose(np.mean(first.images(), (1, 2, 3)), 15 * np.array([0, 2, 4, 6, 9, 11, 13, 15]), atol=4)
    rows = score_benchmark(exercises, {first.id: "Yes.", second.id: "A: Put the red cup down"})
    assert list(rows) == ["past_description:freeform", "success:discrete", "all"]
    assert rows["all"] == pytest.approx({"accuracy": 1, "bleu": 100, "malformed": 0, "questions": 2})
    assert score_benchmark(exercises, {first.id: "no"})["all"] == {
        "accuracy": 0,
        "bleu": 0,
        "malformed": 0.5,
        "questions": 2,
    }
    with pytest.raises(UserError, match="no question of this split"):
        score_benchmark(exercises, {"other": "no"})
