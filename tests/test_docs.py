"""The manual's Python examples run as written."""

import dataclasses
import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest

from robointer_jax.settings import Annotating, Asking
from terra_jax.config import TerraConfig
from tests import robointer_release as release
from tests.helpers import refusal, train, train_arguments
from visuomotor import cli, load_config, load_weights
from visuomotor.config import SourceConfig
from visuomotor.presets import find_system, preset_files
from visuomotor.settings import validate

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]


def commands_in(page):
    """The words of each `visuomotor` command in a page's shell examples, other than synopses."""
    script = "".join(re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL)).replace("\\\n", " ")
    lines = [line for line in script.splitlines() if line.startswith("visuomotor ") and " [--" not in line]
    return [shlex.split(line, comments=True)[1:] for line in lines]


@pytest.mark.parametrize("page", list(filter(commands_in, PAGES)), ids=lambda page: page.name)
def test_every_command_has_options_and_settings_that_exist(page):
    parser = cli._parser()
    for words in commands_in(page):
        rest, overrides = cli._split_overrides(words, parser)
        if (preset := vars(parser.parse_args(rest)).get("config")) in preset_files():
            config = load_config(preset, overrides)
            find_system(config.system).settings_of(config)
        else:
            assert preset is None or preset.endswith(".py")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for name, anchor in re.findall(r"\]\(([\w./]*)(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists()
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in headings], name


@pytest.mark.parametrize(
    ("page", "name", "shape"),
    [
        ("README.md", "latents", (1, 4, 64)),
        ("docs/tokenizers.md", "latents", (1, 4, 64)),
        ("docs/labels.md", "latents", (144, 4, 64)),
        ("docs/data.md", "batch", None),
    ],
)
def test_examples(squares, finished, tmp_path, monkeypatch, page, name, shape):
    monkeypatch.chdir(tmp_path)
    Path("run").symlink_to(finished)
    scope = {"clips": np.zeros((1, 5, 48, 64, 3), np.uint8)}
    for example in re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL):
        exec(example.replace("path/to/dataset", str(squares)), scope)
    if shape:
        assert scope[name].shape == shape
    else:
        assert scope[name]["frames"].shape == (32, 5, 224, 224, 3) and Path("my_dataset/1.0.0/features.json").exists()


@pytest.mark.parametrize(("page", "name"), [("annotations", "video"), ("annotating", "annotation"), ("vqa", "scores")])
def test_robointers_examples(squares, tmp_path, monkeypatch, page, name):
    monkeypatch.chdir(tmp_path)
    episodes = {str(seed): release.records_of(release.random_episode(seed)) for seed in range(4)}
    release.write_release(Path("path/to/annotations"), episodes)
    Path("path/to/dataset").symlink_to(squares)
    scope = {}
    for example in re.findall(r"```python\n(.*?)```", (ROOT / "docs" / f"{page}.md").read_text(), re.DOTALL):
        exec(example, scope)
    assert len(scope[name]) > 15


def test_every_option_of_annotate_and_vqa_is_documented():
    for settings, page in ((Annotating, "annotating.md"), (Asking, "vqa.md")):
        text = (ROOT / "docs" / page).read_text()
        assert all(f"`--{field.name.replace('_', '-')}`" in text for field in dataclasses.fields(settings))


def test_a_users_own_source(tmp_path):
    [example] = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "sources.md").read_text(), re.DOTALL)
    (tmp_path / "recipe.py").write_text(example)
    data = validate(TerraConfig, load_config(tmp_path / "recipe.py", {"data.weights.kuka": "0.5"}).to_dict()).data
    assert data.sources["my_arm"].gripper == "action[-1]"
    assert data.weights == {"my_arm": 2, "taco_play": 1, "kuka": 0.5}


def test_every_key_of_a_record_is_documented():
    documented = set(re.findall(r"`(\w+)`", (ROOT / "docs" / "sources.md").read_text()))
    assert {field.name for field in dataclasses.fields(SourceConfig)} <= documented


def test_a_users_own_task(squares, tmp_path, capsys):
    [example] = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "tasks.md").read_text(), re.DOTALL)
    (file := tmp_path / "inverse.py").write_text(example)
    own = {"preset": str(file), "options__width": 4, "batch_size": 16, "data__held_out_fraction": 0.25}
    before = train(squares, tmp_path / "before", **own, steps=0)
    run = train(squares, tmp_path / "run", **own, init_from=before)
    start, end = (json.loads((folder / "eval.json").read_text())["rows"]["squares"]["l1"] for folder in (before, run))
    assert end < 0.6 * start and load_weights(run)[0]["layers_0"]["kernel"].shape == (8, 8, 3, 4)
    assert "evaluates it again" in refusal(capsys, ["eval", run])
    assert "options.width: 4 there, 5 here" in refusal(
        capsys, train_arguments(squares, run, **own | {"options__width": 5})
    )
    assert "was not found" in refusal(capsys, train_arguments(squares, tmp_path / "other", **own, task=f"{file}:Other"))

    file.write_text(example.replace("(8, 8)", "(4, 4)"))
    assert "does not match the task's code" in refusal(capsys, train_arguments(squares, run, **own, init_from=before))
    file.write_text(example.replace('"l1"', '"step"'))
    assert "a metric named 'step'" in refusal(capsys, train_arguments(squares, tmp_path / "named", **own))
    file.write_text(example.replace('["params"], {}', '["params"], {"first": key, "same": key}'))
    assert set(load_weights(train(squares, tmp_path / "keyed", **own, steps=2))[1]) == {"first", "same"}
