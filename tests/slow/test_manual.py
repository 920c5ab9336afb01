"""The manual's commands, run as written with tiny models on a tiny recording."""

import json
import re
import shutil
from pathlib import Path

import pytest

from robointer_jax import read_vqa
from tests import helpers
from tests.test_docs import PAGES, commands_in
from visuomotor import cli, load_config, open_dataset
from visuomotor.data.images import encode_jpeg
from visuomotor.settings import flatten

# These take long, never end, or need what is too large or too far away. Other tests run their like.
ELSEWHERE = re.compile(
    r"^(reproduce|serve|import|train inverse)|^train .*(gs://|mixture=|mt_opt|/lab )|libero|univla-lam|HuggingFace"
    r"|path/to/benchmark|pretrain_policy|--planner"
)
DATA = ("path/to/dataset", "path/to/annotations", "PATH", "demos", "open_x", "my_robot")
WORDS = {"ZONE": "us-west4-a", "CLUSTER": "mine", "IMAGE": "mine/visuomotor:1", "action[6]": "action[3]"}

PLANS = {"plan__fields": "trace", "vlm__answer_tokens": 80, "every": 25}
POLICY = helpers.POLICY | {"steps": 2, "target__vae_steps": 2}
DEBUG = {
    "terra/small": {key: value for key, value in flatten(load_config("terra/debug").to_dict()) if value != ""},
    "univla/small": helpers.UNIVLA,
    "uvt/small": POLICY,
    "uvt/adapter": POLICY | helpers.TINY_VLM,
    "terra/policy": POLICY | helpers.TINY_VLM,
    "uvt/vae": {"steps": 2, "horizon": 12, "data__held_out_fraction": 0.25},
    "robointer/planner_small": helpers.PLANNER | PLANS | {"steps": 2, "eval_samples": 0},
    "robointer/te_modular_small": helpers.EXECUTOR | PLANS | {"steps": 2},
    "robointer/vanilla_small": helpers.EXECUTOR | PLANS | {"steps": 2},
    "world/small": helpers.WORLD | {"every": 9},
}
OPTIONS = {
    "annotate": "--no-review",
    "launch": "--dry-run",
    "record": "--episodes 1 --max-steps 2 --size 32",
    "rollout": "--episodes 1 --max-steps 2 --tasks push",
}
# The runs that a page takes from another, and the preset that makes each.
GIVEN = {
    "labels.md": {"run": "terra/small"},
    "policies.md": {"terra_run": "terra/small"},
    "rollouts.md": {"DIR": "uvt/small"},
    "uvt.md": {"tokenizer": "terra/small"},
    "world.md": {"planner": "robointer/planner_small"},
}


def runnable(page):
    return [words for words in commands_in(page) if not ELSEWHERE.search(" ".join(words))]


def at_debug_size(words):
    """The page's own settings come last, so they hold."""
    settings = DEBUG[words[1]] if words[0] == "train" else {}
    debug = [f"--config.{key.replace('__', '.')}={value}" for key, value in settings.items() if key != "preset"]
    return [*words[:2], *debug, *(WORDS.get(word, word) for word in words[2:]), *OPTIONS.get(words[0], "").split()]


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "recording"
    assert cli.main(f"record {path} --tasks reach,push --episodes 4 --max-steps 50 --size 32".split()) == 0
    return path


@pytest.fixture(scope="module")
def trained(recording, tmp_path_factory):
    """A preset's run on the recording, which pages that give the same command share."""
    runs = tmp_path_factory.mktemp("runs")

    def run(preset):
        if not (path := runs / preset).exists():
            more = [f"--config.tokenizer={run('terra/small')}"] if preset == "uvt/small" else []
            assert cli.main(at_debug_size(["train", preset, f"--data={recording}", f"--workdir={path}", *more])) == 0
        return path

    return run


@pytest.mark.parametrize("page", list(filter(runnable, PAGES)), ids=lambda page: page.name)
def test_its_commands_succeed(page, recording, trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("path/to").mkdir(parents=True)
    for name in DATA:
        if ["record", name] not in [words[:2] for words in runnable(page)]:
            Path(name).symlink_to(recording)
    for name, preset in GIVEN.get(page.name, {}).items():
        shutil.copytree(trained(preset), name)
    helpers.write_videos(Path("videos"))
    Path("photo.jpg").write_bytes(encode_jpeg(open_dataset(recording)[0].frames("image", [0])[0], 95))

    for words in runnable(page):
        if words[0] == "train" and len(words) == 6 and words[1] != "uvt/small":  # It then resumes at its end.
            shutil.copytree(trained(words[1]), words[5])
        if words[0] == "score":
            Path(words[2]).write_text(json.dumps({"id": next(iter(read_vqa(words[1], split="val"))).id, "answer": "A"}))
        assert cli.main(at_debug_size(words)) == 0, words
        if words[0] == "annotate":  # In place of the clicks.
            shutil.rmtree(notes := words[words.index("--workdir") + 1])
            Path(notes).symlink_to(recording)
