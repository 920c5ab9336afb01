"""The code that is installed here, packed for hosts that have neither it nor a checkout of it."""

import base64
import hashlib
import importlib.metadata
import importlib.util
import io
import re
import zipfile
from collections.abc import Iterator
from importlib.metadata import Distribution
from pathlib import Path

from visuomotor.storage import list_files


def pack_installed() -> dict[str, bytes]:
    """Wheels of visuomotor and of each package that adds systems or presets, with any edits, by file name."""
    return dict(map(_wheel, _ours().values()))


def constraints() -> str:
    """Pins the hosts to this machine's versions, so that a new pod does not get newer ones than the last had."""
    ours = _ours()
    pins: dict[str, str] = {}
    for package in importlib.metadata.distributions():
        # A build for one machine, or one from a folder, is not a release that the hosts could fetch.
        if package.name and "+" not in package.version and not package.read_text("direct_url.json"):
            pins.setdefault(_normal(package.name), package.version)
    return "".join(f"{name}=={version}\n" for name, version in sorted(pins.items()) if name not in ours)


def _ours() -> dict[str, Distribution]:
    groups = ("visuomotor.systems", "visuomotor.presets")
    points = [point for group in groups for point in importlib.metadata.entry_points(group=group)]
    return {_normal(point.dist.name): point.dist for point in points if point.dist}


def _normal(name: str) -> str:
    return re.sub(r"[-_.]+", "_", name).lower()


def _sources(package: Distribution) -> Iterator[tuple[str, Path]]:
    """Found by import, because an editable install does not list its files."""
    names = {point.module.partition(".")[0] for point in package.entry_points}
    for name in sorted(names.union((package.read_text("top_level.txt") or "").split())):
        if not (spec := importlib.util.find_spec(name)):
            continue
        if spec.submodule_search_locations is None and spec.origin:
            yield Path(spec.origin).name, Path(spec.origin)
        for folder in map(Path, spec.submodule_search_locations or ()):
            yield from ((f"{name}/{file}", folder / file) for file in list_files(folder) if "__pycache__" not in file)


def _wheel(package: Distribution) -> tuple[str, bytes]:
    stem = f"{_normal(package.name)}-{package.version}"
    metadata = ["Metadata-Version: 2.1", f"Name: {package.name}", f"Version: {package.version}"]
    metadata += [f"Provides-Extra: {extra}" for extra in package.metadata.get_all("Provides-Extra") or ()]
    metadata += [f"Requires-Dist: {requirement}" for requirement in package.requires or ()]
    about = {
        "METADATA": "\n".join(metadata) + "\n",
        "WHEEL": "Wheel-Version: 1.0\nGenerator: visuomotor\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "entry_points.txt": package.read_text("entry_points.txt") or "",
    }
    files = {name: path.read_bytes() for name, path in _sources(package)}
    files |= {f"{stem}.dist-info/{name}": text.encode() for name, text in about.items()}
    record = f"{stem}.dist-info/RECORD"
    rows = [f'"{name}",sha256={_checksum(data)},{len(data)}\n' for name, data in files.items()]
    files[record] = "".join([*rows, f"{record},,\n"]).encode()
    with zipfile.ZipFile(stream := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as wheel:
        for name, data in files.items():
            wheel.writestr(name, data)
    return f"{stem}-py3-none-any.whl", stream.getvalue()


def _checksum(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")
