"""SmolVLM against transformers: its processor, and its logits on real and on small random weights."""

import json

import jax
import numpy as np
import pytest
import torch
import transformers

from tests.helpers import relative_error
from visuomotor import load_config
from visuomotor.backbones.chat import Chat
from visuomotor.backbones.generation import generate
from visuomotor.backbones.pretrained import Pretrained, find_vlm, known_vlm
from visuomotor.backbones.vlm import Prompt, Vlm
from visuomotor.backbones.vlm_views import QUESTION, lanczos
from visuomotor.data import distractor
from visuomotor.policy.senses import open_senses
from visuomotor.policy.training import settings_of

NAME = "HuggingFaceTB/SmolVLM-256M-Instruct"
transformers.logging.set_verbosity_error()


def processor_of(folder):
    images = transformers.Idefics3ImageProcessorPil.from_pretrained(folder)
    template = json.loads((folder / "chat_template.json").read_text())["chat_template"]
    tokens = json.loads((folder / "processor_config.json").read_text())["image_seq_len"]
    return transformers.Idefics3Processor(images, transformers.AutoTokenizer.from_pretrained(folder), tokens, template)


@pytest.fixture(scope="module")
def processor():
    return processor_of(find_vlm(NAME).folder)


def photograph(height, width, number=0):
    return lanczos(distractor.load_film()[40 * number], (height, width))


def processed(processor, images, question, **options):
    content = [*({"type": "image"} for _ in images), {"type": "text", "text": question}]
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    return processor(text=text, images=[images], return_tensors="pt", **options)


def as_frames(pixels):
    return np.round((pixels.permute(0, 1, 3, 4, 2).numpy() + 1) * 127.5).astype(np.uint8)


def inputs_of(folder, ids, visible, frames):
    vlm = Pretrained(folder)
    prompt = Prompt.in_order(np.where(visible, ids, -1), frames, vlm.shape)
    return Vlm(vlm.shape), jax.tree.map(lambda leaf: leaf[()].astype(np.float32), vlm.weights()), prompt


def logits(*arguments):
    model, params, prompt = inputs_of(*arguments)
    return np.asarray(jax.jit(model.apply)({"params": params}, prompt))


@pytest.mark.parametrize(
    ("height", "width", "longest"), [(480, 640, 2048), (333, 100, 1024), (180, 320, 256), (257, 511, 1024)]
)
def test_tiles_and_prompt_as_an_exports_processor_makes_them(tmp_path, height, width, longest):
    image, chat = photograph(height, width), Chat(vlm := find_vlm(NAME), longest)
    vlm.describe_in(tmp_path, longest)
    theirs = processed(processor_of(tmp_path), [image], "Who is this?")
    encoded = chat.encode([(height, width), "Who is this?"])
    np.testing.assert_array_equal(encoded.views[0].cut(image), as_frames(theirs.pixel_values)[0])
    assert encoded.ids.tolist() == theirs.input_ids[0].tolist()


def test_an_answers_tokens_are_those_of_the_whole_conversation(processor):
    turns = [
        {"role": role, "content": [{"type": "text", "text": text}]}
        for role, text in (("user", "Who?"), ("assistant", '{"a":1}'))
    ]
    encoded = Chat(find_vlm(NAME)).encode(["Who?"], '{"a":1}')
    assert encoded.ids.tolist() == processor.tokenizer.encode(processor.apply_chat_template(turns).rstrip())
    assert processor.tokenizer.decode(encoded.ids[-encoded.answer :]) == ' {"a":1}<end_of_utterance>'


@pytest.mark.parametrize(("size", "cameras"), [(512, 1), (192, 2)])
def test_real_logits_from_a_policys_own_preprocessing(processor, monkeypatch, size, cameras):
    senses = open_senses(settings_of(load_config("uvt/adapter", {"backbone.image_size": size})))
    assert senses.vlm == known_vlm(NAME)[1]
    images = [photograph(480, 640, number) for number in range(cameras)]
    ids = senses.text(["Pick up the cap."], np.array([[True] * cameras + [False]]), [()])  # One camera is absent.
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
    stop = int(words[0, 5])
    ended = np.where((words == stop).cumsum(1) > 0, stop, words)
    np.testing.assert_array_equal(generate(*inputs_of(tmp_path, ids, visible, frames), stop, 12), ended)
    assert len(np.unique(ended)) > 4
