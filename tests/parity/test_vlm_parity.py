"""Qwen2.5-VL and LLaVA-OneVision against transformers on small random models: from pixels to greedy text."""

import json

import jax
import numpy as np
import pytest
import torch
import transformers

from tests import tiny_vlms
from tests.helpers import relative_error
from visuomotor.backbones import stored
from visuomotor.backbones.generation import generate
from visuomotor.backbones.pretrained import find_vlm, known_vlm
from visuomotor.backbones.speaker import Speaker, sizes_of
from visuomotor.backbones.vlm_views import resize
from visuomotor.data import distractor

transformers.logging.set_verbosity_error()
SIZES = [[(90, 200)], [(150, 70), (60, 60)], [(31, 47)], [(100, 130), (170, 80), (56, 112)]]


def their_inputs(folder, questions):
    """By their own template renderer and image processor. Their whole processor needs torchvision."""
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"), pad_token="<video>")
    tokenizer.chat_template, images = (folder / "chat_template.jinja").read_text(), [one[:-1] for one in questions]
    turns = [
        [{"role": "user", "content": [{"type": "image"}] * (len(one) - 1) + [{"type": "text", "text": one[-1]}]}]
        for one in questions
    ]
    texts = tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
    model, report = transformers.AutoModelForImageTextToText.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    if is_qwen := model.config.model_type == "qwen2_5_vl":
        inputs = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)(images, return_tensors="pt")
        counts = iter((inputs["image_grid_thw"].prod(1) // 4).tolist())
    else:
        processor = transformers.LlavaOnevisionImageProcessorPil.from_pretrained(
            folder, size={"height": 48, "width": 48}
        )
        inputs = processor(images, return_tensors="pt")
        counts = iter(map(len, model.model.get_image_features(**inputs).pooler_output))
    mark = tokenizer.convert_ids_to_tokens(256)
    texts = [
        first + "".join(mark * next(counts) + part for part in rest)
        for first, *rest in (text.split(mark) for text in texts)
    ]
    inputs = {**inputs, **tokenizer(texts, padding=True, padding_side="left", return_tensors="pt")}
    return model, inputs | ({"mm_token_type_ids": (inputs["input_ids"] == 256).int()} if is_qwen else {})


@pytest.mark.parametrize(("name", "image_size"), [("qwen", 168), ("llava", 0)])
def test_a_padded_batch_with_several_images_through_an_export(tmp_path, monkeypatch, name, image_size):
    monkeypatch.setattr(stored, "_FILE_BYTES", 40_000)
    find_vlm(str(tiny_vlms.write_tiny(tmp_path / "source", name))).write(folder := tmp_path / "export", image_size)
    assert len(list(folder.glob("*.safetensors"))) > 1
    film = distractor.load_film()
    questions = [
        [*(resize(film[9 * size[0] % len(film)], size) for size in sizes), "Where?" * len(sizes)] for sizes in SIZES
    ]
    with torch.inference_mode():
        model, inputs = their_inputs(folder, questions)
        theirs, width = model(**inputs).logits.numpy(), inputs["input_ids"].shape[1]
        words = model.generate(**inputs, max_new_tokens=12, do_sample=False, eos_token_id=None)[:, width:].numpy()
    model.save_pretrained(tmp_path / "saved", save_original_format=False)
    for file in ("tokenizer.json", "chat_template.jinja"):
        (tmp_path / "saved" / file).write_bytes((folder / file).read_bytes())

    speaker = Speaker(find_vlm(str(tmp_path / "saved")), image_size, "float32")
    rows = [speaker.chat.encode(sizes_of(question)) for question in questions]
    prompt = speaker.chat.batch(rows, [question[:-1] for question in questions])
    visible, shown = prompt.ids >= 0, inputs["attention_mask"].bool().numpy()
    np.testing.assert_array_equal(prompt.ids[visible], inputs["input_ids"].numpy()[shown])
    ours = np.asarray(jax.jit(speaker.model.apply)({"params": speaker.params}, prompt))
    print(f"{name}: {(error := relative_error(ours[visible], theirs[shown])):.1e}")
    assert error < 1e-5
    ended = np.where((words == (stop := int(words[0, 5]))).cumsum(1) > 0, stop, words)
    np.testing.assert_array_equal(generate(speaker.model, speaker.params, prompt, stop, 12), ended)
    assert len(np.unique(ended)) > 4


@pytest.mark.parametrize("name", ["Qwen/Qwen2.5-VL-3B-Instruct", "llava-hf/llava-onevision-qwen2-7b-ov-hf"])
def test_the_presets_models_have_as_many_weights_as_transformers_builds(name):
    family, shape = known_vlm(name)
    values = json.loads(json.dumps(family.published[name]))
    values["vision_config"] |= {"out_hidden_size": shape.width, "vision_use_head": False}
    with torch.device("meta"):
        model = transformers.AutoModelForImageTextToText.from_config(transformers.AutoConfig.for_model(**values))
    assert sum(map(np.prod, stored.tensor_shapes(family.layout(shape)).values())) == model.num_parameters()
