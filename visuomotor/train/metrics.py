"""metrics.jsonl, and the same numbers in TensorBoard and Weights & Biases. The first host writes them."""

import contextlib
import dataclasses
import json
import os
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from visuomotor import hosts
from visuomotor.config import WandbConfig
from visuomotor.errors import UserError, missing_extra
from visuomotor.files import write_text
from visuomotor.storage import copy_files, is_remote, list_files, list_folder

Row = dict[str, Any]
Sink = Callable[[Row], None]


def read_metrics(folder: Path) -> list[Row]:
    """The rows, without a line that a kill cut short."""
    path, rows = folder / "metrics.jsonl", []
    for line in path.read_bytes().splitlines() if path.exists() else []:
        with contextlib.suppress(ValueError):
            rows.append(json.loads(line))
    return rows


@dataclasses.dataclass(frozen=True)
class MetricsWriter:
    folder: Path  # On a disk.
    target: Path
    sinks: Sequence[Sink]
    _sending: threading.Lock = dataclasses.field(default_factory=threading.Lock)

    def write(self, row: Row) -> None:
        for sink in self.sinks:
            sink(row)

    def secure(self) -> None:
        """Called before a checkpoint counts, so that no kill leaves one without its rows."""
        if not self.sinks:
            return
        if not is_remote(self.target):
            with (self.folder / "metrics.jsonl").open("rb") as lines:
                os.fsync(lines.fileno())
            return
        # A bucket's files cannot be appended to, so they are replaced with copies of the local ones.
        with self._sending, tempfile.TemporaryDirectory(prefix="visuomotor-") as still:
            names = ["metrics.jsonl", *(f"tensorboard/{name}" for name in list_folder(self.folder / "tensorboard")[0])]
            copy_files(self.folder, Path(still), names)
            copy_files(Path(still), self.target, names)


@contextlib.contextmanager
def metrics_writer(target: Path, step: int, others: Sequence[Sink] = ()) -> Iterator[MetricsWriter]:
    """Continues the log after `step`. Later rows are dropped, since those steps are about to be run again."""
    if not hosts.is_first():
        yield MetricsWriter(target, target, [])
        return
    from tensorboardX import SummaryWriter

    def to_file(row: Row) -> None:
        with (folder / "metrics.jsonl").open("a", encoding="utf-8") as lines:
            lines.write(json.dumps(row) + "\n")

    def to_events(row: Row) -> None:
        for name, value in row.items():
            if isinstance(value, float):
                events.add_scalar(name, value, row["step"])

    with tempfile.TemporaryDirectory(prefix="visuomotor-") as scratch:
        folder, rows = Path(scratch) if is_remote(target) else target, read_metrics(target)
        write_text(folder / "metrics.jsonl", "".join(json.dumps(row) + "\n" for row in rows if row["step"] <= step))
        options = {"purge_step": step + 1, "flush_secs": 5, "filename_suffix": f".{os.getpid()}.{step}"}
        with SummaryWriter(str(folder / "tensorboard"), **options) as events:
            yield MetricsWriter(folder, target, [to_file, to_events, *others])
        if is_remote(target):
            copy_files(folder, target, list(list_files(folder)))


def import_wandb() -> Any:
    try:
        import wandb
    except ImportError as error:
        raise missing_extra("wandb.project is set", "wandb") from error
    return wandb


@contextlib.contextmanager
def wandb_sinks(config: WandbConfig, record: dict[str, Any], name: str) -> Iterator[list[Sink]]:
    """One W&B run for each run folder, however often it resumes. Rows are plotted by our `step`, which can go back."""
    if not (config.project and hosts.is_first()):
        yield []
        return
    wandb, place = import_wandb(), {"project": config.project, "entity": config.entity or None}
    try:
        run = wandb.init(
            **place, id=record["id"], name=name, config=record["config"], resume="allow", allow_val_change=True
        )
    except wandb.Error as error:
        raise UserError(f"Weights & Biases did not start ({error}). Log in, or clear wandb.project.") from error
    with run:
        run.define_metric("*", step_metric="step")
        yield [run.log]
