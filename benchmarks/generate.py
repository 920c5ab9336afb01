"""SmolVLM's greedy answers against transformers' `generate`: new tokens a second, from the image to the last token.

Each contender runs in a process of its own. The peer's figure is that of its fastest dtype.
"""

import argparse
import json

import numpy as np

from benchmarks.timing import emit, in_fresh_process, seconds
from visuomotor.backbones.chat import Chat
from visuomotor.backbones.pretrained import find_vlm
from visuomotor.backbones.speaker import sizes_of
from visuomotor.data.distractor import load_film
from visuomotor.workers import keep_freed_memory

NAME, BATCHES, DTYPES, TOKENS, REPEATS = "HuggingFaceTB/SmolVLM-256M-Instruct", (1, 8), ("float32", "bfloat16"), 128, 3


def prompt_of(chat, batch):
    """Frames of a film, and questions of several lengths."""
    film = load_film()
    questions = [[film[17 * n], f"Describe this picture {'very ' * n}fully, in ten sentences."] for n in range(batch)]
    return [chat.encode(sizes_of(question)) for question in questions], [question[:1] for question in questions]


def ours(dtype, size):
    from visuomotor.backbones.generation import generate
    from visuomotor.backbones.speaker import Speaker

    speaker = Speaker(find_vlm(NAME), size, dtype)

    def answer(batch):
        prompt = speaker.chat.batch(*inputs[batch])
        return np.asarray(generate(speaker.model, speaker.params, prompt, -1, TOKENS)).tolist()

    inputs = {batch: prompt_of(speaker.chat, batch) for batch in BATCHES}
    return answer


def peer(dtype, size):
    """Its pixels are prepared beforehand, and its prompts are padded no more than they need."""
    import torch
    import transformers

    model = transformers.AutoModelForImageTextToText.from_pretrained(NAME, dtype=getattr(torch, dtype)).eval()
    chat, inputs = Chat(find_vlm(NAME), size), {}
    for batch in BATCHES:
        prompt = chat.batch(*prompt_of(chat, batch))
        ids = torch.tensor(prompt.ids[:, (prompt.ids >= 0).any(0)]).long()
        pixels = torch.tensor(prompt.tiles / 127.5 - 1).to(model.dtype).permute(0, 1, 4, 2, 3)
        inputs[batch] = {"input_ids": ids.clip(0), "attention_mask": ids >= 0, "pixel_values": pixels}

    @torch.inference_mode()
    def answer(batch):
        options = {"max_new_tokens": TOKENS, "do_sample": False, "eos_token_id": None}
        return model.generate(**inputs[batch], **options)[:, -TOKENS:].tolist()

    return answer


def measure(answer):
    said = {}
    spent = {batch: seconds(lambda batch=batch: said.update({batch: answer(batch)}), REPEATS, min) for batch in BATCHES}
    return {"tokens_per_second": {batch: batch * TOKENS / spent[batch] for batch in BATCHES}, "said": said}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("contender", nargs="*", help="ours or peer, and a dtype")
    parser.add_argument("--size", type=int, default=256, help="of the image")
    arguments = parser.parse_args()
    if arguments.contender:
        keep_freed_memory()
        print(
            json.dumps(
                measure({"ours": ours, "peer": peer}[arguments.contender[0]](arguments.contender[1], arguments.size))
            )
        )
    else:
        found = {
            (who, dtype): in_fresh_process("benchmarks.generate", who, dtype, "--size", arguments.size)
            for who in ("ours", "peer")
            for dtype in DTYPES
        }
        speeds = {" ".join(name): one["tokens_per_second"] for name, one in found.items()}
        ratios = {
            batch: np.divide(
                *(max(found[who, dtype]["tokens_per_second"][batch] for dtype in DTYPES) for who in ("ours", "peer"))
            )
            for batch in map(str, BATCHES)
        }
        same = found["ours", "float32"]["said"] == found["peer", "float32"]["said"]
        emit(
            {"tokens_per_second": speeds, "same_text_in_float32": same, "ratios": ratios, "ratio": min(ratios.values())}
        )
