"""The sections that every run's report has."""

from collections.abc import Mapping, Sequence

from visuomotor.report.page import Plot, Section, plots
from visuomotor.report.table import Table
from visuomotor.settings import flatten
from visuomotor.train.metrics import read_metrics
from visuomotor.train.run_folder import Run


def training(run: Run, panels: Mapping[str, Sequence[str]]) -> Section:
    """Each panel's title and metrics. Those that were not logged are left out."""
    rows = read_metrics(run.path)

    def lines(names: Sequence[str]) -> dict[str, tuple[list[float], list[float]]]:
        logged = {name: [row for row in rows if name in row] for name in names}
        return {name: ([r["step"] for r in some], [r[name] for r in some]) for name, some in logged.items() if some}

    drawn = [Plot(title, "step", found) for title, names in panels.items() if (found := lines(names))]
    return Section(
        "Training", [plots(drawn, "On the training batch of each logged step.") if drawn else "No steps were logged."]
    )


def settings(run: Run) -> Section:
    return Section(
        "Settings", [Table(["key", "value"], [[key, repr(value)] for key, value in flatten(run.record["config"])])]
    )
