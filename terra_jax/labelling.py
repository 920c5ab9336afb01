"""Latent actions for every step of a dataset."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Int

from terra_jax.inference import LatentActionTokenizer, load
from visuomotor import cluster, hosts
from visuomotor.backbones.features import clean_features, feature_column
from visuomotor.config import DataConfig, DataOnly, SourceChoices, SourceConfig
from visuomotor.data import labels
from visuomotor.data.columns import Column, Parts
from visuomotor.data.sources import Paths, find_candidates
from visuomotor.errors import UserError
from visuomotor.progress import progress
from visuomotor.settings import stated, unflatten, validate
from visuomotor.storage import PathLike, any_path

_FEWEST_TO_JUDGE = 100  # Steps, before the same codes for all of them count as a collapse.


def label(
    name: PathLike, data: Paths, output: PathLike | None = None, overrides: Mapping[str, Any] | None = None
) -> list[Path]:
    """Labels each dataset into a column and a parquet file, and returns the files. Called again, it resumes.

    Args:
        name: A run folder, or an exported tokenizer's folder or hub name.
        data: Datasets, or root folders of them.
        output: The files' folder. By default `labels` in the run folder, or else in the current one.
        overrides: `data.*` settings by dotted key, such as `data.stride`.
    """
    run = any_path(name) if (any_path(name) / "run.json").exists() else None
    folder = any_path(output or (run / "labels" if run else "labels"))
    with cluster.together(run or folder):  # A pod's cache lies beside its run.
        tokenizer = load(name)
        config = _data_config(tokenizer, data, overrides or {})
        jobs = [
            (folder / f"{parts.source.dataset.name}.parquet", label_column(tokenizer, parts))
            for parts in labels.parts_to_label(data, config, tokenizer.frames, tokenizer.sources)
        ]
        for path, column in jobs:
            labels.require_writable(path, column)
        for path, column in jobs:
            build_labels(tokenizer, column)
            hosts.first(functools.partial(_write, tokenizer, column, path))
        return [path for path, _ in jobs]


def _data_config(tokenizer: LatentActionTokenizer, data: Paths, overrides: Mapping[str, Any]) -> DataConfig:
    """The gap and the camera are those of training, as is all that it set for a dataset of the same name."""
    trained = tokenizer.config.data
    kept = {f"data.{key}": getattr(trained, key) for key in ("stride", "camera", "skip_damaged")}
    kept |= {} if "data.stride" in overrides else {"data.stride_seconds": trained.stride_seconds}
    for candidate in find_candidates(data, trained):
        own = stated(trained, SourceChoices) if (name := candidate.found.name) in tokenizer.sources else {}
        own |= stated(candidate.look_up(trained.sources, SourceConfig()))
        kept |= {f"data.sources.{name}.{key}": value for key, value in own.items() if f"data.{key}" not in overrides}
    return validate(DataOnly, unflatten(kept | dict(overrides))).data


def label_column(tokenizer: LatentActionTokenizer, parts: Parts) -> Column:
    """Codes if the tokenizer has them, and otherwise latents."""
    features = feature_column(parts, tokenizer.extractor, tokenizer.backbone_fingerprint)
    recipe = {"features": features.recipe, "tokenizer": tokenizer.fingerprint, "gap": parts.source.span}
    return Column(parts, recipe, tokenizer.label_shape, "int32" if tokenizer.codebook_size else "float32")


def built_labels(tokenizer: LatentActionTokenizer, parts: Parts) -> Column:
    build_labels(tokenizer, column := label_column(tokenizer, parts))
    return column


def build_labels(tokenizer: LatentActionTokenizer, column: Column) -> None:
    """Each frame goes through the backbone once, or not at all if a feature column has it."""
    parts, extractor = column.parts, tokenizer.extractor
    stride = tokenizer.strides.get(parts.source.dataset.name, tokenizer.config.data.stride)
    layouts = parts, Parts(dataclasses.replace(parts.source, stride=stride), parts.episodes)
    known = [feature_column(layout, extractor, tokenizer.backbone_fingerprint) for layout in layouts]
    features = clean_features(min(known, key=lambda one: len(one.missing_parts())), extractor)

    def compute(episodes: Int[np.ndarray, " episodes"]) -> Iterator[np.ndarray]:
        for clips in labels.clips_at_each_step(parts.source, episodes, features(episodes)):
            yield getattr(tokenizer.weights.encode(clips), _kind(tokenizer))

    labels.build_together(column, compute, f"Labels of {parts.source.dataset.name}")


def _kind(tokenizer: LatentActionTokenizer) -> str:
    return "codes" if tokenizer.codebook_size else "latents"


def _write(tokenizer: LatentActionTokenizer, column: Column, path: Path) -> None:
    if tokenizer.codebook_size:
        _require_variety(column)
    about = {"system": tokenizer.config.system, "step": tokenizer.step, "codebook_size": tokenizer.codebook_size}
    with progress(f"Writing {path.name}", int(column.parts.steps.sum()), "steps") as advance:
        labels.write_parquet(path, column, _kind(tokenizer), about, advance)


def _require_variety(column: Column) -> None:
    seen, steps = set[tuple[int, ...]](), 0
    for part in range(len(column.parts.steps)):
        codes = np.concatenate(list(column.stream(part)))[labels.step_keys(column.parts, part)["valid"]]
        seen, steps = seen | set(map(tuple, codes.tolist())), steps + len(codes)
        if len(seen) > 1:
            return
    if steps >= _FEWEST_TO_JUDGE:
        raise UserError(
            f"The codebook has collapsed: all {steps:,} clips of {column.parts.source.dataset.name} get the codes "
            f"{list(seen.pop())}. Check that the camera shows motion, or train again with a lower learning rate or "
            "--config.codebook.method=fsq."
        )
