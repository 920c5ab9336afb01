"""SmolVLM's greedy answers against transformers' `generate`: new tokens a second, from the image to the last token.

Each contender runs in a process of its own. The peer's figure is that of its fastest dtype, or with --static
of its static cache if that is faster, which on a GPU it also compiles.
"""

import argparse
import functools
import json

import numpy as np

from benchmarks.timing import emit, in_fresh_process, seconds
from visuomotor.backbones import hub, smolvlm
from visuomotor.backbones.chat import Chat
from visuomotor.backbones.pretrained import find_vlm, write_random_vlm
from visuomotor.backbones.speaker import sizes_of
from visuomotor.data.distractor import load_film
from visuomotor.files import local_cache, write_text
from visuomotor.workers import keep_freed_memory

NAME, BATCHES, DTYPES, TOKENS, REPEATS = "HuggingFaceTB/SmolVLM-256M-Instruct", (1, 8), ("float32", "bfloat16"), 128, 3


def prompt_of(chat, batch):
    """Frames of a film, and questions of several lengths."""
    film = load_film()
    questions = [[film[17 * n], f"Describe this picture {'very ' * n}fully, in ten sentences."] for n in range(batch)]
    return [chat.encode(sizes_of(question)) for question in questions], [question[:1] for question in questions]


def untrained():
    """SmolVLM's shape with random weights and a vocabulary of bytes, for a machine without a network."""
    folder, config = local_cache() / "bench-generate", smolvlm.FAMILY.published[NAME] | {"image_token_id": 256}
    if not hub.has_model(folder):
        write_text(folder / "chat_template.jinja", (find_vlm(hub.RANDOM).folder / "chat_template.jinja").read_text())
        write_random_vlm(folder, smolvlm.FAMILY, config | {"pad_token_id": 0}, smolvlm.SPECIAL_TOKENS)
    return str(folder)


def ours(name, dtype, size):
    from visuomotor.backbones.generation import generate
    from visuomotor.backbones.speaker import Speaker

    speaker = Speaker(find_vlm(name), size, dtype)

    def answer(batch):
        prompt = speaker.chat.batch(*inputs[batch])
        return np.asarray(generate(speaker.model, speaker.params, prompt, -1, TOKENS)).tolist()

    inputs = {batch: prompt_of(speaker.chat, batch) for batch in BATCHES}
    return answer


def peer(name, dtype, size, cache=None):
    """Its pixels are prepared beforehand, and its prompts are padded no more than they need."""
    import torch
    import transformers

    model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=getattr(torch, dtype)).eval()
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    torch.backends.cudnn.allow_tf32 = False  # Otherwise its float32 is rounded.
    chat, inputs = Chat(find_vlm(name), size), {}
    for batch in BATCHES:
        prompt = chat.batch(*prompt_of(chat, batch))
        ids = torch.tensor(prompt.ids[:, (prompt.ids >= 0).any(0)]).long()
        pixels = torch.tensor(prompt.tiles / 127.5 - 1).to(model.dtype).permute(0, 1, 4, 2, 3)
        inputs[batch] = {"input_ids": ids.clip(0), "attention_mask": ids >= 0, "pixel_values": pixels}
        inputs[batch] = {key: value.to(model.device) for key, value in inputs[batch].items()}

    @torch.inference_mode()
    def answer(batch):
        options = {"max_new_tokens": TOKENS, "do_sample": False, "eos_token_id": None, "cache_implementation": cache}
        return model.generate(**inputs[batch], **options)[:, -TOKENS:].tolist()

    return answer


def measure(answer):
    said = {}
    spent = {batch: seconds(lambda batch=batch: said.update({batch: answer(batch)}), REPEATS, min) for batch in BATCHES}
    return {"tokens_per_second": {batch: batch * TOKENS / spent[batch] for batch in BATCHES}, "said": said}


CONTENDERS = {"ours": ours, "peer": peer, "peer_static": functools.partial(peer, cache="static")}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("contender", nargs="*", help="one of them alone, with a model and a dtype")
    parser.add_argument("--size", type=int, default=256, help="of the image")
    parser.add_argument("--untrained", action="store_true", help="download nothing")
    parser.add_argument("--static", action="store_true")
    arguments = parser.parse_args()
    if arguments.contender:
        keep_freed_memory()
        who, *settings = arguments.contender
        print(json.dumps(measure(CONTENDERS[who](*settings, arguments.size))))
    else:
        name = untrained() if arguments.untrained else NAME
        runs = [(who, dtype) for who in ("ours", "peer") for dtype in DTYPES]
        found = {
            (who, dtype): in_fresh_process("benchmarks.generate", who, name, dtype, "--size", arguments.size)
            for who, dtype in runs + [("peer_static", "bfloat16")] * arguments.static
        }
        speeds = {" ".join(run): one["tokens_per_second"] for run, one in found.items()}

        def fastest(who, batch):
            return max(own[str(batch)] for run, own in speeds.items() if run.startswith(who))

        ratios = {batch: fastest("ours", batch) / fastest("peer", batch) for batch in BATCHES}
        same = found["ours", "float32"]["said"] == found["peer", "float32"]["said"]
        emit(
            {"tokens_per_second": speeds, "same_text_in_float32": same, "ratios": ratios, "ratio": min(ratios.values())}
        )
