"""SmolVLM, in the Idefics3 layout that transformers publishes, with that processor's tiles."""

import math

from visuomotor.backbones import vlm_parts as parts
from visuomotor.backbones import vlm_views as views
from visuomotor.backbones.hub import Params
from visuomotor.backbones.vlm import VlmShape
from visuomotor.backbones.vlm_parts import Config
from visuomotor.backbones.vlm_views import Prompting, Size, View, lanczos
from visuomotor.data.images import Image
from visuomotor.errors import UserError

SPECIAL_TOKENS = IMAGE, _AROUND, _WHOLE, START, END = (
    "<image>",
    "<fake_token_around_image>",
    "<global-img>",
    "<|im_start|>",
    "<end_of_utterance>",
)
_VISION_DEFAULTS = {"hidden_size": 1152, "intermediate_size": 3072, "num_attention_heads": 16, "patch_size": 32}
_TILES_ALONG = 4


def describe(vision: tuple[int, ...], text: tuple[int, ...], image_size: int, words: int, image: int) -> Config:
    """A config.json, from the `SIZES` of the tower and of the decoder."""
    more = {"vocab_size": words, "rope_theta": 1e5, "rms_norm_eps": 1e-5, "max_position_embeddings": 8192}
    return {
        "model_type": "idefics3",
        "scale_factor": 4,
        "image_token_id": image,
        "vision_config": dict(zip(parts.SIZES, vision, strict=False), image_size=image_size, patch_size=16),
        "text_config": dict(zip(parts.SIZES, text, strict=True)) | more,
    }


def markup(tokens: int, rows: int = 0, columns: int = 0) -> str:
    """For an image whose every tile becomes this many tokens."""
    tile = IMAGE * tokens
    lines = ("".join(f"{_AROUND}<row_{y + 1}_col_{x + 1}>{tile}" for x in range(columns)) for y in range(rows))
    return "".join(f"{line}\n" for line in lines) + "\n" * bool(rows) + _AROUND + _WHOLE + tile + _AROUND


def _shape(config: Config) -> VlmShape:
    tower = parts.siglip_shape(_VISION_DEFAULTS | config["vision_config"])
    decoder = parts.decoder_shape(config["text_config"], "llama")
    return VlmShape(tower, config.get("scale_factor", 2), config["image_token_id"], **decoder, connector_bias=False)


def _layout(shape: VlmShape) -> Params:
    merged = shape.merge**2 * shape.tower.width
    return {
        "tower": parts.siglip_layout(shape.tower, "model.vision_model"),
        "connector": parts.dense("model.connector.modality_projection.proj", merged, shape.width, bias=False),
    } | parts.decoder_layout(shape, "model.text_model", "lm_head")


def _sides(shape: VlmShape, image_size: int) -> tuple[int, int]:
    """Of a tile, and of an image along its longer side."""
    own = shape.tower.side
    longest = image_size or _TILES_ALONG * own
    if longest % (step := shape.token_side if longest < own else own) or longest > _TILES_ALONG * own:
        raise UserError(f"image_size is {image_size}. Set it to a multiple of {step}, up to {_TILES_ALONG * own}.")
    return min(longest, own), longest


def _view(shape: VlmShape, size: Size, image_size: int, alone: bool) -> View:
    """The image is cut into squares, and the whole of it follows as one more square."""
    (side, longest), (height, width) = _sides(shape, image_size), size
    shorter = int(longest / (width / height) if width >= height else longest * (width / height))
    shorter = max(shorter + shorter % 2, 1)
    fitted = (shorter, longest) if width >= height else (longest, shorter)
    rows, columns = (math.ceil(length / side) for length in fitted)

    def cut(image: Image) -> list[Image]:
        image = lanczos(lanczos(image, fitted), (rows * side, columns * side))
        return [*views.squares(image, side), lanczos(image, (side, side))] if longest > side else [image]

    grid, across = (rows, columns) if longest > side else (0, 0), side // shape.token_side
    tiles = math.prod(grid) + 1
    return View(markup(across**2, *grid), views.cells(tiles, across, across), tiles, (side, side), cut)


def _processing(shape: VlmShape, image_size: int) -> dict[str, Config]:
    side, longest = _sides(shape, image_size)
    sizes = {"size": {"longest_edge": longest}, "max_image_size": {"longest_edge": side}}
    return {
        "preprocessor_config.json": sizes | {"do_image_splitting": True},
        "processor_config.json": {"image_seq_len": (side // shape.token_side) ** 2},
    }


_PUBLISHED = {
    "HuggingFaceTB/SmolVLM-256M-Instruct": describe((768, 3072, 12, 12), (576, 1536, 30, 9, 3), 512, 49280, 49190)
}
# The chat template is written out, since each camera needs a place of its own in it.
_PROMPTING = Prompting(f"{START}User:", markup, "", views.asking(), f"{END}\nAssistant:", lanczos, "lanczos")
FAMILY = parts.Family(
    "SmolVLM", ("idefics3", "smolvlm"), _PUBLISHED, _shape, _layout, {}, _view, _processing, lambda _: _PROMPTING
)
