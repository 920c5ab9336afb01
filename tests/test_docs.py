"""The manual's Python examples run as written."""

import re
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(
    ("page", "name", "shape"),
    [("README.md", "latents", (1, 4, 64)), ("docs/terra.md", "latents", (1, 4, 64)), ("docs/data.md", "batch", None)],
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
