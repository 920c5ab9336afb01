"""Qwen2.5-VL: a tower with windows and rotary positions that sees an image at its own size, and a Qwen2 decoder."""

import math

from visuomotor.backbones import vlm_parts as parts
from visuomotor.backbones import vlm_views as views
from visuomotor.backbones.hub import Params
from visuomotor.backbones.stored import Stored
from visuomotor.backbones.tower import TowerShape
from visuomotor.backbones.vlm import VlmShape
from visuomotor.backbones.vlm_parts import Config, dense, norm
from visuomotor.backbones.vlm_views import Size, View
from visuomotor.data.images import smart_size
from visuomotor.errors import UserError
from visuomotor.nn.transformer import BlockShape

IMAGE = "<|image_pad|>"
_FEWEST_TOKENS, _USUAL_TOKENS = 4, 1280
_VISION_DEFAULTS = {
    "depth": 32,
    "hidden_act": "silu",
    "intermediate_size": 3420,
    "num_heads": 16,
    "patch_size": 14,
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
    "window_size": 112,
    "fullatt_block_indexes": (7, 15, 23, 31),
}
_RENAMES = {r"^model\.visual\.": "visual.", r"^model\.language_model\.": "model."}


def _describe(text: tuple[int, ...], words: int, tied: bool) -> Config:
    rotary = {"rope_theta": 1e6, "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]}}
    own = {"model_type": "qwen2_5_vl", "vocab_size": words, "tie_word_embeddings": tied}
    more = {"vision_config": {"hidden_size": 1280}, "max_position_embeddings": 128_000}
    return dict(zip(parts.SIZES, text, strict=True)) | rotary | own | more


def _shape(config: Config) -> VlmShape:
    """The decoder's settings lie at the top of the published configs, and under `text_config` in later ones."""
    vision, text = _VISION_DEFAULTS | config["vision_config"], config | (config.get("text_config") or {})
    width, heads, merge = vision["hidden_size"], vision["num_heads"], vision["spatial_merge_size"]
    block = BlockShape(
        heads,
        vision["intermediate_size"],
        parts.ACTIVATIONS[vision["hidden_act"]],
        gated=True,
        rms_norm=True,
        rotary_base=float((vision.get("rope_parameters") or {}).get("rope_theta", 1e4)),
        rotary_sections=(width // heads // 4,) * 2,
        rotary_axial=True,
    )
    tower = TowerShape(
        width,
        vision["depth"],
        block,
        patch=vision["patch_size"],
        positions=0,
        class_token=False,
        mean=(0.48145466, 0.4578275, 0.40821073),
        std=(0.26862954, 0.26130258, 0.27577711),
        repeats=vision["temporal_patch_size"],
        window=vision["window_size"] // vision["patch_size"],
        whole_layers=tuple(vision["fullatt_block_indexes"]),
    )
    tied = bool(config.get("tie_word_embeddings") or text.get("tie_word_embeddings"))
    decoder = parts.decoder_shape({"rope_theta": 1e6, "mrope_section": (16, 24, 24)} | text, "qwen2")
    image_token = config.get("image_token_id", 151655)
    return VlmShape(tower, merge, image_token, **decoder, connector_widths=(merge**2 * width,), tied=tied)


def _layout(shape: VlmShape) -> Params:
    tower, width, [merged] = shape.tower, shape.tower.width, shape.connector_widths

    def block(name: str) -> Params:
        return {
            "attention_norm": norm(f"{name}.norm1", width, bias=False),
            **parts.fused_attention_layout(f"{name}.attn", width),
            "mlp_norm": norm(f"{name}.norm2", width, bias=False),
            **parts.gated_layout(f"{name}.mlp", width, tower.block),
        }

    patches = Stored.take("visual.patch_embed.proj.weight", width, 3, tower.repeats, tower.patch, tower.patch)
    stages = {
        f"stage_{number}": {f"block_{place}": block(f"visual.blocks.{layer}") for place, layer in enumerate(layers)}
        for number, (_, layers) in enumerate(tower.stages)
    }
    ends = {
        "patches": {"kernel": patches.transpose(2, 3, 4, 1, 0).reshape(-1, width)},
        "norm": norm("visual.merger.ln_q", width, bias=False),
    }
    return {
        "tower": stages | ends,
        "connector_in": dense("visual.merger.mlp.0", merged, merged),
        "connector": dense("visual.merger.mlp.2", merged, shape.width),
    } | parts.decoder_layout(shape, "model", "lm_head")


def _most_tokens(shape: VlmShape, image_size: int) -> int:
    if image_size % shape.token_side or image_size == shape.token_side:
        raise UserError(f"image_size is {image_size}. Set it to a multiple of {shape.token_side}, from twice that.")
    return (image_size // shape.token_side) ** 2 or _USUAL_TOKENS


def _view(shape: VlmShape, size: Size, image_size: int, alone: bool) -> View:
    seen = smart_size(*size, shape.token_side, _FEWEST_TOKENS, _most_tokens(shape, image_size))
    grid = [side // shape.token_side for side in seen]
    return View(IMAGE * math.prod(grid), views.cells(1, *grid), 1, seen, lambda image: [views.resize(image, seen)])


def _processing(shape: VlmShape, image_size: int) -> dict[str, Config]:
    fewest, most = (tokens * shape.token_side**2 for tokens in (_FEWEST_TOKENS, _most_tokens(shape, image_size)))
    limits = {"min_pixels": fewest, "max_pixels": most, "size": {"shortest_edge": fewest, "longest_edge": most}}
    return {"preprocessor_config.json": limits}


_PUBLISHED = {
    "Qwen/Qwen2.5-VL-3B-Instruct": _describe((2048, 11008, 36, 16, 2), 151_936, tied=True),
    "Qwen/Qwen2.5-VL-7B-Instruct": _describe((3584, 18944, 28, 28, 4), 152_064, tied=False),
}
FAMILY = parts.Family("Qwen2.5-VL", ("qwen2_5_vl",), _PUBLISHED, _shape, _layout, _RENAMES, _view, _processing)
