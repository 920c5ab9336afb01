"""One function for each subcommand. Each imports what it needs, so that the others start quickly."""

import ast
import json
from pathlib import Path
from typing import Any

from visuomotor.files import cache_root, digest, local_path
from visuomotor.settings import flatten, validate

SAMPLE = Path(__file__).parent / "sim" / "sample"


def demo(workdir: str, overrides: dict[str, str]) -> None:
    """Train and evaluate terra/small on the built-in Meta-World sample."""
    # With eight tasks in so few episodes, the readers need half of them.
    train("terra/small", [str(unpacked_sample())], workdir, {"data.held_out_fraction": "0.5"} | overrides)


def unpacked_sample() -> Path:
    from visuomotor.data.video_pack import unpack

    path = cache_root() / "sample" / digest((SAMPLE / "frames.mp4").read_bytes()) / "metaworld_sample"
    return path if any(path.glob("[!.]*")) else unpack(SAMPLE, path).parent


def inspect(path: str, as_json: bool) -> None:
    """Show what a dataset holds."""
    from visuomotor.data.formats import open_dataset
    from visuomotor.data.summary import describe, summarize

    summary = summarize(open_dataset(path))
    print(json.dumps(summary, indent=2) if as_json else describe(summary))


def presets(name: str | None) -> None:
    """List the presets, or the settings of one."""
    from visuomotor.presets import load_config, preset_files

    if name:
        print("\n".join(f"{key} = {value!r}" for key, value in flatten(load_config(name).to_dict())))
        return
    for preset, file in preset_files().items():
        summary = (ast.get_docstring(ast.parse(file.read_bytes())) or "").partition("\n")[0]
        print(f"{preset:<16}{summary}")


def train(config: str, data: list[str], workdir: str, overrides: dict[str, str]) -> None:
    """Index the data, compute features, train and evaluate. Run it again to resume."""
    from visuomotor.presets import find_system, load_config

    settings = load_config(config, overrides)
    _print_results(find_system(settings.get("system")).train(settings, data, workdir), workdir)


def eval(workdir: str, data: list[str] | None) -> None:
    """Evaluate a run on its held-out episodes, into eval.json and report.html."""
    from visuomotor.presets import find_system
    from visuomotor.train.run_folder import open_run

    system = find_system(open_run(workdir).record["config"].get("system"))
    _print_results(system.evaluate(workdir, data), workdir)


def record(path: str, tasks: str, **settings: Any) -> None:
    """Record Meta-World demonstrations as an RLDS dataset."""
    from visuomotor.sim import metaworld
    from visuomotor.sim.recording import Recording

    names = dict.fromkeys(task.strip().removesuffix("-v3") for task in tasks.split(",") if task.strip())
    print(f"Wrote {metaworld.record(path, validate(Recording, settings | {'tasks': tuple(names)}))}")


def _print_results(results: dict[str, Any], workdir: str) -> None:
    from visuomotor.report.table import Table

    print(f"\n{Table.from_rows(results['rows'], results['headline_metrics']).as_text()}\n")
    print(*results["findings"], f"\nReport: {local_path(workdir) / 'report.html'}", sep="\n")
