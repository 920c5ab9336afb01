"""Pooled DINOv2-small features from uint8 frames, against transformers at its fastest dtype and batch size."""

import argparse
import functools
from typing import Any

import numpy as np

import visuomotor
from benchmarks.timing import default_data, emit, in_fresh_process, seconds
from visuomotor.data import images

MODEL = "facebook/dinov2-small"
FRAMES = {112: 128, 224: 32}


def ours(frames: np.ndarray) -> dict[str, Any]:
    import jax

    from benchmarks.accelerator import peak_flops
    from visuomotor.backbones.dinov2_import import load_dinov2
    from visuomotor.backbones.extractor import FeatureExtractor
    from visuomotor.backbones.tower import VisionTower
    from visuomotor.train import costs

    shape, params = load_dinov2(MODEL)
    extractor = FeatureExtractor(shape, params, frames.shape[1], grid=4)
    rate = len(frames) / seconds(lambda: extractor(frames), 5)
    flops = costs.product_flops(
        costs.needed(jax.make_jaxpr(VisionTower(shape).apply)({"params": params}, np.float32(frames[:1])))
    )
    return {"images_per_second": rate, "dtype": extractor.dtype, "images_per_second_at_peak": peak_flops() / flops}


def native_dtypes() -> list[Any]:
    """PyTorch's, without those that this processor emulates, which would take hours."""
    import torch

    def product_seconds(dtype: Any) -> float:
        x = torch.ones(512, 512, dtype=dtype)
        return seconds(lambda: torch.nn.functional.linear(x, x), 3)

    dtypes = torch.float32, torch.bfloat16, torch.float16
    return [dtype for dtype in dtypes if product_seconds(dtype) < 2 * product_seconds(torch.float32)]


def peer(frames: np.ndarray) -> dict[str, Any]:
    import torch
    import transformers

    mean, std = (torch.tensor(values)[:, None, None] for values in ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)))

    @torch.inference_mode()
    def extract(model: Any, batch_size: int) -> None:
        for batch in torch.from_numpy(frames).split(batch_size):
            pixels = ((batch.permute(0, 3, 1, 2) / 255 - mean) / std).to(model.dtype)
            patches = model(pixels).last_hidden_state[:, 1:].mT.unflatten(2, (frames.shape[1] // 14, -1))
            torch.nn.functional.adaptive_avg_pool2d(patches, 4).half().numpy()

    rates = {}
    for dtype in native_dtypes():
        model = transformers.AutoModel.from_pretrained(MODEL, dtype=dtype, attn_implementation="sdpa").eval()
        for size in (2, 4, 8, 16):
            rates[str(dtype), size] = len(frames) / seconds(functools.partial(extract, model, size), 3)
    best = max(rates, key=rates.__getitem__)
    return {"images_per_second": rates[best], "dtype": best[0], "batch_size": best[1]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data")
    parser.add_argument("--only", nargs=2, metavar=("CONTENDER", "SIZE"))
    arguments = parser.parse_args()
    data = arguments.data or default_data()
    if arguments.only:
        dataset, size = visuomotor.open_dataset(data), int(arguments.only[1])
        frames = dataset[0].frames(dataset.camera, np.arange(FRAMES[size]) % len(dataset[0]))
        emit(
            {"ours": ours, "peer": peer}[arguments.only[0]](np.stack([images.resize(frame, size) for frame in frames]))
        )
        return
    results = {}
    for size in FRAMES:
        pair = {who: in_fresh_process(__spec__.name, "--data", data, "--only", who, size) for who in ("peer", "ours")}
        results[f"{size}px"] = pair | {"ratio": pair["ours"]["images_per_second"] / pair["peer"]["images_per_second"]}
    emit(results | {"ratio": min(result["ratio"] for result in results.values())})


if __name__ == "__main__":
    main()
