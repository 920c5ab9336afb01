"""The one report builder: sections of text, tables and pictures in a single HTML file."""

import base64
import dataclasses
import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import jinja2
import numpy as np
from jaxtyping import Float, UInt8
from matplotlib.figure import Figure

from visuomotor.data.images import encode_jpeg
from visuomotor.files import write_text
from visuomotor.report.table import Table

_HISTOGRAMS_PER_ROW = 7


class Picture(NamedTuple):
    uri: str
    caption: str


@dataclasses.dataclass(frozen=True)
class Section:
    """A block is a paragraph, a table, a picture, or a list of pictures to set side by side."""

    title: str
    blocks: Sequence[str | Table | Picture | list[Picture]]


@dataclasses.dataclass(frozen=True)
class Plot:
    title: str
    x_label: str
    lines: Mapping[str, tuple[Sequence[float] | Sequence[str], Sequence[float | None]]]


def write_page(path: Path, title: str, sections: Sequence[Section]) -> None:
    templates = jinja2.Environment(loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True)
    write_text(path, templates.get_template("page.html").render(title=title, sections=sections))


def plots(panels: Sequence[Plot], caption: str) -> Picture:
    is_crowded = max(len(panel.lines) for panel in panels) > 5  # Its panels then share a legend beside them.
    figure = Figure(figsize=(4.6 * len(panels) + 1.6 * is_crowded, 3.1 + 0.7 * is_crowded), layout="constrained")
    for axes, panel in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        for number, (x, y) in enumerate(panel.lines.values()):
            style = ("-", "--", ":")[number // 10 % 3]  # There are ten colours.
            axes.plot(x, np.array(y, float), style, marker="o" if len(x) < 12 else "", markersize=4)
        axes.set(title=panel.title, xlabel=panel.x_label)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        legend = axes.get_lines(), [name.replace("$", r"\$") for name in panel.lines]
        if not is_crowded:
            axes.legend(*legend, frameon=False, fontsize=9)
    if is_crowded:
        figure.legend(*legend, frameon=False, fontsize=9, loc="outside right upper")
    return _drawn(figure, caption)


def scatters(panels: Mapping[str, Float[np.ndarray, "points 2"]], groups: np.ndarray, caption: str) -> Picture:
    """The same points in each panel, coloured by their groups. The ten largest are named."""
    figure = Figure(figsize=(4.2 * len(panels) + 2.4, 4), layout="constrained")
    names, counts = np.unique(groups, return_counts=True)
    named = np.sort(names[np.argsort(-counts, kind="stable")[:10]])
    for axes, (title, points) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
        axes.scatter(*points[~np.isin(groups, named)].T, s=9, color="0.8")
        dots = [axes.scatter(*points[groups == name].T, s=9, color=f"C{n}") for n, name in enumerate(named)]
        axes.set(title=title, xticks=[], yticks=[])
    figure.legend(
        dots, [name.replace("$", r"\$") for name in named], frameon=False, fontsize=9, loc="outside right upper"
    )
    return _drawn(figure, caption)


def histograms(values: Mapping[str, Float[np.ndarray, " n"]], caption: str) -> Picture:
    """Drawn as bare outlines, since Matplotlib takes a tenth of a second to lay out each set of axes."""
    columns = min(len(values), _HISTOGRAMS_PER_ROW)
    rows = -(-len(values) // columns)
    figure = Figure(figsize=(1.55 * columns, 1.3 * rows))
    axes = figure.add_axes((0, 0, 1, 1), xlim=(0, columns), ylim=(-rows, 0))
    axes.set_axis_off()
    for number, (name, sample) in enumerate(values.items()):
        left, bottom = number % columns + 0.06, -(number // columns) - 0.8
        low, high = (sample.min(), sample.max()) if len(sample) else (0, 0)
        heights = np.log1p(np.histogram((sample - np.float64(low)) / (high - low or 1), 40, (0, 1))[0])
        axes.stairs(
            bottom + 0.6 * heights / max(heights.max(), 1),
            left + np.linspace(0, 0.88, 41),
            baseline=bottom,
            fill=True,
            color="C0",
        )
        axes.text(left + 0.44, bottom + 0.65, name, ha="center", size=9)
        axes.text(
            left + 0.44,
            bottom - 0.13,
            f"{low:.3g} to {high:.3g}" if high > low else f"always {low:.3g}",
            ha="center",
            size=8,
        )
    return _drawn(figure, caption)


def _drawn(figure: Figure, caption: str) -> Picture:
    figure.savefig(buffer := io.BytesIO(), format="svg", metadata=dict.fromkeys(["Date", "Creator", "Type", "Format"]))
    return Picture(_uri("svg+xml", buffer.getvalue()), caption)


def filmstrip(frames: UInt8[np.ndarray, "frames height width 3"], caption: str) -> Picture:
    return Picture(_uri("jpeg", encode_jpeg(np.hstack(list(frames)), quality=85)), caption)


def _uri(kind: str, data: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(data).decode()}"
