"""Opens a folder of RLDS shards, TFRecord or ArrayRecord, in place."""

import collections
import functools
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from visuomotor.data.dataset import Dataset, Shards
from visuomotor.data.discovery import Found
from visuomotor.data.index import Arrays
from visuomotor.data.indexing import Piece, Scanning, load_index
from visuomotor.errors import Damaged, NotDownloaded, UserError
from visuomotor.files import digest, read_json
from visuomotor.storage import Stamp, list_folder

_SHARD = re.compile(r".*-(?P<split>[^-]+)\.(?P<kind>tfrecord|array_record)(-(?P<number>\d+)(-of-(?P<total>\d+))?)?")
# Importing TFDS replaces Python's own `__import__` for a while, in every thread.
_SCANNER = "visuomotor.data.formats.rlds_scan"


def open_rlds(found: Found, skip_damaged: bool, workers: int) -> Dataset:
    folder, files = found.path, list_folder(found.path)[0]
    shards = _shards(folder, files)
    declared = _declared_lengths(folder / "dataset_info.json") if "dataset_info.json" in files else {}

    def piece(shard: re.Match[str]) -> Piece:
        lengths, number, stamp = declared.get(shard["split"], []), int(shard["number"] or 0), files[shard.string]
        expected = lengths[number] if number < len(lengths) else None
        scan = functools.partial(_scan, folder, shard.string, expected)
        return Piece([shard.string, stamp, expected], stamp.size, scan, expected or 0, _SCANNER)

    recipe = digest((folder / "features.json").read_bytes())
    index, *_ = load_index(folder, found.name, recipe, list(map(piece, shards)), skip_damaged, workers)
    names, splits = [shard.string for shard in shards], [shard["split"] for shard in shards]
    return Dataset(
        found.name, "rlds", found.root, folder, index, Shards(folder, names, splits), _absent(shards, declared)
    )


def _shards(folder: Path, files: Mapping[str, Stamp]) -> list[re.Match[str]]:
    """`train` first. TFDS can keep a dataset in both file formats; the one with more shards here is used."""
    matches = [match for name in files if (match := _SHARD.fullmatch(name))]
    if not matches:
        raise NotDownloaded(f"{folder} has a features.json but no shards named like NAME-SPLIT.tfrecord-00000.")
    kind = max(("tfrecord", "array_record"), key=[match["kind"] for match in matches].count)
    return sorted((match for match in matches if match["kind"] == kind), key=lambda match: match["split"] != "train")


def _scan(folder: Path, name: str, expected: int | None, scanning: Scanning) -> Iterator[Arrays | Damaged]:
    # Imported here so that an indexed dataset opens without TFDS.
    from visuomotor.data.formats import rlds_scan, rlds_schema

    count, schema = 0, rlds_schema.read_schema(folder / "features.json")
    for episode in rlds_scan.scan_shard(folder / name, schema, scanning.verify):
        count += 1
        yield episode
    if expected is None and not count:
        raise Damaged(f"{folder / name} is empty. Download or copy it again, or remove it.")
    if count < (expected or 0):
        raise Damaged(
            f"{folder / name} is truncated: it has {count} of the {expected} episodes that dataset_info.json "
            "declares. Download or copy this shard again."
        )


def _absent(shards: list[re.Match[str]], declared: Mapping[str, list[int]]) -> list[str]:
    """How much of each split has not been downloaded."""
    present = collections.defaultdict(set)
    for shard in shards:
        present[shard["split"]].add(int(shard["number"] or 0))
    totals = {shard["split"]: int(shard["total"] or 0) for shard in shards}
    totals |= {split: len(lengths) for split, lengths in declared.items() if lengths}
    notes = []
    for split, total in totals.items():
        if len(present[split]) < total:
            lengths = declared.get(split, [])
            lost = sum(count for number, count in enumerate(lengths) if number not in present[split])
            episodes = f": {lost:,} of its {sum(lengths):,} episodes are missing" if lengths else ""
            notes.append(
                f"Partial download: only {len(present[split]):,} of the {total:,} shards of split '{split}'{episodes}."
            )
    return notes


def _declared_lengths(path: Path) -> dict[str, list[int]]:
    splits = read_json(path).get("splits", [])
    try:
        return {split["name"]: [int(count) for count in split.get("shardLengths", [])] for split in splits}
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise UserError(f"The `splits` of {path} are not as TFDS writes them. Restore or remove the file.") from error
