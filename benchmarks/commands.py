"""Every command and public function as a user runs it, on a small input and on one ten times larger.

The small size starts from an empty cache, with the pretrained models downloaded. The large one reuses its programs.
The inputs are recordings of two tasks that no setting was tuned on. With --workdir, finished rows are kept.
"""

import argparse
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks import functions
from benchmarks.timing import emit, in_fresh_process

SCALES = {"small": 1, "large": 10}
# JAX's own log of lowering and compiling. Tracing is left out, since its entries nest. Threads add up.
_COMPILING = re.compile(r"Finished (?:jaxpr to MLIR module conversion|XLA compilation of) .* in ([\d.e-]+) sec")
_IMPORTING = re.compile(r"^import time: +(\d+) \|", re.MULTILINE)


def lines(n: int) -> dict[str, str]:
    """In order: later commands read what earlier ones wrote."""
    data = "--data demos --config.data.held_out_fraction=0.5"
    steps, tokenizer = f"{data} --config.steps=40 --config.log_every=20", "--config.tokenizer=terra"
    trace = "--trace '0.5,0.3 0.7,0.5'"
    return {
        "--help": "--help",
        "presets": "presets",
        "record": f"record demos --tasks faucet-open,sweep-into --episodes {3 * n} --max-steps 30 --seed 7",
        "inspect": "inspect demos --report inspect.html",
        "train terra/small": f"train terra/small --workdir terra {steps} --config.refine_steps=20",
        "eval": "eval terra",
        "label": "label terra --data demos",
        "export": "export terra exported",
        "train lapa/small": f"train lapa/small --workdir lapa {steps}",
        "train univla/small": f"train univla/small --workdir univla {steps}",
        "train uvt/vae": f"train uvt/vae --workdir vae {steps} {tokenizer}",
        "train uvt/small": f"train uvt/small --workdir policy {steps} --config.target.vae=vae",
        "train terra/policy_small": f"train terra/policy_small --workdir latent_policy {steps} {tokenizer}",
        "rollout": f"rollout policy --episodes {n} --max-steps 30",
        "annotate": "annotate demos --workdir notes --no-review",
        "annotations": "annotations demos",
        "annotations --videos": "annotations demos --videos overlays",
        "annotations --lerobot": "annotations demos --lerobot lerobot",
        "vqa": "vqa demos --output questions --val-fraction 0.5",
        "score": "score questions answers.jsonl",
        "train robointer/planner_small": f"train robointer/planner_small --workdir planner {data} "
        f"--config.steps=2 --config.log_every=1 --config.eval_samples={n}",
        "ask": "ask planner photo.jpg 'Which colour is the arm?' --output answer.png",
        "train robointer/vanilla_small": f"train robointer/vanilla_small --workdir executor {steps} --config.every=30",
        "train world/small": f"train world/small --workdir world {steps} --config.eval.clips={n} "
        "--config.eval.windows=2",
        "imagine": f"imagine world --image photo.jpg {trace} --frames {3 * n} --output future.mp4",
        "plan": f"plan terra/paper --devices h100-{8 * n} --config.batch_size={640 * n}",
        "launch": f"launch slurm terra/paper --data demos --workdir run --devices h100-{8 * n} --dry-run "
        f"--config.batch_size={640 * n}",
    }


def timed(line: str, folder: Path) -> dict[str, float]:
    command = [sys.executable, "-X", "importtime", "-m", "visuomotor", *(words := shlex.split(line))]
    environment = os.environ | {"VISUOMOTOR_CACHE": str(folder.parent / "cache"), "JAX_LOG_COMPILES": "1"}
    with tempfile.TemporaryFile("w+") as log:
        began = time.perf_counter()
        child = subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.DEVNULL, stderr=log)
        _, status, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - began
        log.seek(0)
        text = log.read()
    if status:
        sys.exit(f"visuomotor {line}\n{text.splitlines()[-1]}")
    metrics = folder / words[words.index("--workdir") + 1] / "metrics.jsonl" if words[0] == "train" else None
    last = json.loads(metrics.read_text().splitlines()[-1]) if metrics else {}
    return {key: last[key] for key in ("steps_per_second", "share_of_peak") if key in last} | {
        "seconds": seconds,
        "imports": sum(map(int, _IMPORTING.findall(text))) / 1e6,
        "compiling": sum(map(float, _COMPILING.findall(text))),
        "peak_memory_gb": usage.ru_maxrss * 1024 / 1e9,
    }


def measure(workdir: Path, sizes: list[str]) -> dict[str, Any]:
    results: dict[str, Any] = json.loads(saved.read_text()) if (saved := workdir / "results.json").exists() else {}

    def keep(row: str, size: str, work: Any, *arguments: Any) -> None:
        if size not in results.get(row, {}):
            results.setdefault(row, {})[size] = work(*arguments)
            saved.write_text(json.dumps(results))
            print(row, size, {key: round(value, 3) for key, value in results[row][size].items()}, flush=True)

    for size in sizes:
        (folder := workdir / size).mkdir(parents=True, exist_ok=True)
        for row, line in lines(SCALES[size]).items():
            if row == "score":
                in_fresh_process(functions.__name__, "inputs", folder)
            keep(row, size, timed, line, folder)
    for row in functions.CALLS:
        keep(row, "python", in_fresh_process, functions.__name__, row, workdir / "small")
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workdir", type=Path)
    parser.add_argument("--sizes", nargs="+", choices=SCALES, default=list(SCALES))
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        emit(measure((arguments.workdir or Path(scratch)).resolve(), arguments.sizes))


if __name__ == "__main__":
    main()
