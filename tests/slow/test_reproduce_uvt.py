"""`reproduce uvt_flow` from recording to report at a tiny size, and a policy's rollouts in Meta-World."""

import json

import numpy as np

from tests.helpers import POLICY, refusal, snapshot
from visuomotor import cli, load_policy, rollout


class Watcher:
    """Keeps the first request of each episode, and stands still."""

    def __init__(self, metadata):
        self.metadata, self.seen = metadata | {"policy": ""}, []

    def act(self, observations):
        self.seen += observations
        return np.zeros((len(observations), 8, 4))


def test_the_comparison_runs_and_resumes(tmp_path, capsys):
    settings = {key: value for key, value in POLICY.items() if key not in ("preset", "horizon")}
    settings |= {
        "steps": 10,
        "tokenizer_steps": 3,
        "episodes": 2,
        "rollouts": 1,
        "max_steps": 9,
    }
    settings |= {"rows": "actions,uvt,blind", "features__grid": 2}
    options = [
        "--workdir",
        str(tmp_path),
        "--seed",
        "1",
        *(f"--config.{key.replace('__', '.')}={value}" for key, value in settings.items()),
    ]
    assert cli.main(["reproduce", "uvt_flow", *options]) == 0
    rows, whole = (json.loads((tmp_path / f"{name}.json").read_text()) for name in ("results", "comparison"))
    assert rows == {row: {"success_early": 0, "success": 0} for row in ("actions", "uvt", "blind")}  # In nine steps.
    assert (
        len(whole["tasks"]["uvt"]) == 4 and "uvt cannot be told from actions" in (tmp_path / "report.html").read_text()
    )
    assert [load_policy(tmp_path / "runs" / name).network.step for name in ("uvt_early", "uvt")] == [1, 10]
    assert load_policy(tmp_path / "runs" / "blind").metadata["cameras"] == {}

    before = snapshot(tmp_path)
    assert cli.main(["reproduce", "uvt_flow", *options]) == 0
    assert snapshot(tmp_path) == before
    assert "head: 'flow' there, 'regression' here" in refusal(capsys, ["reproduce", "uvt", *options])

    def first_frames(**options):
        watcher = Watcher(load_policy(tmp_path / "runs" / "actions").metadata)
        rollout(
            watcher,
            tmp_path / "seen",
            tasks=["coffee-button"],
            episodes=2,
            max_steps=1,
            videos=0,
            **{"environments": 1} | options,
        )
        return np.array([one["observation/image"] for one in watcher.seen], int)

    plain = first_frames()
    np.testing.assert_array_equal(first_frames(environments=2), plain)
    changed = {
        name: np.abs(first_frames(perturb=name) - plain).max(-1) > 20 for name in ("camera", "lighting", "distractor")
    }
    assert (
        np.abs(plain[0] - plain[1]).mean() > 1 and changed["camera"].mean() > 0.05 and changed["lighting"].mean() > 0.05
    )
    assert 0.04 < changed["distractor"].mean() < (64 + 16) ** 2 / 224**2  # Outside the patch, the goal is the same.
