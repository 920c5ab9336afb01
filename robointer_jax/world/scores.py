"""PSNR, SSIM and LPIPS of predicted clips: of whole frames, and within the region that moves."""

import cv2
import numpy as np
from jaxtyping import Bool, Float, UInt8

from visuomotor.backbones.lpips import Lpips
from visuomotor.data.images import Image

Clip = UInt8[np.ndarray, "frames height width 3"]

METRICS = ("psnr", "moving_psnr", "ssim", "moving_ssim", "lpips", "moving_lpips")
_CHANGE = 20  # Of 255 in some channel, after a blur that takes out noise.
_MARGIN = 1 / 48  # Of the side.
_WINDOW, _SIGMA = 11, 1.5


def moving_region(present: Image, truth: Clip) -> Bool[np.ndarray, "frames height width"]:
    """Where each true frame differs from the present, with a margin. No prediction has a part in it."""
    side = 2 * max(round(_MARGIN * len(present)), 1) + 1
    changes = (np.abs(cv2.blur(frame.astype(np.float32) - present, (3, 3))).max(-1) > _CHANGE for frame in truth)
    return np.stack([cv2.dilate(change.view(np.uint8), np.ones((side, side), np.uint8)) > 0 for change in changes])


def ssim_map(first: Image, second: Image) -> Float[np.ndarray, "height width"]:
    """Wang et al. 2004, with their Gaussian window, averaged over the channels. NaN where the window does not fit."""
    x, y = first / 255.0, second / 255.0
    mean_x, mean_y, squares, product = (
        cv2.GaussianBlur(values, (_WINDOW, _WINDOW), _SIGMA) for values in (x, y, x * x + y * y, x * y)
    )
    cross, own = 2 * mean_x * mean_y, mean_x**2 + mean_y**2
    found = (cross + 0.01**2) * (2 * product - cross + 0.03**2) / ((own + 0.01**2) * (squares - own + 0.03**2))
    inner, edge = np.full(first.shape[:2], np.nan), _WINDOW // 2
    inner[edge:-edge, edge:-edge] = found.mean(-1)[edge:-edge, edge:-edge]
    return inner


def clip_scores(predicted: Clip, truth: Clip, moving: np.ndarray, lpips: Lpips | None) -> dict[str, float]:
    """Means over a clip's pixels. Those in the moving region are left out if it is empty."""
    regions, found = np.stack([np.ones_like(moving), moving], axis=1), {}
    errors = np.square((predicted.astype(np.float64) - truth) / 255).mean(-1)
    similarities = np.stack(list(map(ssim_map, predicted, truth)))
    distances = lpips(predicted, truth, regions) if lpips else None
    for number, prefix in enumerate(("", "moving_")):
        if not (region := regions[:, number]).any():
            continue
        found[f"{prefix}psnr"] = -10 * np.log10(max(errors[region].mean(), 1e-10))
        if (inner := region & ~np.isnan(similarities)).any():
            found[f"{prefix}ssim"] = similarities[inner].mean()
        if distances is not None and (seen := ~np.isnan(distances[:, number])).any():
            found[f"{prefix}lpips"] = np.average(distances[seen, number], weights=region.sum((1, 2))[seen])
    return {name: float(value) for name, value in found.items()}
