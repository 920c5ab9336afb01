"""Runs beside timm and lerobot: writes small random checkpoints with their own classes, and what those compute."""

import json
import sys
import types
from pathlib import Path
from unittest import mock

import lerobot
import numpy as np
import safetensors.torch
import timm
import torch
import transformers

# The model runs on Python 3.11, but these packages' __init__ files and this module, which it never calls, do not.
for package in ("policies", "policies.pi05", "policies.rtc"):
    sys.modules[f"lerobot.{package}"] = bare = types.ModuleType(f"lerobot.{package}")
    bare.__path__ = [str(Path(lerobot.__path__[0], *package.split(".")))]
sys.modules["lerobot.utils.io_utils"] = mock.Mock()

from lerobot.policies.pi05 import modeling_pi05  # noqa: E402

TOWERS = ("vit_large_patch14_reg4_dinov2", "vit_so400m_patch14_siglip_224")
SCALING = ([0.484375, 0.455078125, 0.40625], [0.228515625, 0.2236328125, 0.224609375]), ([0.5] * 3, [0.5] * 3)


def randomised(module):
    """Every weight, so that none that starts at zero or one hides a fault."""
    for name, weight in module.named_parameters():
        is_gain = weight.ndim == 1 and not name.endswith("bias")
        weight.normal_(0.5 * is_gain, 0.2 if weight.ndim == 1 else weight[0].numel() ** -0.5)
    return module.eval()


def prismatic(folder, config, given):
    """As Prismatic's own code saves a run, and as OpenVLA is published. Gives each layer's states."""
    towers, kind = [], config["text_config"]["model_type"]
    for name, sizes, (mean, std) in zip(TOWERS, config["timm_model_args"], SCALING, strict=True):
        own = folder / "run" / f"{name}.{'lvd142m' if 'dino' in name else 'webli'}"
        own.mkdir(parents=True)
        file = own / "model.safetensors"
        safetensors.torch.save_file(randomised(timm.create_model(name, num_classes=0, **sizes)).state_dict(), file)
        options = {"pretrained": True, "pretrained_cfg_overlay": {"file": str(file)}, "img_size": 224, **sizes}
        tower = timm.create_model(name, num_classes=0, **options).eval()
        pixels = ((given["frames"][0] / 255 - torch.tensor(mean)) / torch.tensor(std)).permute(0, 3, 1, 2)
        towers.append((tower, tower.get_intermediate_layers(pixels, n={len(tower.blocks) - 2})[0]))
    text = {key: value for key, value in config["text_config"].items() if key != "model_type"}
    decoder = randomised(transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **text)))
    seen, width = torch.cat([patches for _, patches in towers], -1), decoder.config.hidden_size
    sizes = seen.shape[-1], 4 * seen.shape[-1], width, width
    first, second, third = (torch.nn.Linear(*sizes[n : n + 2]) for n in range(3))
    projector = randomised(torch.nn.Sequential(first, torch.nn.GELU(), second, torch.nn.GELU(), third))

    (folder / "run" / "checkpoints").mkdir()
    trained = {
        "projector": projector.state_dict(prefix="projector."),
        "llm_backbone": decoder.state_dict(prefix="llm."),
    }
    torch.save({"model": trained}, folder / "run" / "checkpoints" / "step-000002-epoch-01-loss=0.5.pt")
    modules = {"vision_backbone.featurizer": towers[0][0], "vision_backbone.fused_featurizer": towers[1][0]}
    modules |= {"projector.fc1": first, "projector.fc2": second, "projector.fc3": third, "language_model": decoder}
    tensors = {f"{prefix}.{name}": x for prefix, module in modules.items() for name, x in module.state_dict().items()}
    safetensors.torch.save_file(
        {name.replace("gamma", "scale_factor"): x.clone() for name, x in tensors.items()}, folder / "model.safetensors"
    )

    words = decoder.get_input_embeddings()(given["ids"])
    inputs = torch.hstack([words[:, :1], projector(seen).reshape(1, -1, width), words[:, 1:]])
    return {
        "patches": seen,
        "states": torch.cat(decoder(inputs_embeds=inputs, output_hidden_states=True).hidden_states),
    }


def pi05(folder, config, given):
    """Saved as lerobot saves a policy. Gives the actions that it samples from the noise, and its errors in training."""
    text, whole = config["text_config"], modeling_pi05.PaliGemmaForConditionalGenerationWithPiGemma

    def gemma(variant):
        width = text["hidden_size"] if variant == "gemma_2b" else config["expert_width"]
        mlp = text["intermediate_size"] if variant == "gemma_2b" else 4 * width
        return modeling_pi05.GemmaConfig(width, text["num_hidden_layers"], mlp, 8, 1, text["head_dim"])

    def small(config, vision=config["vision_config"]):
        config.vision_config.update(vision | {"projection_dim": text["hidden_size"]})
        return whole(config=config)

    modeling_pi05.get_gemma_config, modeling_pi05.PaliGemmaForConditionalGenerationWithPiGemma = gemma, small
    horizon = given["noise"].shape[1]
    model = randomised(modeling_pi05.PI05Pytorch(modeling_pi05.PI05Config(chunk_size=horizon, n_action_steps=1)))
    safetensors.torch.save_model(torch.nn.ModuleDict({"model": model}), folder / "model.safetensors")
    images = list((given["frames"] / 127.5 - 1).permute(1, 0, 4, 2, 3))
    inputs = images, list(given["filmed"].T), given["ids"].clamp(0), given["ids"] >= 0
    return {
        "actions": model.sample_actions(*inputs, noise=given["noise"]),
        "errors": model(*inputs, given["actions"], noise=given["noise"], time=given["times"]),
    }


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    for folder in map(Path, sys.argv[1:]):
        torch.manual_seed(0)
        config = json.loads((folder / "config.json").read_text())
        given = {name: torch.from_numpy(x) for name, x in np.load(folder / "given.npz").items()}
        found = (pi05 if "type" in config else prismatic)(folder, config, given)
        np.savez(folder / "found.npz", **{name: x.numpy() for name, x in found.items()})
