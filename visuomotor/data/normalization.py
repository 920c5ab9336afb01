"""Action scaling from the exact quantiles of training episodes."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from visuomotor.data.dataset import Dataset
from visuomotor.errors import UserError

# Quantiles this much closer than the extremes mark a dimension that is nearly always at rest.
_SPARSE_RATIO = 0.01


class ActionRange(NamedTuple):
    """What maps to -1 and to 1 in each dimension."""

    low: list[float]
    high: list[float]

    def normalize(self, actions: Float[np.ndarray, "... dim"]) -> Float[np.ndarray, "... dim"]:
        """Clipped to [-1, 1]. A constant dimension becomes 0."""
        low, high = np.array(self.low), np.array(self.high)
        return np.clip((2 * actions - low - high) / np.where(high > low, high - low, np.inf), -1, 1)


def action_range(dataset: Dataset, train: Int[np.ndarray, " episodes"]) -> ActionRange:
    """The 1st and 99th percentiles, or the extremes in a sparse dimension. Refuses actions that are not finite."""
    actions = dataset.actions(slice(None))
    if len(bad := np.flatnonzero(~np.isfinite(actions).all(axis=1))):
        episode = np.searchsorted(dataset.first_steps, bad[0], side="right") - 1
        raise UserError(
            f"The action at step {bad[0] - dataset.first_steps[episode]} of episode {episode} in {dataset.path} is NaN "
            "or infinite. Repair or remove the episode, or choose other fields with --config.data.action."
        )
    actions = actions[np.repeat(np.isin(np.arange(len(dataset)), train), dataset.lengths)]
    quantiles: np.ndarray = np.quantile(actions, [0, 0.01, 0.99, 1], axis=0)
    least, low, high, most = quantiles
    if (least == most).all():
        raise UserError(
            f"The action of {dataset.name} never changes, so nothing can be scored against it. Choose other fields "
            "with --config.data.action."
        )
    is_sparse = high - low <= _SPARSE_RATIO * (most - least)
    return ActionRange(*np.where(is_sparse, quantiles[[0, 3]], quantiles[[1, 2]]).tolist())
