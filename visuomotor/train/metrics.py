"""metrics.jsonl, and the same numbers as TensorBoard events."""

import contextlib
import json
import os
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from visuomotor.files import write_text
from visuomotor.storage import copy_files, is_remote, list_files

Row = dict[str, Any]


def read_metrics(folder: Path) -> list[Row]:
    """The rows, without a line that a kill cut short."""
    path, rows = folder / "metrics.jsonl", []
    for line in path.read_bytes().splitlines() if path.exists() else []:
        with contextlib.suppress(ValueError):
            rows.append(json.loads(line))
    return rows


class MetricsWriter:
    def __init__(self, folder: Path, target: Path, events: Any) -> None:
        self._folder, self._target, self._events, self._lock = folder, target, events, threading.Lock()

    def write(self, row: Row) -> None:
        with (self._folder / "metrics.jsonl").open("a", encoding="utf-8") as lines:
            lines.write(json.dumps(row) + "\n")
        for name, value in row.items():
            if isinstance(value, float):
                self._events.add_scalar(name, value, row["step"])

    def send(self) -> None:
        """A bucket's files cannot be appended to, so they are replaced with copies of the local ones."""
        if is_remote(self._target):
            with self._lock, tempfile.TemporaryDirectory(prefix="visuomotor-") as still:
                copy_files(self._folder, Path(still), names := list(list_files(self._folder)))
                copy_files(Path(still), self._target, names)


@contextlib.contextmanager
def metrics_writer(target: Path, step: int) -> Iterator[MetricsWriter]:
    """Continues the log after `step`. Later rows are dropped, since those steps are about to be run again."""
    from tensorboardX import SummaryWriter

    with tempfile.TemporaryDirectory(prefix="visuomotor-") as scratch:
        folder, rows = Path(scratch) if is_remote(target) else target, read_metrics(target)
        write_text(folder / "metrics.jsonl", "".join(json.dumps(row) + "\n" for row in rows if row["step"] <= step))
        suffix = f".{os.getpid()}.{step}"
        with SummaryWriter(
            str(folder / "tensorboard"), purge_step=step + 1, flush_secs=5, filename_suffix=suffix
        ) as events:
            yield (writer := MetricsWriter(folder, target, events))
        writer.send()
