"""The wheel, installed into a clean environment outside the checkout.

WHEEL_PYTHON chooses the interpreter. With WHEEL_PINS=0 the dependencies are the newest that resolve.
"""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from visuomotor import load_config
from visuomotor.presets import preset_files
from visuomotor.settings import flatten

ROOT = Path(__file__).parents[2]
INSTALLED_AS = {"configs": "visuomotor_configs", "launch": "visuomotor_launch"}
INSTALLED_AS |= {name: name for name in ("visuomotor", "terra_jax", "uvt_jax", "robointer_jax")}


def run(*command, cwd, status=0):
    environment = {key: value for key, value in os.environ.items() if not key.startswith(("PYTHON", "XLA_FLAGS"))}
    result = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == status, result.stderr
    return result.stdout + result.stderr * bool(status)


@pytest.fixture(scope="module")
def tracked():
    return run("git", "ls-files", cwd=ROOT).splitlines()


@pytest.fixture(scope="module")
def wheel(tracked, tmp_path_factory):
    """Built from a copy, so that nothing left in the checkout gets into it."""
    source = tmp_path_factory.mktemp("source")
    for name in tracked:
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, source / name)
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", ".", cwd=source)
    return next(source.glob("*.whl"))


@pytest.fixture(scope="module")
def command(wheel, tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    run(os.environ.get("WHEEL_PYTHON", sys.executable), "-m", "venv", "venv", cwd=home)
    pins = [] if os.environ.get("WHEEL_PINS") == "0" else ["--constraint", ROOT / "requirements" / "runtime.txt"]
    run(home / "venv/bin/pip", "install", "--no-compile", wheel, *pins, cwd=home)
    return lambda *words, cwd=home, status=0: run(home / "venv/bin/visuomotor", *words, cwd=cwd, status=status)


def test_it_has_every_file_of_the_packages_and_no_generic_name(wheel, tracked):
    parts = (name.partition("/") for name in tracked)
    wanted = {f"{INSTALLED_AS[top]}/{rest}" for top, _, rest in parts if top in INSTALLED_AS}
    assert {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name} == wanted


def test_the_demo_and_the_presets(command):
    assert [line.split()[0] for line in command("presets").splitlines()] == list(preset_files())
    debug = [f"--config.{key}={value}" for key, value in flatten(load_config("terra/debug").to_dict())]
    assert "first_frame_and_latent" in command("demo", "--workdir", "demo", *debug)


def test_a_users_own_task_and_source(command, squares, tmp_path):
    [example] = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "tasks.md").read_text(), re.DOTALL)
    (tmp_path / "inverse.py").write_text(example)
    own = "--config.steps=2", "--config.data.sources.squares.translation=action[0:2]"
    assert "Report: " in command("train", "inverse.py", "--data", squares, "--workdir", "run", *own, cwd=tmp_path)


def test_a_missing_extra_names_its_install_command(command):
    assert 'pip install "visuomotor[sim]"' in command("record", "demos", status=1)
