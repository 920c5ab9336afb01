"""Every preset's programs for devices that are not here."""

import json
from pathlib import Path

from tests import lowering
from tests.helpers import python

ROOT = Path(__file__).parents[2]


def test_every_presets_steps_lower_for_tpu_and_cuda_on_256_devices():
    found = json.loads(python("-m", "tests.lowering", cwd=ROOT).stdout.splitlines()[-1])
    for name in (f"{preset} {platform}" for preset, platform in lowering.PROGRAMS):
        wanted = lowering.MARKS[: 1 if name.startswith("uvt/vae") else 3]  # The VAE is float32, and has no blocks.
        assert found[name] and all(tuple(marks[:3]) == wanted for marks in found[name]), name
    assert [found["fused tpu"][0][3:], found["fused cuda"][0][3:]] == [["tpu_custom_call"], ["CustomSPMDPartitioning"]]
