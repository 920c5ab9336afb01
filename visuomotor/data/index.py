"""The sidecar index: what one pass over the shards found, memory-mapped from the cache.

Every array of a dataset is its shards' arrays end to end:

    id, length                  per episode: a hash of its content, and its steps
    frames/CAMERA               per step: where the encoded image lies in its shard, and its CRC-32C
    field/NAME                  per step: a small tensor
    text/NAME, text_size/NAME   each episode's first non-empty value as bytes, and how many they are
    shard                       per episode: which shard holds it
"""

from collections.abc import Callable, Sequence
from pathlib import Path

import filelock
import numpy as np

from visuomotor.files import cache_root, digest, read_json, staged, write_json
from visuomotor.progress import progress

VERSION = 1
FRAME = np.dtype([("offset", "<u8"), ("size", "<u4"), ("crc", "<u4")])

Arrays = dict[str, np.ndarray]


def load_index(shards: Sequence[Path], scan: Callable[[Path], Arrays], recipe: str, title: str) -> Arrays:
    """Scans the shards that are new or changed. `recipe` names everything else that `scan` depends on."""
    root = cache_root() / f"index-v{VERSION}"
    stamps = [shard.stat() for shard in shards]
    keys = [digest(recipe, str(shard), s.st_size, s.st_mtime_ns) for shard, s in zip(shards, stamps, strict=True)]
    folder = root / digest(keys)
    if not folder.exists():
        root.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(folder.with_suffix(".lock")):
            if not folder.exists():
                parts = [root / "shards" / f"{key}.npz" for key in keys]
                _scan_missing(shards, parts, scan, title)
                _merge(parts, folder)
    names = read_json(folder / "arrays.json")
    return {name: np.asarray(np.load(folder / file, mmap_mode="r")) for name, file in names.items()}


def _scan_missing(shards: Sequence[Path], parts: Sequence[Path], scan: Callable[[Path], Arrays], title: str) -> None:
    missing = [(shard, part) for shard, part in zip(shards, parts, strict=True) if not part.exists()]
    with progress(f"Indexing {title}", len(shards), "shards", done=len(shards) - len(missing)) as advance:
        for shard, part in missing:
            arrays = scan(shard)
            with staged(part) as draft, draft.open("wb") as stream:
                np.savez(stream, allow_pickle=False, **arrays)
            advance()


def _merge(parts: Sequence[Path], folder: Path) -> None:
    """Joins the shards' arrays, with one shard in memory at a time."""

    def read(number: int) -> Arrays:
        with np.load(parts[number]) as part:
            return dict(part) | {"shard": np.full(len(part["id"]), number, np.int32)} if part.files else {}

    shapes: dict[str, tuple[int, ...]] = {}
    for number in range(len(parts)):
        for name, array in read(number).items():
            shapes[name] = (shapes.get(name, (0,))[0] + len(array), *array.shape[1:])
    files = {name: f"{position}.npy" for position, name in enumerate(shapes)}

    with staged(folder, exclusive=True) as draft:
        draft.mkdir()
        for number in range(len(parts)):
            for name, array in read(number).items():
                with (draft / files[name]).open("ab") as stream:
                    if stream.tell() == 0:
                        header = np.lib.format.header_data_from_array_1_0(array) | {"shape": shapes[name]}
                        np.lib.format.write_array_header_1_0(stream, header)
                    stream.write(array.tobytes())
        write_json(draft / "arrays.json", files)
