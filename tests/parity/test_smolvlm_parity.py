"""SmolVLM against transformers: its processor, and its logits on real and on small random weights."""

import json

import jax
import numpy as np
import pytest
import torch
import transformers

from tests.helpers import relative_error
from visuomotor import load_config
from visuomotor.backbones import hub, smolvlm_import, smolvlm_prompt
from visuomotor.backbones.generation import generate
from visuomotor.backbones.vlm import Vlm
from visuomotor.data import distractor
from visuomotor.policy.senses import QUESTION, open_senses
from visuomotor.policy.training import settings_of

NAME = "HuggingFaceTB/SmolVLM-256M-Instruct"
transformers.logging.set_verbosity_error()


@pytest.fixture(scope="module")
def processor():
    folder = hub.find_model(NAME, "*.json", "*.txt")
    images = transformers.Idefics3ImageProcessorPil.from_pretrained(folder)
    template = json.loads((folder / "chat_template.json").read_text())["chat_template"]
    return transformers.Idefics3Processor(images, transformers.AutoTokenizer.from_pretrained(folder), 64, template)


def photograph(height, width, number=0):
    return smolvlm_prompt.resize(distractor.load_film()[40 * number], height, width)


def processed(processor, images, question, **options):
    content = [*({"type": "image"} for _ in images), {"type": "text", "text": question}]
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    return processor(text=text, images=[images], return_tensors="pt", **options)


def as_frames(pixels):
    return np.round((pixels.permute(0, 1, 3, 4, 2).numpy() + 1) * 127.5).astype(np.uint8)


def logits(folder, ids, visible, frames):
    shape, params = smolvlm_import.load_smolvlm(folder)
    return np.asarray(jax.jit(Vlm(shape).apply)({"params": params}, ids, visible, frames))


@pytest.mark.parametrize(
    ("height", "width", "longest"), [(480, 640, 2048), (333, 100, 1024), (224, 224, 512), (257, 511, 1024)]
)
def test_tiles_and_prompt(processor, height, width, longest):
    image, template = photograph(height, width), smolvlm_prompt.Template(smolvlm_import.find_smolvlm(NAME))
    theirs = processed(processor, [image], "Who is this?", size={"longest_edge": longest})
    tiles, grid = smolvlm_prompt.tiles(image, 512, longest)
    np.testing.assert_array_equal(tiles, as_frames(theirs.pixel_values)[0])
    assert (
        template.opening() + template.image(64, grid) + template.question("Who is this?")
        == theirs.input_ids[0].tolist()
    )


@pytest.mark.parametrize(("size", "cameras"), [(512, 1), (192, 2)])
def test_real_logits_from_a_policys_own_preprocessing(processor, monkeypatch, size, cameras):
    senses = open_senses(settings_of(load_config("uvt/adapter", {"backbone.image_size": size})))
    assert senses.vlm == smolvlm_import.smolvlm_shape(NAME)
    images = [photograph(480, 640, number) for number in range(cameras)]
    ids = senses.text(["Pick up the cap."], np.array([[True] * cameras + [False]]))  # With a camera that is absent.
    frames = np.stack([*map(senses.resize, images), np.zeros(senses.frame, np.uint8)])[None, : cameras + (size < 512)]
    ours = logits(senses.folder, ids.clip(0), ids >= 0, frames)[ids >= 0]

    monkeypatch.setattr(processor, "image_seq_len", (size // 64) ** 2)
    whole = {"do_resize": False, "do_image_splitting": False, "max_image_size": {"longest_edge": size}}
    inputs = processed(processor, images, QUESTION.format("pick up the cap"), **whole)
    assert ids[ids >= 0].tolist() == inputs.input_ids[0].tolist()
    with torch.inference_mode():
        theirs = transformers.AutoModelForImageTextToText.from_pretrained(senses.folder, dtype=torch.float32)(**inputs)
    print(f"SmolVLM at {size} px: {(error := relative_error(ours, theirs.logits[0].numpy())):.1e}")
    assert error < 1e-4


def test_a_saved_model_of_another_shape_with_a_padded_batch(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    text = sizes | {
        "model_type": "llama",
        "num_key_value_heads": 1,
        "head_dim": 16,
        "vocab_size": 50,
        "rope_theta": 500.0,
    }
    vision = sizes | {"image_size": 32, "patch_size": 4, "initializer_range": 0.2}
    config = transformers.Idefics3Config(
        text_config=text | {"initializer_range": 0.2}, vision_config=vision, image_token_id=49, pad_token_id=0
    )
    torch.manual_seed(0)
    model = transformers.Idefics3ForConditionalGeneration(config).eval()
    model.get_input_embeddings().weight.data *= 10  # Otherwise it says one word again and again.
    model.save_pretrained(tmp_path)
    rng = np.random.default_rng(0)
    ids, frames = rng.integers(1, 49, (2, 50)), rng.integers(0, 256, (2, 2, 32, 32, 3), np.uint8)
    ids[0, 2:18] = ids[0, 20:36] = ids[1, 5:37] = 49
    visible = np.arange(50) < np.array([[50], [41]])
    pixels = torch.tensor(frames / 127.5 - 1).float().permute(0, 1, 4, 2, 3)
    with torch.inference_mode():
        theirs = model(input_ids=torch.tensor(ids), attention_mask=torch.tensor(visible), pixel_values=pixels).logits
    assert relative_error(logits(tmp_path, ids, visible, frames)[visible], theirs.numpy()[visible]) < 1e-5

    ids[1], visible[1] = np.roll(ids[1], 9), np.roll(visible[1], 9)
    inputs = {"input_ids": torch.tensor(ids), "attention_mask": torch.tensor(visible), "pixel_values": pixels}
    words = model.generate(**inputs, max_new_tokens=12, do_sample=False, eos_token_id=None)[:, 50:].numpy()
    shape, params = smolvlm_import.load_smolvlm(tmp_path)
    stop = int(words[0, 5])
    ended = np.where((words == stop).cumsum(1) > 0, stop, words)
    np.testing.assert_array_equal(generate(Vlm(shape), params, ids, visible, frames, stop, 12), ended)
    assert len(np.unique(ended)) > 4
