"""Rows that take a pass over annotations or questions, kept in the local cache and mapped from there."""

import hashlib
import itertools
import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from visuomotor.files import claimed, digest, local_cache, staged
from visuomotor.storage import list_files, list_folder

_VERSION, _ROWS_AT_ONCE = 1, 65_536


class Table(NamedTuple):
    rows: pa.Table
    fingerprint: str  # Of the rows' content.

    def row(self, number: int) -> dict[str, Any]:
        return self.rows.slice(number, 1).to_pylist()[0]


def stamp(path: Path) -> Any:
    """Changes when a file does, or any file under a folder. LMDB's lock changes when it is only read."""
    files = list_files(path) if path.is_dir() else {"": list_folder(path.parent)[0].get(path.name)}
    return str(path), {name: found for name, found in files.items() if name != "lock.mdb"}


def cached_table(recipe: Any, columns: Mapping[str, Any], make: Callable[[], Iterator[dict[str, Any]]]) -> Table:
    """`recipe` has everything that the rows depend on."""
    folder, schema = local_cache() / "tables" / digest(_VERSION, list(columns), recipe), pa.schema(columns)
    with claimed(folder):
        if not folder.exists():
            with staged(folder, exclusive=True) as draft:
                draft.mkdir()
                rows, content = make(), hashlib.sha256()
                with pa.ipc.new_file(str(draft / "rows.arrow"), schema) as file:
                    while some := list(itertools.islice(rows, _ROWS_AT_ONCE)):
                        content.update(json.dumps(some).encode())
                        file.write(pa.RecordBatch.from_pylist(some, schema))
                (draft / "fingerprint").write_text(content.hexdigest()[:24])
    table = pa.ipc.open_file(pa.memory_map(str(folder / "rows.arrow"))).read_all()
    return Table(table, (folder / "fingerprint").read_text())
