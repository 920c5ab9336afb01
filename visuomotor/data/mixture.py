"""How often each source of a run is drawn."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int

from visuomotor.config import DataConfig
from visuomotor.data.clips import ClipSource
from visuomotor.data.splits import Split
from visuomotor.report.table import Table

SMALLEST_BLOCK, LARGEST_BLOCK = 2**10, 2**20
_FEWEST_DRAWS = 16  # So that rounding moves no share by more than a few percent of itself.


def source_shares(
    sources: Sequence[ClipSource], splits: Sequence[Split], config: DataConfig
) -> Float[np.ndarray, " sources"]:
    """Published weights multiply frames. Without any weights, every clip is equally likely."""
    is_weighted = bool(config.mixture or config.weights)
    sizes = [
        (source.windows.lengths if is_weighted else source.clip_counts)[split.train].sum() if config.balance else 1
        for source, split in zip(sources, splits, strict=True)
    ]
    weights = np.array([source.weight for source in sources])
    masses = weights / weights.max() * sizes
    return masses / masses.sum()


def block_counts(shares: Float[np.ndarray, " sources"]) -> Int[np.ndarray, " sources"]:
    """Each source's draws in a block, which doubles until the rarest has enough. Each has at least one."""
    block = SMALLEST_BLOCK
    while block < LARGEST_BLOCK and shares.min() * block < _FEWEST_DRAWS:
        block *= 2
    return np.maximum(np.diff(np.round(np.cumsum(shares) * block).astype(int), prepend=0), 1)


def mixture_table(sources: Sequence[ClipSource], splits: Sequence[Split], counts: Sequence[int]) -> Table:
    """Episodes, frames and clips are those that train."""
    body = [
        [
            source.dataset.name,
            source.dataset.record.like or source.dataset.format,
            source.dataset.camera,
            *(f"{number:,}" for number in (source.stride, len(held_out), len(train))),
            *(f"{sizes[train].sum():,}" for sizes in (source.windows.lengths, source.clip_counts)),
            f"{source.weight:g}",
            f"{count / sum(counts):.2%}",
        ]
        for source, (train, held_out), count in zip(sources, splits, counts, strict=True)
    ]
    return Table(
        ["source", "read as", "camera", "stride", "held out", "episodes", "frames", "clips", "weight", "share"], body
    )
