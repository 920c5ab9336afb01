"""Opens a run again to evaluate it."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from visuomotor.config import DataConfig
from visuomotor.data.clips import ClipSource
from visuomotor.data.sources import Paths, reopen_sources
from visuomotor.errors import UserError
from visuomotor.settings import unflatten
from visuomotor.storage import PathLike
from visuomotor.train.run_folder import Run, open_run


def opened_with(workdir: PathLike, overrides: Mapping[str, Any] | None, keys: Sequence[str]) -> Run:
    """With other values for some of `keys`, for this evaluation alone."""
    if others := [key for key in overrides or {} if key not in keys]:
        raise UserError(f"An evaluation cannot change '{others[0]}'. It takes: {', '.join(keys)}.")
    run = open_run(workdir)
    changes = unflatten(overrides or {})
    changes |= {key: run.record["config"][key] | value for key, value in changes.items() if isinstance(value, dict)}
    return dataclasses.replace(run, record=run.record | {"config": run.record["config"] | changes})


def sources_of(run: Run, config: DataConfig, frames: int, data: Paths | None = None) -> list[ClipSource]:
    paths, names = ([source[key] for source in run.record["data"]] for key in ("path", "name"))
    try:
        return reopen_sources(data or paths, run.record["inputs"]["data"], names, config, frames)
    except UserError as error:
        raise UserError(f"{error} If the run's data has moved, give it with --data, in the same order.") from error
