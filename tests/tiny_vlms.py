"""Configs of small Qwen2.5-VL and LLaVA-OneVision models that read bytes, and their folders with random weights."""

import safetensors.numpy

from visuomotor.backbones import llava, qwen_vl
from visuomotor.backbones.pretrained import write_random_vlm

_TEXT = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
_TEXT |= {"num_key_value_heads": 1, "vocab_size": 264, "rope_theta": 500.0}
QWEN = _TEXT | {
    "model_type": "qwen2_5_vl",
    "image_token_id": 256,
    "vision_start_token_id": 259,
    "tie_word_embeddings": True,
    "rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]},
    "vision_config": {
        "depth": 3,
        "hidden_size": 32,
        "intermediate_size": 40,
        "num_heads": 2,
        "out_hidden_size": 32,
        "window_size": 56,
        "fullatt_block_indexes": [2],
    },
}
LLAVA = {
    "model_type": "llava_onevision",
    "image_token_index": 256,
    "text_config": _TEXT | {"model_type": "qwen2"},
    "vision_config": {
        "model_type": "siglip_vision_model",
        "hidden_size": 16,
        "intermediate_size": 24,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "image_size": 48,
        "patch_size": 14,
        "vision_use_head": False,
    },
}
MARKS = "<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>", "<video>"
FAMILIES = {
    "qwen": (qwen_vl, QWEN, f"<|vision_start|>{qwen_vl.IMAGE}<|vision_end|>"),
    "llava": (llava, LLAVA, f"{llava.IMAGE}\n"),
}
TEMPLATE = (
    "{% for turn in messages %}<|im_start|>{{ turn.role + '\n' }}{% for part in turn.content %}"
    "{% if part.type == 'image' %}{{ 'IMAGE' }}{% else %}{% generation %}{{ part.text }}{% endgeneration %}{% endif %}"
    "{% endfor %}{{ '<|im_end|>\n' }}{% endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)


def write_tiny(folder, name):
    module, config, image = FAMILIES[name]
    write_random_vlm(folder, module.FAMILY, config, (module.IMAGE, *MARKS))
    (folder / "chat_template.jinja").write_text(TEMPLATE.replace("IMAGE", image))
    tensors = safetensors.numpy.load_file(file := folder / "model.safetensors")
    if name == "qwen":
        tensors["model.norm.weight"][::2] *= -1  # Tied embeddings would repeat one word.
    safetensors.numpy.save_file(tensors, file)
    return folder
