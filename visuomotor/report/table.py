"""A table of metrics, for the terminal and for reports."""

import dataclasses
from collections.abc import Mapping, Sequence

Rows = Mapping[str, Mapping[str, float | None]]
Intervals = Mapping[str, Mapping[str, Sequence[float] | None]]


@dataclasses.dataclass(frozen=True)
class Table:
    header: Sequence[str]
    body: Sequence[Sequence[str]]

    @classmethod
    def from_rows(cls, rows: Rows, metrics: Sequence[str], intervals: Intervals | None = None) -> "Table":
        """One line for each row that has any of the metrics."""

        def cell(name: str, metric: str) -> str:
            value, interval = rows[name].get(metric), (intervals or {}).get(name, {}).get(metric)
            if isinstance(value, int):
                return f"{value:,}"
            return (
                "-" if value is None else f"{value:.3f}" + (" [{:.2f}, {:.2f}]".format(*interval) if interval else "")
            )

        body = [
            [name, *(cell(name, metric) for metric in metrics)]
            for name, row in rows.items()
            if any(metric in row for metric in metrics)
        ]
        return cls(["", *metrics], body)

    def as_text(self) -> str:
        lines = [self.header, *self.body]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join("  ".join([line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])]) for line in lines)
