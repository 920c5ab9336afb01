"""A checkpoint with the layout of UniVLA's, saved by PyTorch, against that layout's forward pass in PyTorch."""

import argparse
import collections

import numpy as np
import pytest
import torch
from torch.nn import functional

import terra_jax
from tests.helpers import IMAGENET_MEAN, IMAGENET_STD, moving_square, refusal, relative_error
from visuomotor.data.images import resize

CHANNELS, WIDTH, DIM, LAYERS = 128, 192, 8, 2


class Weights(collections.OrderedDict):
    """Draws each tensor when it is first used."""

    def get(self, name, *shape):
        gain = len(shape) == 1 and not name.endswith("bias")
        return self.setdefault(name, gain + torch.randn(shape) * (0.1 if len(shape) == 1 else shape[-1] ** -0.5))

    def linear(self, name, x, size, bias=True):
        return functional.linear(
            x, self.get(f"{name}.weight", size, x.shape[-1]), self.get(f"{name}.bias", size) if bias else None
        )

    def norm(self, name, x, epsilon=1e-5):
        size = x.shape[-1]
        return functional.layer_norm(
            x, [size], self.get(f"{name}.weight", size), self.get(f"{name}.bias", size), epsilon
        )


def attend(q, k, v, causal=False):
    heads = (x.unflatten(-1, (-1, 64)).transpose(-2, -3) for x in (q, k, v))
    return functional.scaled_dot_product_attention(*heads, is_causal=causal).transpose(-2, -3).flatten(-2)


def dino(w, pixels, name="dino_encoder"):
    kernel = w.get(f"{name}.patch_embed.proj.weight", CHANNELS, 3, 14, 14)
    bias = w.get(f"{name}.patch_embed.proj.bias", CHANNELS)
    x = functional.conv2d(pixels, kernel, bias, 14).flatten(2).mT
    first, registers = (
        w.get(f"{name}.{part}", 1, n, CHANNELS).expand(len(x), -1, -1)
        for part, n in [("cls_token", 1), ("register_tokens", 4)]
    )
    x = torch.cat([first, x], 1) + w.get(f"{name}.pos_embed", 1, 257, CHANNELS)
    x, block = torch.cat([x[:, :1], registers, x[:, 1:]], 1), f"{name}.blocks.0"
    w.get(f"{name}.mask_token", 1, CHANNELS)
    y = attend(*w.linear(f"{block}.attn.qkv", w.norm(f"{block}.norm1", x, 1e-6), 3 * CHANNELS).chunk(3, -1))
    x = x + w.get(f"{block}.ls1.gamma", CHANNELS) * w.linear(f"{block}.attn.proj", y, CHANNELS)
    y = functional.gelu(w.linear(f"{block}.mlp.fc1", w.norm(f"{block}.norm2", x, 1e-6), 4 * CHANNELS))
    x = x + w.get(f"{block}.ls2.gamma", CHANNELS) * w.linear(f"{block}.mlp.fc2", y, CHANNELS)
    return w.norm(f"{name}.norm", x, 1e-6)[:, 5:]


def tower(w, name, x):
    def attention(name, y, causal=False):
        return w.linear(
            f"{name}.to_out.0", attend(*(w.linear(f"{name}.to_{p}", y, WIDTH, False) for p in "qkv"), causal), WIDTH
        )

    x = w.norm(f"{name}.ffn.2", w.linear(f"{name}.ffn.1", w.norm(f"{name}.ffn.0", x), WIDTH))
    angles = torch.arange(x.shape[2])[:, None] * 1e-4 ** (torch.arange(0, WIDTH, 2) / WIDTH)
    x = x + torch.stack([angles.sin(), angles.cos()], -1).flatten(1)
    for block in (f"{name}.transformer_blocks.{n}" for n in range(LAYERS)):
        x = x + attention(f"{block}.spatial_attn", w.norm(f"{block}.norm1", x))
        if name == "encoder":
            x = x + attention(f"{block}.temporal_attn", w.norm(f"{block}.norm2", x).transpose(1, 2), True).transpose(
                1, 2
            )
        y = w.norm(f"{block}.norm{3 if name == 'encoder' else 2}", x)
        x = x + w.linear(f"{block}.ffn.3", functional.gelu(w.linear(f"{block}.ffn.0", y, 4 * WIDTH)), WIDTH)
    return x


def forward(w, clips):
    pixels = torch.tensor((clips / 255 - IMAGENET_MEAN) / IMAGENET_STD).float()
    patches = dino(w, pixels.flatten(0, 1).permute(0, 3, 1, 2)).unflatten(0, (-1, 2))
    queries = [
        w.get(f"action_latent{kind}", 1, 1, 4, CHANNELS).expand(len(clips), 2, -1, -1) for kind in ("_controllable", "")
    ]
    states, codes, tokens = tower(w, "encoder", torch.cat([*queries, patches], 2))[:, 1], [], []
    for kind, book, own in [("", "vq_action", states[:, :4]), ("_uncontrol", "vq", states[:, 4:8])]:
        vectors = w.linear(f"to_codebook{kind}", own, DIM)
        entries = w.setdefault(f"{book}.codebook.weight", vectors.flatten(0, 1)[:16] + 0.01 * torch.randn(16, DIM))
        codes.append(torch.cdist(vectors, entries, compute_mode="donot_use_mm_for_euclid_dist").argmin(-1))
        tokens.append(w.linear(f"action_up{kind}", entries[codes[-1]], WIDTH))
    decoded = tower(w, "decoder", torch.cat([*tokens, w.linear("patch_up", patches[:, 0], WIDTH)], 1)[:, None])
    return codes[0].numpy(), patches.numpy(), w.linear("decoder.out", decoded[:, 0, 8:], CHANNELS).numpy()


def save(path, weights, dtype=torch.float32):
    """As Lightning does, with a trainer's settings beside the weights."""
    tensors = collections.OrderedDict((f"lam.{name}", torch.nn.Parameter(x.to(dtype))) for name, x in weights.items())
    settings = {"optimizer": torch.optim.AdamW, "arguments": argparse.Namespace(seed=np.float64(1), folder=path)}
    torch.save({"epoch": 3, "state_dict": tensors, "hyper_parameters": settings, "moments": [torch.zeros(3) > 0]}, path)
    return path


@pytest.fixture(scope="module")
def case():
    torch.manual_seed(0)
    frames = [moving_square(seed)["observation"]["image"][[0, 12]] for seed in range(8)]
    weights, clips = Weights(), np.array([[resize(frame, 224) for frame in pair] for pair in frames])
    return weights, clips, forward(weights, clips)


def test_codes_and_predictions(case, tmp_path, monkeypatch):
    monkeypatch.setattr("visuomotor.nn.precision._cpu_has_bfloat16", lambda: False)  # The peer is float32.
    weights, clips, (codes, patches, predicted) = case
    tokenizer = terra_jax.load(
        terra_jax.import_univla(save(tmp_path / "lam-stage-2.ckpt", weights), tmp_path / "model")
    )
    assert relative_error(tokenizer.extractor(clips), patches) < 5e-4
    assert len(np.unique(codes)) == 16 and tokenizer.codes(clips).tolist() == codes.tolist()
    changes = tokenizer.weights.decode(patches[:, 0], tokenizer.weights.encode(patches).conditions)
    assert relative_error(patches[:, 0] + changes[:, 0], predicted) < 1e-4


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_narrow_dtypes(case, tmp_path, dtype):
    folder = terra_jax.import_univla(save(tmp_path / "a.ckpt", case[0], dtype), tmp_path / "model")
    expected = case[0]["vq_action.codebook.weight"].to(dtype).float()
    np.testing.assert_array_equal(terra_jax.load(folder).weights.variables["codebook"], expected)


def test_another_layout_is_refused_by_name(case, tmp_path, capsys):
    def message(weights):
        return refusal(capsys, ["import", "univla", save(tmp_path / "a.ckpt", weights), tmp_path / "model"])

    weights = {name: x for name, x in case[0].items() if name != "action_up.bias"}
    faults = message(weights | {"decoder.out.bias": torch.zeros(3), "proprio.weight": torch.zeros(3)})
    assert (
        "action_up.bias is missing; decoder.out.bias has the shape (3,), not (128,); proprio.weight is unexpected"
        in faults
    )
    assert "is UniVLA's stage 1" in message(weights | {"lang_proj.weight": torch.zeros(3)})
    assert not (tmp_path / "model").exists()
