"""Wan's transformer, both VAEs, umT5 and the image metrics, against diffusers, transformers, lpips and scikit-image."""

import sys
import types

import diffusers
import jax
import numpy as np
import pytest
import safetensors.torch
import skimage.metrics
import torch
import transformers

from robointer_jax.world import scores, stored, training
from robointer_jax.world.conditions import Given
from tests import helpers
from tests.helpers import relative_error
from visuomotor import load_config
from visuomotor.backbones import hub, lpips, vae_import
from visuomotor.backbones.codec import Codec
from visuomotor.backbones.text import TextEncoder
from visuomotor.backbones.vae import Vae
from visuomotor.backbones.vocabulary import write_byte_vocabulary
from visuomotor.data.distractor import load_film
from visuomotor.data.images import resize

WAN = {"width": 48, "layers": 2, "heads": 2, "mlp_width": 40, "time_width": 16, "context": 20}


def shaken(model):
    """Gains of 1 and biases of 0 would hide a weight that is left out."""
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.05 * torch.randn_like(weight)
    return model.eval()


@pytest.fixture(scope="module")
def pipeline(tmp_path_factory):
    """A small random Wan 2.1, laid out as the published ones are."""
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("wan")
    sizes = {"d_model": 24, "d_kv": 8, "d_ff": 32, "num_layers": 3, "num_heads": 2, "vocab_size": 256}
    parts = {
        "transformer": diffusers.WanTransformer3DModel((1, 2, 2), 2, 24, 16, 16, 24, 16, 40, 2),
        "vae": diffusers.AutoencoderKLWan(base_dim=8),
        "text_encoder": transformers.UMT5EncoderModel(transformers.UMT5Config(**sizes)),
    }
    for name, part in parts.items():
        shaken(part).save_pretrained(folder / name)
    write_byte_vocabulary(folder / "tokenizer")
    return types.SimpleNamespace(folder=folder, **parts)


def film(frames, size):
    return np.stack([resize(frame, size) for frame in load_film()[: 5 * frames : 5]])


def channels_first(x):
    return torch.tensor(np.moveaxis(np.asarray(x, np.float32), -1, 1))


def in_float32(folder, encoder):
    weights = vae_import.load_vae(folder, encoder, fast=True)
    return Vae(vae_import.read_shape(folder), lambda name, *_: weights[name])


@torch.inference_mode()
def test_a_run_starts_as_wan_whatever_its_new_inputs_are(pipeline, squares, tmp_path):
    name = str(pipeline.folder)
    own = {f"model.{key}": value for key, value in WAN.items()} | dict.fromkeys(("vae", "text.model"), name)
    own |= {"model.pretrained": name, "steps": 0, "batch_size": 2, "mesh.fsdp": 1, "dtype": "float32", "every": 8}
    own |= {"image_size": 16, "history": 1, "future": 2, "text.tokens": 6, "eval.clips": 0}
    own |= {"control.encoder": "vae"}
    training.train(load_config("world/1_3b", own), squares, tmp_path / "run")
    world, rng = stored.open_world(tmp_path / "run"), np.random.default_rng(0)

    latents, control = rng.normal(size=(2, 2, 5, 6, 4, 16)).astype(np.float32)
    text, times = rng.normal(size=(2, 6, 24)).astype(np.float32), np.float32([0.03, 0.9])
    padded = torch.tensor(np.pad(text, [(0, 0), (0, 14), (0, 0)]))
    expected = pipeline.transformer(channels_first(latents), torch.tensor(1000 * times), padded).sample
    for past in (0, 2):
        batch = {"history": latents[:, :past], "text": text, "control": control}
        batch |= {"actions": rng.normal(size=(2, 5 - past, 8)), "given": Given(*np.ones((4, 2), bool))}
        velocity = jax.jit(lambda w, b, x: world.model.velocity(w, world.model.embedded(w, b), x, times))
        actual = velocity(world.weights(), batch, latents[:, past:])
        assert relative_error(actual, np.moveaxis(expected.numpy(), 1, -1)[:, past:]) < 2e-5


def test_a_model_of_another_shape_is_refused(pipeline, squares, tmp_path, capsys):
    own = dict.fromkeys(("vae", "text__model", "model__pretrained"), pipeline.folder) | {"mesh__fsdp": 1}
    own |= {f"model__{key}": value for key, value in WAN.items()} | {"model__heads": 4}
    assert "heads: 2 there, 4 here" in helpers.refusal(
        capsys, helpers.train_arguments(squares, tmp_path, "world/1_3b", **own)
    )


@torch.inference_mode()
@pytest.mark.parametrize("frames", [1, 9])
def test_wans_vae(pipeline, frames):
    clips, config, folder = film(frames, 32)[None, :, :, :16], pipeline.vae.config, pipeline.folder / "vae"
    raw = pipeline.vae.encode(channels_first(clips / 127.5 - 1)).latent_dist.mode()
    latents = ((np.moveaxis(raw.numpy(), 1, -1) - config.latents_mean) / config.latents_std).astype(np.float32)
    assert relative_error(in_float32(folder, True).encode(clips), latents) < 1e-5
    expected = np.moveaxis(pipeline.vae.decode(raw).sample.numpy(), 1, -1)
    assert relative_error(in_float32(folder, False).decode(latents), expected) < 1e-4


@torch.inference_mode()
def test_stable_diffusions_vae_with_its_published_weights():
    name, frames = "stabilityai/sd-vae-ft-mse", film(2, 64)[:, :40]
    peer, codec = diffusers.AutoencoderKL.from_pretrained(name), Codec(vae_import.find_vae(name))
    raw = peer.encode(channels_first(frames / 127.5 - 1)).latent_dist.mode()
    latents = np.moveaxis(raw.numpy(), 1, -1)[None] * peer.config.scaling_factor
    assert relative_error(codec.encode(frames[None]), latents) < 5e-4  # They are kept in float16.
    expected = 127.5 * np.moveaxis(peer.decode(raw).sample.clip(-1, 1).numpy(), 1, -1) + 127.5
    assert np.abs(codec.decode(latents)[0] - expected).max() < 0.55


@torch.inference_mode()
def test_umt5(pipeline):
    encoder, texts = TextEncoder(pipeline.folder, 40, "float32"), ["open the drawer and put it down", "go"]
    states, mask = encoder(texts)
    ids = torch.tensor([encoder._vocabulary.encode(text).ids for text in texts])
    expected = pipeline.text_encoder(ids, torch.tensor(mask)).last_hidden_state.numpy()
    assert relative_error(states[mask], expected[mask]) < 5e-4


def test_psnr_and_ssim():
    first, second = film(2, 72)
    found = scores.clip_scores(first[None], second[None], np.zeros((1, 72, 72), bool), None)
    wang = {"gaussian_weights": True, "use_sample_covariance": False, "channel_axis": -1}
    assert found == pytest.approx(
        {
            "psnr": skimage.metrics.peak_signal_noise_ratio(first, second),
            "ssim": skimage.metrics.structural_similarity(first, second, **wang),
        }
    )


@torch.inference_mode()
def test_lpips(monkeypatch):
    """The package takes its trunk from torchvision's own server. timm's copy of those weights stands in."""
    trunk, layers, inputs = "timm/vgg16.tv_in1k", [], 3
    for widths in ([64] * 2, [128] * 2, [256] * 3, [512] * 3, [512] * 3):
        for width in widths:
            layers, inputs = [*layers, torch.nn.Conv2d(inputs, width, 3, padding=1), torch.nn.ReLU()], width
        layers.append(torch.nn.MaxPool2d(2))
    vgg = torch.nn.ModuleDict({"features": torch.nn.Sequential(*layers)})
    assert not vgg.load_state_dict(safetensors.torch.load_file(hub.find_model(trunk) / "model.safetensors"), False)[0]
    ours = lpips.Lpips(trunk, lpips.channel_weights())
    monkeypatch.setitem(
        sys.modules, "torchvision", types.SimpleNamespace(models=types.SimpleNamespace(vgg16=lambda **_: vgg))
    )
    import lpips as peer

    first, second = film(4, 72)[:, :48].reshape(2, 2, 48, 72, 3)
    expected = peer.LPIPS(net="vgg", verbose=False)(*(channels_first(x / 127.5 - 1) for x in (first, second)))
    np.testing.assert_allclose(ours(first, second, np.ones((2, 1, 48, 72), bool))[:, 0], expected.ravel(), rtol=1e-4)
