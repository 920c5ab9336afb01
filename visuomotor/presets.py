"""Finds presets and config files, and applies overrides to them."""

import ast
import contextlib
import importlib.metadata
import importlib.resources
import runpy
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from visuomotor.errors import UserError
from visuomotor.files import read_json
from visuomotor.storage import PathLike, local_path


def preset_files() -> dict[str, Path]:
    """The presets of every package in the entry point group `visuomotor.presets`."""
    points = importlib.metadata.entry_points(group="visuomotor.presets")
    files = [file for point in points for file in Path(str(importlib.resources.files(point.value))).glob("*/[!_]*.py")]
    return {f"{file.parent.name}/{file.stem}": file for file in sorted(files)}


def load_config(name: PathLike, overrides: Mapping[str, Any] | None = None) -> ConfigDict:
    """A preset such as `terra/small`, or a Python file with `get_config()`, with values set by dotted key."""
    presets = preset_files()
    path = presets.get(str(name)) or local_path(name)
    if not path.is_file():
        raise UserError(f"'{name}' is neither a config file nor a preset. The presets are: {', '.join(presets)}.")
    config = _run(path)
    with config.unlocked(), config.ignore_type():  # Keys and types are checked together, when the config is used.
        for key, value in (overrides or {}).items():
            _override(config, key, value)
    return config.lock()


def read_settings(config: ConfigDict | PathLike) -> dict[str, Any]:
    return (config if isinstance(config, ConfigDict) else load_config(config)).to_dict()


def _run(path: Path) -> ConfigDict:
    try:
        config = runpy.run_path(str(path)).get("get_config", lambda: None)()
    except Exception as error:
        lines = [
            f" at line {frame.lineno}"
            for frame in traceback.extract_tb(error.__traceback__)
            if frame.filename == str(path)
        ]
        raise UserError(f"The config {path} failed{''.join(lines[-1:])}: {type(error).__name__}: {error}") from error
    if not isinstance(config, ConfigDict):
        raise UserError(f"The config {path} must be Python that defines get_config(), returning a ConfigDict.")
    return config


def _override(config: ConfigDict, key: str, value: Any) -> None:
    *parents, leaf = key.split(".")
    for parent in parents:
        if parent not in config:
            config[parent] = ConfigDict()
        config = config[parent]
        if not isinstance(config, ConfigDict):
            raise UserError(f"Unknown config key '{key}': '{parent}' is a value, with no keys under it.")
    if isinstance(value, str) and isinstance(config.get(leaf), int | float):
        with contextlib.suppress(ValueError, SyntaxError):  # Values computed from this one need it as a number.
            value = ast.literal_eval(value)
    config[leaf] = value


def find_system(name: Any) -> Any:
    """The package, in the entry point group `visuomotor.systems`, that trains and evaluates a config."""
    return find_entry("systems", name, f"The config's `system` is {name!r}. Set it to")


def system_of(trained: PathLike) -> Any:
    """The system of a run folder, or of an exported model's folder or hub name."""
    from visuomotor.train.run_folder import find_trained, open_run

    folder = find_trained(trained)
    record = open_run(folder).record if (folder / "run.json").exists() else read_json(folder / "config.json")
    if not isinstance(record.get("config"), dict):
        raise UserError(f"{trained} is not one of our models. Give a run folder, or what `visuomotor export` wrote.")
    return find_system(record["config"].get("system"))


def find_entry(group: str, name: Any, fault: str) -> Any:
    """What some package has registered in the entry point group `visuomotor.GROUP`."""
    entries = importlib.metadata.entry_points(group=f"visuomotor.{group}")
    if name not in entries.names:
        raise UserError(f"{fault} one of: {', '.join(sorted(entries.names))}.")
    return entries[name].load()
