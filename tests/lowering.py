"""Lowers every preset's steps for TPU and CUDA on 256 simulated devices, and prints what each program holds."""

import gc
import json
import re

import jax
from jax._src.cudnn import fused_attention_stablehlo

from visuomotor import load_config
from visuomotor.config import MeshConfig
from visuomotor.nn import attention, placement
from visuomotor.presets import find_system, preset_files
from visuomotor.train.mesh import make_mesh

FUSED = {"compute.attention": "fused", "compute.scan": True, "compute.remat": True, "refine_steps": 0}
MARKS = (
    "mhlo.num_partitions = 256",
    '{"tensor"}',
    "bf16",
    "tpu_custom_call",
    "CustomSPMDPartitioning",
)  # The last is how cuDNN's call is split.

# These have the layers of another preset that is lowered, at other sizes.
_ALIKE = re.compile(r"robointer/(ic_e2e|te_modular|im_modular|(?!te_modular)\w+_small)")
_TPU_ONLY = re.compile(r"robointer/(?!planner_qwen3b)\w+|world/(?!1_3b)\w+")
PROGRAMS = [
    (name, platform)
    for name in [*preset_files(), "fused"]
    for platform in ("tpu", "cuda")[: 0 if _ALIKE.fullmatch(name) else 1 if _TPU_ONLY.fullmatch(name) else 2]
]

if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 256)
    # Collecting garbage and noting source lines took a quarter of the time.
    gc.set_threshold(500_000, 50, 100)
    jax.config.update("jax_include_full_tracebacks_in_locations", False)
    # JAX asks about the GPU before it writes cuDNN's call.
    attention._has_cudnn_attention, fused_attention_stablehlo.check_cudnn_version = lambda: True, lambda: 91200
    mesh, found = make_mesh(MeshConfig(fsdp=4, tensor=4), 64), {}
    for name, platform in PROGRAMS:
        values = load_config("terra/paper", FUSED) if name == "fused" else load_config(name)
        values.batch_size = -(-values.batch_size // 64) * 64
        system = find_system(values.system)
        with placement.targeting(platform):
            outlines = system.outlines(system.settings_of(values))
        texts = [one.trace(mesh, platform).lower(lowering_platforms=(platform,)).as_text() for one in outlines]
        found[f"{name} {platform}"] = [[mark for mark in MARKS if mark in text] for text in texts]
    print(json.dumps(found))
