"""The world model's training step and sampler against diffusers' WanTransformer3DModel, and its VAE against theirs.

Each contender runs in a process of its own, on random weights. The peer has no conditions but text and keeps no
average. Its figure is that of its fastest dtype.
"""

import argparse
import json

import numpy as np

from benchmarks.timing import emit, in_fresh_process, seconds

DTYPES, REPEATS, VAE = ("float32", "bfloat16"), 5, "stabilityai/sd-vae-ft-mse"
_WIDE = {"width": 1536, "heads": 12, "mlp_width": 8960, "time_width": 256, "layers": 2, "context": 64, "change": 0}
# world/small, and two of the 1.3B model's layers on longer videos.
SIZES = {
    "small": {},
    "wide": {f"model.{key}": value for key, value in _WIDE.items()} | {"batch_size": 2, "image_size": 128, "future": 7},
}
_TEXT_WIDTH = 512


def model_of(size, dtype):
    from robointer_jax.world.model import WorldModel
    from robointer_jax.world.training import settings_of
    from visuomotor import load_config
    from visuomotor.backbones.vae_import import known_shape

    config = settings_of(load_config("world/small", SIZES[size] | {"dtype": dtype}))
    return WorldModel(config, known_shape(VAE), _TEXT_WIDTH, 7)


def ours(size, dtype):
    from benchmarks.accelerator import peak_flops, time_world

    before = peak_flops()
    found, peak = time_world(model_of(size, dtype), before, REPEATS), max(before, peak_flops())  # It may have been low.
    return {work: one | {"share_of_peak": one["share_of_peak"] * before / peak} for work, one in found.items()}


def peer(size, dtype):
    """Its weights are in `dtype` too, which is faster than autocast and less exact than ours."""
    import diffusers
    import torch

    model, kind = model_of(size, dtype), getattr(torch, dtype)
    shape, config, side = model.shape, model.config, model.config.image_size // model.vae.side
    heads = shape.heads, shape.width // shape.heads
    sizes = shape.channels, shape.channels, shape.text_width, shape.time_width, shape.mlp_width, shape.layers
    network = diffusers.WanTransformer3DModel((1, 2, 2), *heads, *sizes).to(kind)
    optimizer, rows, past = torch.optim.AdamW(network.parameters(), 1e-5, fused=True), config.batch_size, config.history
    history, clean = (torch.randn(rows, shape.channels, n, side, side, dtype=kind) for n in (past, config.future))
    context = max(config.model.context, config.text.tokens + config.future)
    text = torch.randn(rows, context, shape.text_width, dtype=kind)

    def velocity(noisy, times):
        return network(torch.cat([history, noisy], 2), 1000 * times, text).sample[:, :, past:]

    def step():
        times, target = torch.rand(rows, dtype=kind), torch.randn_like(clean) - clean
        optimizer.zero_grad()
        (velocity(clean + times.view(-1, 1, 1, 1, 1) * target, times) - target).square().mean().backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()

    @torch.inference_mode()
    def sample():
        x, steps = torch.randn_like(clean), config.sampling.steps
        for number in range(steps):
            x = x - velocity(x, torch.full((rows,), 1 - number / steps)) / steps

    return {name: {"seconds": seconds(work, REPEATS, min)} for name, work in (("train", step), ("sample", sample))}


def clips():
    return np.random.default_rng(0).integers(0, 256, (4, 1, 96, 96, 3), np.uint8)


def our_vae(_, dtype):
    from visuomotor.backbones.codec import Codec
    from visuomotor.backbones.vae_import import find_vae

    latents = (codec := Codec(find_vae(VAE), dtype)).encode(frames := clips())
    works = {"encode": lambda: codec.encode(frames), "decode": lambda: codec.decode(latents)}
    return {name: {"seconds": seconds(work, 3, min)} for name, work in works.items()}


def peer_vae(_, dtype):
    import diffusers
    import torch

    vae = diffusers.AutoencoderKL.from_pretrained(VAE).to(getattr(torch, dtype), memory_format=torch.channels_last)
    frames = torch.tensor(clips()[:, 0] / 127.5 - 1).permute(0, 3, 1, 2).to(vae.dtype)
    with torch.inference_mode():
        latents = vae.encode(frames).latent_dist.mode()
        works = {"encode": lambda: vae.encode(frames), "decode": lambda: vae.decode(latents)}
        return {name: {"seconds": seconds(work, 3, min)} for name, work in works.items()}


def compared(size, contenders):
    """A dtype that this CPU can only emulate is tried at the small size, and no further."""
    from visuomotor.nn.precision import resolve_dtype

    dtypes = DTYPES if size == "small" or resolve_dtype("auto") == "bfloat16" else DTYPES[:1]
    own, theirs = ([in_fresh_process("benchmarks.world", who, size, x) for x in dtypes] for who in contenders)
    found = {}
    for work in theirs[0]:
        best, other = (min((run[work] for run in runs), key=lambda one: one["seconds"]) for runs in (own, theirs))
        found[work] = best | {"peer_seconds": other["seconds"], "ratio": other["seconds"] / best["seconds"]}
    return found


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("contender", nargs="*", help="one of them alone, with a size and a dtype")
    if contender := parser.parse_args().contender:
        from visuomotor.workers import keep_freed_memory

        keep_freed_memory()
        contenders = {one.__name__: one for one in (ours, peer, our_vae, peer_vae)}
        print(json.dumps(contenders[contender[0]](*contender[1:])))
    else:
        found = {size: compared(size, ("ours", "peer")) for size in SIZES}
        ratio = min(one["ratio"] for works in found.values() for one in works.values())
        emit(found | {"vae": compared("vae", ("our_vae", "peer_vae")), "ratio": ratio})
