"""LLaVA-OneVision, in the layout that transformers publishes: SigLIP on tiles of an image, and a Qwen2 decoder."""

import itertools
import math

import numpy as np

from visuomotor.backbones import vlm_parts as parts
from visuomotor.backbones import vlm_views as views
from visuomotor.backbones.hub import Params
from visuomotor.backbones.stored import Stored
from visuomotor.backbones.vlm import VlmShape
from visuomotor.backbones.vlm_parts import Config
from visuomotor.backbones.vlm_views import Size, View
from visuomotor.data.images import Image
from visuomotor.errors import UserError

IMAGE = "<image>"
_TILES_ALONG = 3  # With more, the model would shrink its features again.
_GREY = 127
_NEWLINE = (-1, 0, 0)
_VISION_DEFAULTS = {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12, "patch_size": 16}
_ONLY = {
    "vision_feature_layer": -1,
    "vision_feature_select_strategy": "full",
    "vision_aspect_ratio": "anyres_max_9",
    "projector_hidden_act": "gelu",
}
_RENAMES = {
    r"^model\.language_model\.": "language_model.model.",
    r"^model\.": "",
    r"^lm_head\.": "language_model.lm_head.",
    r"^vision_tower\.(?!vision_model\.)": "vision_tower.vision_model.",
}


def _shape(config: Config) -> VlmShape:
    parts.require_settings(config, _ONLY)
    vision, text = _VISION_DEFAULTS | config["vision_config"], config["text_config"]
    tower = parts.siglip_shape(vision, final_norm=False)
    tied = bool(config.get("tie_word_embeddings") or text.get("tie_word_embeddings"))
    own: Config = {"connector_widths": (text["hidden_size"],), "newline": True, "tied": tied}
    return VlmShape(tower, 1, config.get("image_token_index", 151646), **own, **parts.decoder_shape(text, "qwen2"))


def _layout(shape: VlmShape) -> Params:
    return {
        "tower": parts.siglip_layout(shape.tower, "vision_tower.vision_model"),
        "connector_in": parts.dense("multi_modal_projector.linear_1", shape.tower.width, shape.width),
        "connector": parts.dense("multi_modal_projector.linear_2", shape.width, shape.width),
        "newline": Stored.take("image_newline", shape.width),
    } | parts.decoder_layout(shape, "language_model.model", "language_model.lm_head")


def _canvases(shape: VlmShape, image_size: int) -> list[Size]:
    """The sizes that an image may be fitted into."""
    side = shape.tower.side
    if image_size % side or image_size > _TILES_ALONG * side:
        raise UserError(f"image_size is {image_size}. Set it to a multiple of {side}, up to {_TILES_ALONG * side}.")
    sides = range(side, (image_size or _TILES_ALONG * side) + 1, side)
    return list(itertools.product(sides, sides))


def _view(shape: VlmShape, size: Size, image_size: int, alone: bool) -> View:
    """The whole image, then the rows of a finer copy without its margins. One of several images has no such copy."""
    side, across, (height, width) = shape.tower.side, shape.tower.positions, size
    tile, whole = (side, side), views.cells(1, across, across)

    def worth(canvas: Size) -> tuple[int, int]:
        scale = min(canvas[0] / height, canvas[1] / width)
        return min(int(height * scale) * int(width * scale), height * width), -math.prod(canvas)

    def cut(image: Image) -> list[Image]:
        if not alone:
            return [views.resize(views.centred(image, (max(size), max(size)), _GREY), tile)]
        scale = min(canvas[0] / height, canvas[1] / width)
        fitted = min(math.ceil(height * scale), canvas[0]), min(math.ceil(width * scale), canvas[1])
        return [views.resize(image, tile), *views.squares(views.centred(views.resize(image, fitted), canvas, 0), side)]

    canvas = max(_canvases(shape, image_size), key=worth)
    if not alone:
        return View(IMAGE * (len(whole) + 1), np.vstack([whole, _NEWLINE]), 1, tile, cut)
    rows, columns = canvas[0] // side, canvas[1] // side
    grid = views.cells(rows * columns, across, across).reshape(rows, columns, across, across, 3)
    grid = grid.swapaxes(1, 2).reshape(rows * across, -1, 3) + np.array([1, 0, 0])
    fit = min(len(grid) / height, grid.shape[1] / width)
    top, left = ((room - int(round(own * fit, 7))) // 2 for room, own in zip(grid.shape, size, strict=False))
    lines = grid[top : len(grid) - top, left : grid.shape[1] - left]
    places = np.vstack([whole, *(np.vstack([line, _NEWLINE]) for line in lines)])
    return View(IMAGE * len(places), places, 1 + rows * columns, tile, cut)


def _processing(shape: VlmShape, image_size: int) -> dict[str, Config]:
    canvases = {"image_grid_pinpoints": _canvases(shape, image_size)}
    scaling = {"image_mean": shape.tower.mean, "image_std": shape.tower.std}
    return {"config.json": canvases, "preprocessor_config.json": canvases | scaling}


_PUBLISHED = {
    "llava-hf/llava-onevision-qwen2-7b-ov-hf": {
        "model_type": "llava_onevision",
        "vision_config": dict(zip(parts.SIZES, (1152, 4304, 26, 16), strict=False), image_size=384, patch_size=14),
        "text_config": dict(
            zip(parts.SIZES, (3584, 18944, 28, 28, 4), strict=True), vocab_size=152_128, rope_theta=1e6
        ),
    }
}
FAMILY = parts.Family(
    "LLaVA-OneVision", ("llava_onevision",), _PUBLISHED, _shape, _layout, _RENAMES, _view, _processing
)
