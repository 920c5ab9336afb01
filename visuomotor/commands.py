"""One function for each subcommand. Each imports what it needs, so that the others start quickly."""

import ast
import contextlib
import json
import os
import sys
from pathlib import Path
from typing import Any

from visuomotor.errors import UserError
from visuomotor.files import digest, local_cache
from visuomotor.settings import flatten, unflatten, validate
from visuomotor.storage import any_path

SAMPLE = Path(__file__).parent / "sim" / "sample"


def demo(workdir: str, overrides: dict[str, str]) -> None:
    """Train and evaluate terra/small on the built-in Meta-World sample."""
    # With eight tasks in so few episodes, the readers need half of them.
    train("terra/small", [str(sample_path())], workdir, {"data.held_out_fraction": "0.5"} | overrides)


def sample_path() -> Path:
    """The built-in sample, as an RLDS dataset: 64 episodes of eight Meta-World tasks."""
    from visuomotor.data.video_pack import unpack

    path = local_cache() / "sample" / digest((SAMPLE / "frames.mp4").read_bytes()) / "metaworld_sample"
    return path if any(path.glob("[!.]*")) else unpack(SAMPLE, path).parent


def inspect(path: str, as_json: bool, report: str | None, overrides: dict[str, str]) -> None:
    """Show what a dataset holds and what would spoil a run, with a contact sheet and action histograms."""
    from visuomotor.config import DataOnly
    from visuomotor.data.sources import open_mixture
    from visuomotor.data.summary import describe, summarize, survey

    if report and not report.endswith((".html", ".htm")):
        raise UserError(f"--report is {report}. Give a file name that ends in .html.")
    surveys = [survey(dataset) for *_, dataset in open_mixture(path, validate(DataOnly, unflatten(overrides)).data)]
    if not surveys:
        raise UserError(f"None of the datasets in {path} has been downloaded.")
    summaries = list(map(summarize, surveys))
    if as_json:
        print(json.dumps(summaries[0] if len(summaries) == 1 else {"datasets": summaries}, indent=2))
    else:
        print("\n\n".join(map(describe, summaries)), flush=True)
    if report or not as_json:
        from visuomotor.report.dataset import write_dataset_page

        page = any_path(report) if report else local_cache() / "inspect" / f"{digest(str(any_path(path)))}.html"
        write_dataset_page(page, surveys, summaries)
        print(f"\nPictures: {page}", file=sys.stderr if as_json else sys.stdout)


def presets(name: str | None) -> None:
    """List the presets, or the settings of one."""
    from visuomotor.presets import load_config, preset_files

    if name:
        print("\n".join(f"{key} = {value!r}" for key, value in flatten(load_config(name).to_dict())))
        return
    for preset, file in preset_files().items():
        summary = (ast.get_docstring(ast.parse(file.read_bytes())) or "").partition("\n")[0]
        print(f"{preset:<28}{summary}")


def train(config: str, data: list[str], workdir: str, overrides: dict[str, str]) -> None:
    """Index the data, compute features, train and evaluate. Run it again to resume."""
    from visuomotor.presets import find_system, load_config

    settings = load_config(config, overrides)
    _print_results(find_system(settings.get("system")).train(settings, data, workdir), workdir)


def eval(
    workdirs: list[str], data: list[str] | None, output: str | None, grids: bool, overrides: dict[str, str]
) -> None:
    """Evaluate a run on its held-out episodes, or several side by side, into JSON and a report."""
    from visuomotor.presets import find_system
    from visuomotor.train.run_folder import open_run

    system = find_system(open_run(first := workdirs[0]).record["config"].get("system"))
    if len(workdirs) == 1 and not output:
        _print_results(system.evaluate(first, data, grids, overrides), first)
    else:
        compare = _offering(first, "compare", "is no tokenizer. Evaluate it alone, without --output.")
        _print_results(compare(workdirs, data, output, grids, overrides), output or first, "comparison.html")


def label(model: str, data: list[str], output: str | None, overrides: dict[str, str]) -> None:
    """Write a trained model's output for every step of any dataset, as a column and as parquet."""
    write = _offering(model, "label", "gives no labels. Give a tokenizer or a UVT VAE.")
    for path in write(model, data, output, overrides):
        print(f"Wrote {path}")


def export(workdir: str, folder: str) -> None:
    """Write a run's weights as safetensors, in a folder that loads from a disk or the hub."""
    fault = (
        "is no tokenizer, planner or world model, so it has no export. Its run folder is all that it needs: copy that."
    )
    print(f"Wrote {_offering(workdir, 'export_weights', fault)(workdir, folder)}")


def import_(name: str, checkpoint: str, folder: str) -> None:
    """Convert another project's released checkpoint into a folder that loads like an exported model."""
    from visuomotor.presets import find_entry

    print(f"Wrote {find_entry('importers', name, f'{name!r} cannot be imported. Choose')(checkpoint, folder)}")


def reproduce(name: str, workdir: str, seed: int, data: list[str], overrides: dict[str, str]) -> None:
    """Run one of the papers' comparisons at small scale. Run it again to resume."""
    from visuomotor.presets import find_entry

    run = find_entry("reproductions", name, f"There is no comparison named {name!r}. Choose")
    _print_results(run(workdir, seed, data, overrides), workdir)


def plan(config: str, devices: str, as_json: bool, overrides: dict[str, str]) -> None:
    """Estimate a run's memory, input and hours on some chips, without building the model."""
    from visuomotor import planning
    from visuomotor.hardware import parse_devices
    from visuomotor.presets import find_system, load_config

    pod, values = parse_devices(devices), load_config(config, overrides)
    system = find_system(values.get("system"))
    found = planning.plan(system.settings_of(values), system.outlines, pod)
    print(json.dumps(found, indent=2) if as_json else planning.describe(found))


def launch(**arguments: Any) -> None:
    """Start a run on Cloud TPU VMs, GKE or Slurm, and restart it after preemption."""
    from visuomotor.launch import command

    command.launch(**arguments)


def record(path: str, **settings: Any) -> None:
    """Record Meta-World demonstrations as an RLDS dataset, with exact annotations."""
    from visuomotor.presets import find_entry
    from visuomotor.sim import metaworld
    from visuomotor.sim.recording import Recording
    from visuomotor.sim.settings import with_tasks

    recording = validate(Recording, with_tasks(settings))
    annotate = find_entry("annotators", "metaworld", "Install visuomotor again: Meta-World's annotator should be")
    print(f"Wrote {metaworld.record(path, recording, annotate)}")


def rollout(policy: str, source: str, gripper: str, output: str | None, **settings: Any) -> None:
    """Run a policy in Meta-World or LIBERO, and report its success. Run it again to resume."""
    from visuomotor.sim import evaluation
    from visuomotor.sim.settings import Rollout, with_tasks

    chosen = validate(Rollout, with_tasks(settings))
    with contextlib.ExitStack() as stack:
        if policy.startswith(("ws://", "wss://")):
            from visuomotor.policy.client import RemotePolicy

            if source or gripper:
                raise UserError("--source and --gripper are the server's choices. Give them to `visuomotor serve`.")
            actor: Any = stack.enter_context(contextlib.closing(RemotePolicy(policy, _api_key())))
            folder = any_path(output or "rollouts")
        else:
            from visuomotor.policy.inference import load_policy

            actor = load_policy(policy, source, gripper=gripper)
            folder = any_path(output or any_path(policy) / "rollouts")
        results = evaluation.evaluate(actor, chosen, folder)
    _print_results(results, str(folder / results["name"]))


def serve(workdir: str, source: str, prompt: str, gripper: str, host: str, port: int) -> None:
    """Serve a policy over openpi's websocket protocol."""
    from visuomotor.policy import server
    from visuomotor.policy.inference import load_policy

    api_key = _api_key()
    server.serve(load_policy(workdir, source, prompt, gripper), host, port, api_key)


def _offering(trained: str, function: str, fault: str) -> Any:
    """A function of a trained model's system."""
    from visuomotor.presets import system_of

    if not hasattr(system := system_of(trained), function):
        raise UserError(f"{trained} {fault}")
    return getattr(system, function)


def _api_key() -> str:
    """From the environment, since other users of a machine can read a command's arguments."""
    if not ((key := os.environ.get("VISUOMOTOR_API_KEY", "").strip()).isascii() and key.isprintable()):
        raise UserError("VISUOMOTOR_API_KEY must be printable ASCII on one line.")
    return key


def _print_results(results: dict[str, Any], workdir: str, report: str = "report.html") -> None:
    import jax

    from visuomotor.report.table import Table

    if jax.distributed.is_initialized() and jax.process_index():
        return
    print(
        f"\n{Table.from_rows(results['rows'], results['headline_metrics'], results.get('shown_intervals')).as_text()}\n"
    )
    print(*results["findings"], f"\nReport: {any_path(workdir) / report}", sep="\n")
