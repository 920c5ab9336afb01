"""metrics.jsonl, and the same numbers as TensorBoard events."""

import contextlib
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from visuomotor.files import write_text

Row = dict[str, Any]


def read_metrics(folder: Path) -> list[Row]:
    """The rows, without a line that a kill cut short."""
    path, rows = folder / "metrics.jsonl", []
    for line in path.read_bytes().splitlines() if path.exists() else []:
        with contextlib.suppress(ValueError):
            rows.append(json.loads(line))
    return rows


@contextlib.contextmanager
def metrics_writer(folder: Path, step: int) -> Iterator[Callable[[Row], None]]:
    """Continues the log after `step`. Later rows are dropped, since those steps are about to be run again."""
    from tensorboardX import SummaryWriter

    path = folder / "metrics.jsonl"
    write_text(path, "".join(json.dumps(row) + "\n" for row in read_metrics(folder) if row["step"] <= step))
    events = SummaryWriter(
        str(folder / "tensorboard"), purge_step=step + 1, flush_secs=5, filename_suffix=f".{os.getpid()}.{step}"
    )
    with events, path.open("a", encoding="utf-8", buffering=1) as lines:

        def write(row: Row) -> None:
            lines.write(json.dumps(row) + "\n")
            for name, value in row.items():
                if isinstance(value, float):
                    events.add_scalar(name, value, row["step"])

        yield write
