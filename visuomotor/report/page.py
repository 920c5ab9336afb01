"""The one report builder: sections of text, tables and pictures in a single HTML file."""

import base64
import dataclasses
import io
from collections.abc import Mapping, Sequence
from pathlib import Path

import jinja2
import numpy as np
from jaxtyping import UInt8
from matplotlib.figure import Figure

from visuomotor.data.images import encode_jpeg
from visuomotor.files import write_text
from visuomotor.report.table import Table


@dataclasses.dataclass(frozen=True)
class Picture:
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
    figure = Figure(figsize=(4.6 * len(panels), 3.1), layout="constrained")
    for axes, panel in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        for name, (x, y) in panel.lines.items():
            axes.plot(x, np.array(y, float), label=name, marker="o" if len(x) < 12 else "", markersize=4)
        axes.set(title=panel.title, xlabel=panel.x_label)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        axes.legend(frameon=False, fontsize=9)
    figure.savefig(buffer := io.BytesIO(), format="svg", metadata=dict.fromkeys(["Date", "Creator", "Type", "Format"]))
    return Picture(_uri("svg+xml", buffer.getvalue()), caption)


def filmstrip(frames: UInt8[np.ndarray, "frames height width 3"], caption: str) -> Picture:
    return Picture(_uri("jpeg", encode_jpeg(np.hstack(list(frames)), quality=85)), caption)


def _uri(kind: str, data: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(data).decode()}"
