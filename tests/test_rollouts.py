"""Closed-loop evaluation. Meta-World runs in a process of its own, against servers in this one."""

import json
import os
import subprocess
import sys
import types
import zipfile

import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import decoded, refusal, serving
from tests.libero_stand_in import Closer, Environment
from tests.properties import quick
from visuomotor import UserError, rollout
from visuomotor.backbones.torch_file import read_array
from visuomotor.sim import libero, rollouts
from visuomotor.sim.evaluation import wilson


class Counter:
    """Solved once its actions add up to the episode's number."""

    def __init__(self, task):
        self.task = task

    def reset(self, number):
        self.left = number

    def observe(self):
        return {"task": self.task}

    def step(self, action):
        self.left -= action[0]
        return self.left <= 0

    def close(self):
        self.task = None


@quick
@given(st.integers(1, 7), st.integers(1, 9), st.integers(0, 3))
def test_outcomes_do_not_depend_on_how_environments_share_the_trials(environments, episodes, replan):
    batches, suite = [], rollouts.Suite({}, episodes, 5, replan, 1, environments, Counter)
    actor = types.SimpleNamespace(
        act=lambda seen: batches.append(seen) or np.array([[[one["task"]]] * 3 for one in seen], float)
    )
    trials = [rollouts.Trial(task, number) for task in (1, 2) for number in range(episodes)]
    found = {one.trial: one[1:3] for one in rollouts.run(actor, suite, trials, lambda _: False)}
    needed = {trial: max(1, -(-trial.number // trial.task)) for trial in trials}
    assert found == {trial: (steps <= 5, min(steps, 5)) for trial, steps in needed.items()}
    assert len(batches[0]) == min(environments, len(trials))
    assert sum(map(len, batches)) == sum(-(-min(steps, 5) // (replan or 3)) for steps in needed.values())


@pytest.mark.parametrize("counts", [(80, 100), (0, 7), (7, 7), (1, 1)])
def test_wilsons_interval_is_scipys(counts):
    assert wilson(*counts) == pytest.approx(list(scipy.stats.binomtest(*counts).proportion_ci(method="wilson")))


class Pusher:
    """It pushes forwards at the height of a drawer, which closes one and opens none."""

    def __init__(self):
        recording = {"tasks": ["drawer-close", "drawer-open"], "size": 48, "camera": "corner4,behindGripper"}
        self.metadata, self.seen, self.lives = {"policy": "pusher", "recording": recording}, [], np.inf

    def infer(self, request):
        self.seen.append(request)
        assert len(self.seen) <= self.lives
        _, y, z, _ = request["observation/state"]
        return {
            "actions": np.tile(
                [0, 1 if z < 0.12 else np.clip(10 * (0.55 - y), -1, 1), np.clip(10 * (0.08 - z), -1, 1), 1], (8, 1)
            )
        }


def command(url, folder, *options):
    words = [sys.executable, "-m", "visuomotor", "rollout", url, "--output", str(folder), *options]
    result = subprocess.run(words, capture_output=True, text=True)
    if ("cannot start OpenGL" in result.stderr or "needs Meta-World" in result.stderr) and not os.environ.get(
        "REQUIRE_SIMULATOR"
    ):
        pytest.skip(result.stderr.splitlines()[-1])
    return result


def test_metaworld_through_a_server_that_fails_once(tmp_path):
    options = ["--episodes", "2", "--max-steps", "80", "--environments", "2"]
    with serving(policy := Pusher()) as url:
        policy.lives = 24
        stopped = command(url, tmp_path, *options)
        [folder] = tmp_path.iterdir()
        before = json.loads((folder / "rollout.json").read_text())
        assert stopped.returncode == 1 and "refused a request" in stopped.stderr and "Traceback" not in stopped.stderr
        assert "rows" not in before and len(before["episodes"]) == 3
        policy.lives, policy.seen = np.inf, []
        assert "50.0%" in command(url, tmp_path, *options).stdout
    results = json.loads((folder / "rollout.json").read_text())
    assert [row["success"] for row in results["rows"].values()] == [1, 0, 0.5]
    assert len(policy.seen) == 80 // 8  # Only the last episode ran again.
    assert set(policy.seen[0]) == {
        "observation/image",
        "observation/behindGripper",
        "observation/state",
        "prompt",
        "episode",
    }
    assert decoded(folder / "videos" / "drawer-open-0.mp4").shape == (80, 48, 48, 3)
    assert "unsolved after 80 steps" in (folder / "report.html").read_text()


def test_a_dead_server_and_wrong_settings_are_errors(tmp_path, capsys):
    with serving(Pusher()) as url:
        assert "no suite named 'libero'" in refusal(capsys, ["rollout", url, "--suite", "libero"])
        assert "LIBERO cannot be imported" in refusal(capsys, ["rollout", url, "--suite", "libero_10"])
        assert "'perturb' cannot be 'fog'" in refusal(capsys, ["rollout", url, "--perturb", "fog"])
    assert "does not answer" in refusal(capsys, ["rollout", url, "--output", tmp_path / "out"])
    assert "is not an address" in refusal(capsys, ["rollout", "ws://127.0.0.1:80000"])
    assert not (tmp_path / "out").exists()
    with pytest.raises(UserError, match="could not open LIBERO's"):
        rollout(types.SimpleNamespace(metadata={"action_low": [-1] * 6 + [0]}), tmp_path, suite="libero_10")


def test_libero_plus_runs_each_task_once_and_reports_its_categories(tmp_path, monkeypatch):
    names = [f"{'ramekin' if n % 4 == 0 else 'bowl'}_view_{n}" for n in range(92)]
    kinds = [
        {"name": name, "category": ("Camera Viewpoints", "Light Conditions")[n % 2]} for n, name in enumerate(names)
    ]
    (tmp_path / "task_classification.json").write_text(json.dumps({"libero_goal": kinds}))
    tasks = types.SimpleNamespace(n_tasks=92, get_task_names=lambda: names, get_task_bddl_file_path=names.__getitem__)
    tasks.get_task, tasks.get_task_init_states = (
        lambda n: types.SimpleNamespace(language=names[n].replace("_", " ")),
        lambda n: np.zeros((1, 5)),
    )
    parts = types.SimpleNamespace(torch=None, __file__=tmp_path / "__init__.py", OffScreenRenderEnv=Environment)
    parts.get_benchmark_dict = lambda: {"libero_goal": lambda: tasks}
    monkeypatch.setattr(libero, "_imported", lambda part: parts)
    results = rollout(Closer(), tmp_path, suite="libero_plus_goal", max_steps=14)
    assert {name: row["success"] for name, row in results["rows"].items()} == {
        "Camera Viewpoints": 0.5,
        "Light Conditions": 0,
        "all": 0.25,
    }
    assert len(list(tmp_path.glob("*/videos/*.mp4"))) == 2
    with pytest.raises(UserError, match="libero_goal needs LIBERO, and"):
        rollout(Closer(), tmp_path, suite="libero_goal")
    with pytest.raises(UserError, match="Set --replan to that or less"):
        rollout(Closer(), tmp_path, suite="libero_plus_goal", replan=11)


def test_initial_states_that_name_code_are_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "states", "w") as archive:
        archive.writestr("archive/data.pkl", b"cos\ngetcwd\n)R.")
    with pytest.raises(UserError, match=r"names os\.getcwd"):
        read_array(tmp_path / "states")
