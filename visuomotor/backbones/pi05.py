"""pi0.5, in the layout that lerobot publishes: PaliGemma, and the action expert that attends to its keys."""

import dataclasses

import numpy as np
import PIL.Image

from visuomotor.backbones import vlm_parts as parts
from visuomotor.backbones import vlm_views as views
from visuomotor.backbones.hub import Params
from visuomotor.backbones.stored import UNUSED, Stored, derived
from visuomotor.backbones.vlm import EXPERT, EXPERT_ACTION, UNNAMED_IMAGE, VlmShape
from visuomotor.backbones.vlm_parts import Config, dense
from visuomotor.backbones.vlm_views import Prompting, Size, State
from visuomotor.data.images import Image

BASE = "lerobot/pi05_base"
SPECIAL_TOKENS = ("<bos>",)
_VLM, _EXPERT = "paligemma_with_expert.paligemma.model", "paligemma_with_expert.gemma_expert"
_BINS = np.linspace(-1, 1, 256, endpoint=False)
_ONLY = {"paligemma_variant": "gemma_2b", "action_expert_variant": "gemma_300m", "max_action_dim": EXPERT_ACTION}
# A config.json only names its sizes. Smaller ones are described under these keys, which are our own.
_SIZES: Config = {
    "vision_config": dict(zip(parts.SIZES, (1152, 4304, 27, 16), strict=False), patch_size=14),
    "text_config": dict(zip(parts.SIZES, (2048, 16_384, 18, 8, 1), strict=True), head_dim=256, vocab_size=257_152),
    "expert_width": 1024,
}
_RENAMES = {
    r"^model\.": "",
    r"^action_time_mlp": "time_mlp",
    r"\.vision_tower\.(?!vision_model\.)": ".vision_tower.vision_model.",
    r"\.paligemma\.lm_head\.": ".paligemma.model.language_model.embed_tokens.",  # They are tied, and either is saved.
}


def _shape(config: Config) -> VlmShape:
    parts.require_settings(config, _ONLY)
    config = _SIZES | config
    decoder = parts.decoder_shape({"hidden_act": "gelu_pytorch_tanh"} | config["text_config"], "gemma")
    tower = dataclasses.replace(parts.siglip_shape(config["vision_config"]), resampling="bicubic")
    own = {"word_scale": decoder["width"] ** 0.5, "expert_width": config["expert_width"]}
    return VlmShape(tower, 1, UNNAMED_IMAGE, **decoder, **own, tied=True, causal=False)


def _gemma_norm(name: str, width: int) -> Params:
    return {"scale": derived(lambda offset: 1 + offset, Stored.take(f"{name}.weight", width))}


def _adaptive_norm(name: str, width: int) -> Params:
    return dense(f"{name}.dense", width, 3 * width)


def _layout(shape: VlmShape) -> Params:
    width = shape.expert_width
    expert = dataclasses.replace(shape, width=width, block=dataclasses.replace(shape.block, mlp_width=4 * width))
    return {
        "tower": parts.siglip_layout(shape.tower, f"{_VLM}.vision_tower.vision_model"),
        "connector": dense(f"{_VLM}.multi_modal_projector.linear", shape.tower.width, shape.width),
        **parts.decoder_layout(shape, f"{_VLM}.language_model", "", _gemma_norm),
        EXPERT: {
            "expert": parts.layers_layout(expert, f"{_EXPERT}.model", _adaptive_norm),
            **{f"time_{end}": dense(f"time_mlp_{end}", width, width) for end in ("in", "out")},
            "actions_in": dense("action_in_proj", EXPERT_ACTION, width),
            "actions_out": dense("action_out_proj", width, EXPERT_ACTION),
        },
        UNUSED: Stored.take(f"{_EXPERT}.lm_head.weight", shape.vocabulary, width),
    }


def question(instruction: str, state: State) -> list[str]:
    """The state is written as numbers of bins, with -1 for a value below them all."""
    task = instruction.strip().replace("_", " ").replace("\n", " ")
    if not len(state):
        return [task, "\n"]
    return [f"Task: {task}, State: {' '.join(map(str, np.digitize(state, _BINS) - 1))};\nAction: "]


def letterboxed(image: Image, size: Size) -> Image:
    """As openpi's clients send frames: bilinear, in their own proportions, and centred on black."""
    ratio = max(image.shape[0] / size[0], image.shape[1] / size[1])
    height, width = (max(int(side / ratio), 1) for side in image.shape[:2])
    return views.centred(views.resize(image, (height, width), PIL.Image.Resampling.BILINEAR), size, 0)


RANDOM = {
    "pi05": {
        "type": "pi05",
        "vision_config": dict(zip(parts.SIZES, (16, 24, 2, 2), strict=False), patch_size=14),
        "text_config": dict(zip(parts.SIZES, (32, 48, 2, 8, 1), strict=True), head_dim=8, vocab_size=257),
        "expert_width": 16,
    }
}
_PROMPTING = Prompting("", None, SPECIAL_TOKENS[0], question, "", letterboxed, "letterbox", ranged=True)
FAMILY = parts.Family(
    "pi0.5",
    ("pi05",),
    {BASE: {"type": "pi05"}},
    _shape,
    _layout,
    _RENAMES,
    prompting=lambda _: _PROMPTING,
    tokenizer="google/paligemma-3b-pt-224",
)
