"""RoboInter's comparisons at a tiny size, and the paper's setting, a tuned Qwen2.5-VL, on a small random one."""

import json

import numpy as np

from tests import helpers, tiny_vlms
from visuomotor import cli, load_policy, open_dataset
from visuomotor.train.run_folder import open_run


def test_both_comparisons_from_recording_to_report(tmp_path):
    def reproduce(name, **values):
        overrides = [f"--config.{key.replace('__', '.')}={value}" for key, value in values.items()]
        assert cli.main(["reproduce", name, "--workdir", str(tmp_path / name), "--config.episodes=2", *overrides]) == 0
        return json.loads((tmp_path / name / "results.json").read_text())

    own = {key: value for key, value in helpers.PLANNER.items() if key != "preset"}
    rows = reproduce("planner", **own)
    assert rows["base"]["box_accuracy"] == 0 < rows["planner"]["box_accuracy"] and rows["prior"]["parsed"] == 1
    own = helpers.EXECUTOR | {"planner": tmp_path / "planner/runs/planner", "rollouts": 1, "max_steps": 4, "every": 10}
    rows = reproduce("executors", **own)
    forms = ["mean_action", "blind", "vanilla", "ic_e2e", "ec_e2e", "te_modular", "im_modular", "oracle"]
    assert list(rows) == forms and len({row["action_l1"] for row in rows.values()}) == len(forms)
    found = json.loads((tmp_path / "executors" / "comparison.json").read_text())
    assert list(found["ablation"]) == ["vanilla", "+skill", "+object_box"] and len(found["success"]) == 2


def test_a_qwen_planner_with_lora_then_an_executor_that_plans_itself(annotated, tmp_path):
    own = {"vlm__model": tiny_vlms.write_tiny(tmp_path / "qwen", "qwen"), "vlm__image_size": 56, "vlm__tuning": "lora"}
    own |= {"vlm__tune_vision": True, "compute__scan": True, "compute__remat": True, "compute__microbatches": 2}
    planner = helpers.train(annotated, tmp_path / "planner", **helpers.PLANNER | own | {"steps": 2, "eval_samples": 0})
    own |= {"preset": "robointer/ec_e2e", "mesh__fsdp": 1, "planner": planner, "vlm__tuning": "full", "log_every": 1}
    own |= {"optimizer__learning_rate": 0.01, "head__query_heads": 2, "steps": 30}
    run = helpers.train(annotated, tmp_path / "executor", **helpers.EXECUTOR | own)
    first, *_, last = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    run = open_run(run)
    assert last["text"] < 0.6 * first["text"] and "vlm" in run.model(run.spans[0])[0]
    reply = load_policy(run.path).infer(helpers.request_at(open_dataset(annotated)[0], 0))
    assert reply["plans"] == 1 and np.isfinite(reply["actions"]).all()
