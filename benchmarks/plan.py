"""`visuomotor plan`'s memory for a chip, against XLA's analysis of the same step compiled for 8 CPU devices.

Nothing is allocated. `ratio` is the smallest of our figure over XLA's.
"""

import argparse

import jax

from benchmarks.timing import emit
from terra_jax.systems import stage_outlines
from terra_jax.training import settings_of
from visuomotor import load_config, planning
from visuomotor.train import costs
from visuomotor.train.mesh import make_mesh

CASES = {
    "data": {},
    "data, batch 1024": {"batch_size": 1024},
    "fsdp": {"batch_size": 1024, "mesh.fsdp": 8},
    "fsdp, tensor": {"batch_size": 1024, "mesh.fsdp": 4, "mesh.tensor": 2},
    "remat, scan": {"batch_size": 1024, "compute.remat": True, "compute.scan": True},
    "8 microbatches": {"batch_size": 1024, "compute.microbatches": 8},
}
QUICK = {"fsdp": CASES["fsdp"] | {"model.tokenizer_layers": 2, "model.decoder_layers": 2, "refine_steps": 0}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="one shallow case")
    jax.config.update("jax_num_cpu_devices", 8)
    cases = {}
    for name, overrides in (QUICK if parser.parse_args().quick else CASES).items():
        config = settings_of(load_config("terra/paper", overrides | {"dtype": "float32"}))
        mesh = make_mesh(config.mesh, config.batch_size)
        for outline in stage_outlines(config, channels=768, sources=1):
            _, _, state, batch = program = outline.program(mesh)
            traced = program.trace()
            held, working, rows = planning.memory_per_chip(costs.needed(traced.jaxpr), state, batch)
            theirs = traced.lower().compile().memory_analysis()
            total = theirs.argument_size_in_bytes + theirs.temp_size_in_bytes
            sizes = {
                "planned": held + working + rows,
                "xla": total,
                "planned_state": held,
                "xla_state": theirs.alias_size_in_bytes,
            }
            cases[f"{name}: {outline.name}"] = {f"{key}_gb": size / 1e9 for key, size in sizes.items()}
            print(name, outline.name, sizes, flush=True)
    emit({"cases": cases, "ratio": min(case["planned_gb"] / case["xla_gb"] for case in cases.values())})


if __name__ == "__main__":
    main()
