"""Data that the tests make for themselves."""

import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from visuomotor import cli, write_rlds

SHARED = Path(__file__).parents[2] / "shared" / "data"
needs_shared = pytest.mark.skipif(not SHARED.exists(), reason="the real recordings in ../shared/data are absent")


def relative_error(actual, expected):
    return np.linalg.norm(np.asarray(actual, np.float64) - expected) / np.linalg.norm(expected)


def moving_square(seed, steps=24, size=32):
    """An episode in which the action is the square's next move."""
    rng = np.random.default_rng(seed)
    path = (size - 8) * (
        0.5 + 0.5 * np.sin(rng.uniform(0, 6, 2) + np.arange(steps + 1)[:, None] * rng.uniform(0.05, 0.3, 2))
    )
    frames = np.empty((steps, size, size, 3), np.uint8)
    frames[:] = rng.integers(0, 60, 3)
    for frame, (y, x) in zip(frames, path.round().astype(int), strict=False):
        frame[y : y + 8, x : x + 8] = (250, 180, 40)
    return {
        "observation": {"image": frames, "state": path[:-1].astype(np.float32)},
        "action": np.diff(path, axis=0).astype(np.float32),
        "language_instruction": f"move square {seed}",
    }


def write_squares(path, seeds=range(12), steps=24, per_shard=4):
    return write_rlds(path, [moving_square(seed, steps) for seed in seeds], episodes_per_shard=per_shard)


def train_arguments(data, workdir, **settings):
    """`visuomotor train terra/debug`, with `a__b=1` standing for --config.a.b=1."""
    paths = [word for path in (data if isinstance(data, list) else [data]) for word in ("--data", str(path))]
    overrides = [f"--config.{key.replace('__', '.')}={value}" for key, value in settings.items()]
    return ["train", "terra/debug", *paths, "--workdir", str(workdir), *overrides]


def train(data, workdir, **settings):
    assert cli.main(train_arguments(data, workdir, **settings)) == 0
    return workdir


def refusal(capsys, arguments):
    """The one message with which a command fails."""
    capsys.readouterr()
    assert cli.main([str(word) for word in arguments]) == 1
    output = capsys.readouterr().err
    assert output.count("visuomotor: error: ") == 1 and "Traceback" not in output
    return output.partition("visuomotor: error: ")[2]


def python(*arguments, **options):
    result = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def assert_trees_equal(actual, expected):
    jax.tree.map(np.testing.assert_array_equal, actual, expected)
