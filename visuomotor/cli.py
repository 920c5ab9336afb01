"""The `visuomotor` command: its arguments, and how it reports errors. commands.py does the work."""

import argparse
import dataclasses
import gc
import importlib.metadata
import io
import logging
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

from visuomotor import commands
from visuomotor.errors import Interrupted, UserError
from visuomotor.launch.arguments import add_arguments
from visuomotor.sim.recording import Recording
from visuomotor.sim.settings import Rollout
from visuomotor.storage import reaching
from visuomotor.workers import keep_freed_memory

_OVERRIDE = "--config."


def run() -> int:
    """`main`, in a process of its own."""
    gc.set_threshold(200_000, 20, 20)  # Importing and tracing make millions of objects that live long.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return main()
    finally:
        gc.freeze()  # Python would otherwise walk them all again as it exits.


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    rest, overrides = _split_overrides(sys.argv[1:] if argv is None else argv, parser)
    arguments = vars(parser.parse_args(rest))
    command = arguments.pop("command")
    if arguments.pop("takes_settings"):
        arguments["overrides"] = overrides
    elif overrides:
        parser.error(f"this command takes no {_OVERRIDE}KEY settings")

    keep_freed_memory()
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    handler = logging.StreamHandler()
    logs = [logging.getLogger(name) for name in ("visuomotor", "terra_jax", "uvt_jax", "robointer_jax")]
    for log in logs:
        log.addHandler(handler)
        log.setLevel(logging.INFO)
        log.propagate = False
    try:
        with reaching("a bucket"):
            command(**arguments)
    except (UserError, OSError) as error:
        print(f"visuomotor: error: {error}", file=sys.stderr)
        return 1
    except Interrupted as stop:
        print(f"visuomotor: {stop.message}", file=sys.stderr)
        return stop.status
    except KeyboardInterrupt:
        print("\nvisuomotor: stopped. Run the same command to resume.", file=sys.stderr)
        return 130
    finally:
        for log in logs:
            log.removeHandler(handler)
            log.propagate = True
    return 0


def _split_overrides(argv: Sequence[str], parser: argparse.ArgumentParser) -> tuple[list[str], dict[str, str]]:
    rest, overrides, words = [], {}, iter(argv)
    for word in words:
        if word.startswith(_OVERRIDE):
            key, equals, value = word.removeprefix(_OVERRIDE).partition("=")
            overrides[key] = value if equals else next(words, "--")
            if not equals and overrides[key].startswith("--"):
                parser.error(f"{word} needs a value, as in {word}=VALUE")
        else:
            rest.append(word)
    return rest, overrides


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="visuomotor", description="Pretraining for robot learning, in JAX.")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(command: Callable[..., None], settings: str | None = None) -> argparse.ArgumentParser:
        name, summary = command.__name__.rstrip("_"), command.__doc__
        subparser = subparsers.add_parser(name, help=summary, description=summary, epilog=settings)
        subparser.set_defaults(command=command, takes_settings=bool(settings))
        return subparser

    settings = "--config.KEY=VALUE changes any setting; `visuomotor presets NAME` lists them."
    add(commands.demo, settings).add_argument("--workdir", required=True, metavar="DIR", help="the run folder")

    inspect = add(commands.inspect, "--config.data.KEY=VALUE reads the data as `train` would with that setting.")
    inspect.add_argument("path", metavar="PATH", help="a dataset, or a root folder of many")
    inspect.add_argument("--report", metavar="FILE", help="where to write the pictures (default: in the cache)")
    inspect.add_argument("--json", action="store_true", dest="as_json", help="print JSON")

    add(commands.presets).add_argument("name", nargs="?", metavar="NAME", help="a preset or config file to show")

    train = add(commands.train, settings)
    train.add_argument("config", metavar="PRESET_OR_FILE", help="such as terra/small")
    train.add_argument("--data", action="append", required=True, metavar="PATH", help="a dataset or a root; repeatable")
    train.add_argument("--workdir", required=True, metavar="DIR", help="the run folder")

    evaluate = add(commands.eval, "--config.KEY=VALUE changes a setting of the evaluation, such as eval_clips.")
    evaluate.add_argument("workdirs", nargs="+", metavar="DIR", help="a run folder, then any models to compare with it")
    evaluate.add_argument("--data", action="append", metavar="PATH", help="the run's datasets, if they have moved")
    evaluate.add_argument("--output", metavar="DIR", help="where to write a comparison (default: the first DIR)")
    evaluate.add_argument("--grids", action="store_true", help="add the study of spatial grids")

    label = add(commands.label, "--config.data.KEY=VALUE changes how the data is read, such as its camera or stride.")
    label.add_argument("model", metavar="DIR", help="a run folder, or an exported model's folder or hub name")
    label.add_argument("--data", action="append", required=True, metavar="PATH", help="a dataset or a root; repeatable")
    label.add_argument("--output", metavar="DIR", help="for the parquet files (default: labels, in the run or here)")

    export = add(commands.export)
    export.add_argument("workdir", metavar="DIR", help="the run folder")
    export.add_argument("folder", metavar="FOLDER", help="a new folder")

    convert = add(commands.import_)
    convert.add_argument("name", metavar="NAME", help="whose checkpoint it is, such as univla")
    convert.add_argument("checkpoint", metavar="FILE", help="such as lam-stage-2.ckpt")
    convert.add_argument("folder", metavar="FOLDER", help="a new folder")

    reproduce = add(commands.reproduce, "--config.KEY=VALUE changes a setting in every row that has it.")
    reproduce.add_argument("name", metavar="NAME", help="terra, uvt, uvt_flow, planner, executors, world or guidance")
    reproduce.add_argument("--workdir", required=True, metavar="DIR", help="for the runs, results.json and the report")
    reproduce.add_argument("--seed", type=int, default=0, metavar="N", help="default: 0")
    reproduce.add_argument("--data", action="append", default=[], metavar="PATH", help="a real recording; repeatable")

    plan = add(commands.plan, settings)
    plan.add_argument("config", metavar="PRESET_OR_FILE", help="such as terra/paper")
    plan.add_argument("--devices", required=True, metavar="CHIP-COUNT", help="such as v5e-256 or h100-8")
    plan.add_argument("--json", action="store_true", dest="as_json", help="print JSON")

    add_arguments(add(commands.launch, settings))

    record = add(commands.record)
    record.add_argument("path", metavar="PATH", help="a new folder for the dataset")
    add_fields(record, Recording)

    key = "VISUOMOTOR_API_KEY, if it is set, is the server's key."
    rollout, serve = add(commands.rollout), add(commands.serve)
    rollout.add_argument("policy", metavar="DIR", help="a policy's run folder, or a server's ws://HOST:PORT")
    rollout.add_argument(
        "--output", metavar="DIR", help="for results and videos (default: rollouts, in the run or here)"
    )
    add_fields(rollout, Rollout)
    serve.add_argument("workdir", metavar="DIR", help="a policy's run folder")
    serve.add_argument("--host", default="127.0.0.1", help="default: 127.0.0.1, which only this machine can reach")
    serve.add_argument("--port", type=int, default=8000, help="default: 8000")
    serve.add_argument("--prompt", default="", metavar="TEXT", help="the instruction for requests that have none")
    gripper = "open or closed: what 1 means in data whose gripper runs from 0 to 1. Commands then have LIBERO's signs"
    for subparser in (rollout, serve):
        subparser.add_argument("--gripper", default="", metavar="STATE", help=gripper)
        subparser.add_argument(
            "--source", default="", metavar="NAME", help="the robot, if the run was trained on several"
        )
        subparser.epilog = key

    for entry in importlib.metadata.entry_points(group="visuomotor.commands"):
        entry.load()(add)
    return parser


def add_fields(parser: argparse.ArgumentParser, settings: Any, only_given: bool = False) -> None:
    """An option for each field. With `only_given`, the command does not hear of those that are left out."""
    for field in dataclasses.fields(settings):
        default = ",".join(field.default) if isinstance(field.default, tuple) else field.default
        description = field.metadata["description"]
        description += "" if "(default" in description else f" (default: {default})"
        default = argparse.SUPPRESS if only_given else default
        parser.add_argument(f"--{field.name.replace('_', '-')}", default=default, help=description)
