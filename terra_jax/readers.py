"""Frozen linear readers: ridge regression, with its weight chosen on episodes that it was not fitted on."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import scipy.linalg
from jaxtyping import Float, Int

RIDGE_WEIGHTS = (0.1, 1.0, 10.0, 100.0, 1e3, 1e4)
SCORING_FOLDS = 3  # Two thirds of the episodes fit a reader and one third scores it; each third takes its turn.
TUNING_FOLDS = 5  # A fifth of the fitting episodes chooses the ridge weight; each fifth takes its turn.
READER_DIM = 256

Matrix = Float[np.ndarray, "rows columns"]
Targets = Mapping[str, Matrix]


class Linear(NamedTuple):
    weights: Float[np.ndarray, "inputs outputs"]
    bias: Float[np.ndarray, " outputs"]

    def __call__(self, inputs: Float[np.ndarray, "rows ..."]) -> Matrix:
        return inputs.reshape(len(inputs), -1) @ self.weights + self.bias


def _left_singular(centred: Matrix, most: int | None = None) -> tuple[Matrix, Float[np.ndarray, " rank"]]:
    """Left singular vectors and squared singular values, through the smaller Gram matrix."""
    is_wide = centred.shape[1] > len(centred)
    squares, vectors = scipy.linalg.eigh(centred @ centred.T if is_wide else centred.T @ centred, driver="evd")
    kept = np.flatnonzero(squares > squares[-1] * 10 * np.finfo(centred.dtype).eps * len(squares) ** 0.5)[::-1][:most]
    squares, vectors = squares[kept], vectors[:, kept]
    return (vectors if is_wide else centred @ vectors / np.sqrt(squares)), squares


def fit_pca(inputs: Float[np.ndarray, "rows ..."], components: int = READER_DIM) -> Linear:
    flat = inputs.reshape(len(inputs), -1).astype(np.float32)
    mean = flat.mean(0)
    flat -= mean
    left, squares = _left_singular(flat, components)
    axes = flat.T @ (left / np.sqrt(squares))
    return Linear(axes, -mean @ axes)


def reader_scale(inputs: Float[np.ndarray, "rows ..."]) -> float:
    """The factor that gives any representation the same total variance, so that one grid of weights suits all."""
    variance = float(inputs.reshape(len(inputs), -1).var(0).sum())
    return (READER_DIM / variance) ** 0.5 if variance > 0 else 1.0


def assign_folds(episodes: Int[np.ndarray, " rows"], folds: int) -> Int[np.ndarray, " rows"]:
    """Deals whole episodes into folds."""
    return np.unique(episodes, return_inverse=True)[1] % folds


def fit_ridge(inputs: Matrix, targets: Targets, episodes: Int[np.ndarray, " rows"]) -> dict[str, Linear]:
    """A reader for each target, from one decomposition of the inputs."""
    mean = inputs.mean(0, dtype=np.float64)
    centred = inputs - mean
    left, squares = _left_singular(centred)
    stacked = np.hstack(list(targets.values()))
    offsets = stacked - stacked.mean(0)
    coordinates = left.T @ offsets

    # A fold's residuals under a fit without it follow exactly from the full fit: (I - H_ff)^-1 r_f.
    folds, errors = assign_folds(episodes, TUNING_FOLDS), np.zeros((len(RIDGE_WEIGHTS), stacked.shape[1]))
    for fold in np.unique(folds):
        rows = left[folds == fold]
        for number, weight in enumerate(RIDGE_WEIGHTS):
            shrunk = rows * (squares / (squares + weight))
            hat = shrunk @ rows.T + 1 / len(inputs)
            residuals = np.linalg.solve(np.eye(len(rows)) - hat, offsets[folds == fold] - shrunk @ coordinates)
            errors[number] += np.square(residuals).sum(0)

    edges = np.cumsum([target.shape[1] for target in targets.values()])[:-1]
    best = np.concatenate([np.full(e.shape[1], RIDGE_WEIGHTS[e.sum(1).argmin()]) for e in np.split(errors, edges, 1)])
    weights = centred.T @ (left @ (coordinates / (squares[:, None] + best)))
    parts = zip(targets, np.split(weights, edges, 1), np.split(stacked.mean(0) - mean @ weights, edges), strict=True)
    return {name: Linear(w.astype(inputs.dtype), bias) for name, w, bias in parts}


class Readers:
    """Readers of one representation. A clip is always read by the one that was fitted without its episode."""

    def __init__(self, inputs: Float[np.ndarray, "clips ..."], targets: Targets, episodes: Int[np.ndarray, " clips"]):
        self.targets, self._inputs = targets, inputs.reshape(len(inputs), -1)
        self._scale, self._folds = reader_scale(inputs), assign_folds(episodes, SCORING_FOLDS)
        self._fits = []
        for fold in range(SCORING_FOLDS):
            fit = self._folds != fold
            fitted = {name: target[fit] for name, target in targets.items()}
            self._fits.append(fit_ridge(self._inputs[fit] * self._scale, fitted, episodes[fit]))

    def predict(self, name: str, inputs: Float[np.ndarray, "rows ..."], clips: Int[np.ndarray, " rows"]) -> Matrix:
        """Target `name` from inputs that stand for the clips numbered in `clips`."""
        predictions = np.empty((len(inputs), self.targets[name].shape[1]))
        for fold, readers in enumerate(self._fits):
            if (rows := self._folds[clips] == fold).any():
                predictions[rows] = readers[name](inputs[rows] * self._scale)
        return predictions

    def predictions(self, name: str) -> Matrix:
        return self.predict(name, self._inputs, np.arange(len(self._inputs)))

    def scores(self) -> dict[str, float | None]:
        return {
            f"{name}_nmse": nmse(self.predictions(name), target, target.mean(0))
            for name, target in self.targets.items()
        }


def nmse(predictions: Matrix, targets: Matrix, mean: Float[np.ndarray, " columns"]) -> float | None:
    """Squared error over that of predicting the source's mean. None for a target that does not vary."""
    spread = np.square(targets - mean).sum()
    return float(np.square(targets - predictions).sum() / spread) if spread > 1e-12 else None
