"""Commands, configs, the sample and what the package imports."""

import dataclasses
import json
import re
from pathlib import Path

import numpy as np
import pytest

from terra_jax.config import TerraConfig
from tests.helpers import SHARED, needs_shared, python, refusal
from visuomotor import cli, commands, load_config, open_dataset
from visuomotor.data import video_pack
from visuomotor.presets import find_system, preset_files
from visuomotor.settings import flatten, validate

ROOT = Path(__file__).parents[1]


def output(capsys, *arguments):
    assert cli.main(list(map(str, arguments))) == 0
    return capsys.readouterr().out


def test_inspect(squares, capsys):
    summary = json.loads(output(capsys, "inspect", squares, "--json"))
    expected = {"format": "rlds", "episodes": 12, "steps": 288, "cameras": {"image": [32, 32]}, "action_dim": 2}
    assert expected.items() < summary.items()
    assert "image 32x32" in output(capsys, "inspect", squares)


@needs_shared
@pytest.mark.parametrize(
    ("name", "counts"),
    [
        ("cr5_banana", [30, 6758, 7]),
        ("bridge_dataset", [50, 500, 7]),
        ("mt_opt_rlds", [2, 33, None]),
        ("bridge", [1, 3, 7]),
    ],
)
def test_inspect_real_recordings(capsys, name, counts):
    summary = json.loads(output(capsys, "inspect", SHARED / "rlds" / name, "--json"))
    assert [summary[key] for key in ("episodes", "steps", "action_dim")] == counts


def test_presets_are_listed_and_valid(capsys):
    listed = [line.split()[0] for line in output(capsys, "presets").splitlines()]
    assert {f"{system}/{size}" for system in ("terra", "lapa", "univla") for size in ("paper", "small")} <= set(listed)
    for name in preset_files():
        assert (
            dataclasses.asdict(find_system(load_config(name).system).settings_of(name)) == load_config(name).to_dict()
        )
    paper = load_config("terra/paper")
    assert (paper.steps, paper.refine_steps, paper.batch_size, paper.features.image_size) == (65_000, 15_000, 64, 224)


def test_overrides_as_people_type_them(tmp_path, capsys):
    typed = {
        "steps": "1e3",
        "refine_steps": "2_000",
        "features.cached": "false",
        "refine.effect_weight": "2",
        "init_from": "007",
    }
    config = validate(TerraConfig, load_config("terra/small", typed).to_dict())
    assert (config.steps, config.refine_steps, config.features.cached) == (1000, 2000, False)
    assert (config.refine.effect_weight, config.init_from) == (2.0, "007")
    assert "\nsteps = 1500\n" in output(capsys, "presets", "terra/small")
    spaced = ["train", "terra/debug", "--config.seed", "-1", "--data", tmp_path, "--workdir", tmp_path]
    assert "'seed' cannot be -1" in refusal(capsys, spaced)


def test_a_users_own_config_file(tmp_path, capsys):
    lines = ["import visuomotor", "def get_config():", "    config = visuomotor.load_config('terra/debug')"]
    lines += ["    config.refine_steps = config.get_ref('steps') // 4", "    return config"]
    (path := tmp_path / "ma recette.py").write_text("\r\n".join(lines), encoding="utf-8-sig")
    assert load_config(path, {"steps": "400"}).refine_steps == 100
    path.write_text("\n".join(lines).replace("refine_steps", "refine_stepz"))
    assert re.search("failed at line 4.*refine_stepz", refusal(capsys, ["presets", path]), re.DOTALL)
    path.write_text("steps = 3")
    assert "get_config()" in refusal(capsys, ["presets", path])
    assert "terra/small" in refusal(capsys, ["presets", "terra/smal"])


def test_every_setting_is_documented():
    documented = set(re.findall(r"`([\w.]+)`", (ROOT / "docs" / "config.md").read_text()))
    assert {key for name in preset_files() for key, _ in flatten(load_config(name).to_dict())} <= documented


def test_packing_as_video_keeps_every_step_in_place(squares, tmp_path):
    original = open_dataset(squares)
    video_pack.pack(original, tmp_path / "packed", crf=10)
    for before, after in zip(
        original, open_dataset(video_pack.unpack(tmp_path / "packed", tmp_path / "data")), strict=True
    ):
        np.testing.assert_array_equal(after.actions, before.actions)
        assert after.instruction == before.instruction
        assert (
            np.abs(after.frames("image", range(24)).astype(int) - before.frames("image", range(24)))
            .mean((1, 2, 3))
            .max()
            < 5
        )


def test_the_demo_runs_on_the_sample(tmp_path, capsys):
    assert sum(file.stat().st_size for file in commands.SAMPLE.iterdir()) < 5e6
    debug = dict(flatten(load_config("terra/debug").to_dict()))
    printed = output(
        capsys, "demo", "--workdir", tmp_path, *(f"--config.{key}={value}" for key, value in debug.items())
    )
    assert "first_frame_and_latent" in printed and f"Report: {tmp_path / 'report.html'}" in printed
    assert len(open_dataset(commands.sample_path())) == 64


def test_help_imports_nothing_heavy():
    imported = python("-X", "importtime", "-m", "visuomotor", "--help").stderr
    assert not re.search(r"\| +(jax|numpy|pydantic)$", imported, re.MULTILINE)


def test_the_accelerator_benchmark_runs_with_only_jax_flax_optax_orbax_and_chex():
    absent = (
        "av clu cv2 filelock google_crc32c grain huggingface_hub jaxtyping jinja2 matplotlib ml_collections pydantic "
    )
    absent += "safetensors simplejpeg tensorboardX tensorflow tensorflow_datasets torch tqdm"
    script = f"import runpy, sys; sys.modules.update(dict.fromkeys({absent.split()})); "
    script += "runpy.run_module('benchmarks.accelerator', run_name='__main__')"
    results = json.loads(python("-c", script, "--tiny", "--repeats", 1, cwd=ROOT).stdout.splitlines()[-1])
    assert results["terra"]["refine"]["gflop_per_step"] > 2 * results["terra"]["pretrain"]["gflop_per_step"] > 0
