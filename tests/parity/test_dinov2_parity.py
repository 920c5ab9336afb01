"""DINOv2 against transformers."""

import jax
import numpy as np
import pytest
import torch
import transformers

from tests.helpers import IMAGENET_MEAN, IMAGENET_STD, SHARED, needs_shared, relative_error
from visuomotor import open_dataset
from visuomotor.backbones.dinov2_import import load_dinov2
from visuomotor.backbones.extractor import FeatureExtractor
from visuomotor.backbones.tower import VisionTower, bicubic_weights
from visuomotor.data.clips import ClipSource, read_clips
from visuomotor.data.sampling import ClipPool


def theirs(model, pixels):
    with torch.inference_mode():
        return model(torch.tensor(pixels).permute(0, 3, 1, 2)).last_hidden_state


def check(name, sizes):
    reference = transformers.AutoModel.from_pretrained(name, dtype=torch.float32).eval()
    shape, params = load_dinov2(name)
    for height, width in sizes:
        pixels = np.random.default_rng(0).normal(size=(2, height, width, 3)).astype(np.float32)
        error = relative_error(VisionTower(shape).apply({"params": params}, pixels), theirs(reference, pixels).numpy())
        print(f"{name} at {height}x{width}: {error:.1e}")
        assert error < 1e-4


@pytest.mark.parametrize(
    "name", ["facebook/dinov2-small", "facebook/dinov2-with-registers-small", "facebook/dinov2-with-registers-base"]
)
def test_published_weights(name):
    check(name, [(224, 224), (112, 112), (100, 175)])


@pytest.mark.parametrize("kind", ["Dinov2", "Dinov2WithRegisters"])
@pytest.mark.parametrize("gated", [False, True], ids=["gelu", "swiglu-of-the-giant"])
@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
def test_random_models_saved_in_shards(tmp_path, kind, gated, stored):
    torch.manual_seed(0)
    config = getattr(transformers, f"{kind}Config")(
        hidden_size=40, num_hidden_layers=2, num_attention_heads=4, image_size=70, patch_size=14, use_swiglu_ffn=gated
    )
    model = getattr(transformers, f"{kind}Model")(config)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.to(stored).save_pretrained(tmp_path, max_shard_size="50KB")
    check(str(tmp_path), [(70, 70), (14, 28), (126, 42), (140, 140)])


@pytest.mark.parametrize("antialias", [False, True])
@pytest.mark.parametrize("target", [1, 8, 16, 37, 50])
def test_bicubic_weights(target, antialias):
    basis = torch.eye(37)[None, None]
    expected = torch.nn.functional.interpolate(basis, (target, 37), mode="bicubic", antialias=antialias)[0, 0]
    np.testing.assert_allclose(bicubic_weights(37, target, antialias), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("size", "dtype", "bound"), [(112, "float32", 5e-4), (98, "float32", 5e-4), (112, "bfloat16", 3e-2)]
)
def test_pooled_features(size, dtype, bound):
    name = "facebook/dinov2-with-registers-small"
    frames = np.random.default_rng(0).integers(0, 256, (3, size, size, 3), dtype=np.uint8)
    pixels = ((frames / 255 - IMAGENET_MEAN) / IMAGENET_STD).astype(np.float32)
    patches = theirs(transformers.AutoModel.from_pretrained(name).eval(), pixels)[:, 5:]
    grid = patches.mT.reshape(3, -1, size // 14, size // 14)
    expected = torch.nn.functional.adaptive_avg_pool2d(grid, 4).flatten(2).mT.numpy()
    # The bound for float32 is the rounding of the float16 in which features are kept.
    assert relative_error(FeatureExtractor(*load_dinov2(name), size, 4, dtype)(frames), expected) < bound


@needs_shared
@pytest.mark.parametrize("backend", ["cpu", "gpu"])
def test_bfloat16_keeps_the_increments_of_real_clips(monkeypatch, backend):
    """Differences of features lose more to rounding than features do, and they are what TERRA trains on."""
    source = ClipSource(open_dataset(SHARED / "rlds" / "cr5_banana"))
    clips = read_clips([source], ClipPool(0, source, np.arange(30)).spread(8), 112)
    model = load_dinov2("facebook/dinov2-small")
    exact, rounded = (FeatureExtractor(*model, 112, 4, dtype) for dtype in ("float32", "bfloat16"))
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    error = relative_error(*(np.diff(extract(clips).astype(float), axis=1) for extract in (rounded, exact)))
    print(f"increments in bfloat16 as on a {backend}: {error:.3f}")
    assert error < 0.1
