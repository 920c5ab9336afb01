"""A VLM that answers questions about images, in batches."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from visuomotor.backbones.chat import Chat, Encoded, Part, frame_of
from visuomotor.backbones.generation import generate
from visuomotor.backbones.pretrained import Pretrained
from visuomotor.backbones.vlm import Vlm
from visuomotor.data.images import Image
from visuomotor.errors import UserError
from visuomotor.nn.layers import TRANSPOSED
from visuomotor.nn.placement import platform
from visuomotor.nn.precision import resolve_dtype
from visuomotor.train.compilation import use_compilation_cache
from visuomotor.train.mesh import for_inference

ROWS = 32  # Of a batch, at the most.
_TOKENS = 16_384  # Of a batch's prompts and patches, unless one row has more.

Question = Sequence[str | Image]


class Answer(NamedTuple):
    text: str
    ended: bool  # Otherwise it was stopped at its limit.


def sizes_of(question: Question) -> list[Part]:
    return [part if isinstance(part, str) else (part.shape[0], part.shape[1]) for part in question]


def images_of(question: Question) -> list[Image]:
    return [part for part in question if not isinstance(part, str)]


def require_room(encoded: Encoded, room: int, name: str, remedy: str) -> None:
    if len(encoded.ids) > room:
        raise UserError(f"{name:.200} has {len(encoded.ids):,} tokens, and there is room for {room:,}. {remedy}")


class Speaker:
    """Its weights are split over this host's devices, in the dtype of their products."""

    def __init__(self, vlm: Pretrained, image_size: int = 0, dtype: str = "auto") -> None:
        use_compilation_cache()
        self.chat, self.model = Chat(vlm, image_size), Vlm(vlm.shape, dtype := resolve_dtype(dtype))
        leaves = flatten_dict(for_inference(vlm.weights(), dtype))
        for path in list(leaves) if platform() == "cpu" and dtype == "float32" else ():
            if path[0] in ("decoder", "unembed") and path[-1] == "kernel":
                leaves[*path[:-1], TRANSPOSED] = leaves.pop(path).T
        self.params = unflatten_dict(leaves)

    def answer(self, questions: Sequence[Question], most: int, start: str | None = None) -> list[Answer]:
        """Greedy answers of up to `most` tokens each, without the `start` with which they are made to begin."""
        rows = [self.chat.encode(sizes_of(question), start, ends=False) for question in questions]
        for row, question in zip(rows, questions, strict=True):
            text = "".join(part for part in question if isinstance(part, str))
            remedy = f"Its answer takes up to {most:,} more. Shorten it, or give fewer or smaller images."
            require_room(row, self.model.shape.context - most, f"The question {text[:60]!r}", remedy)
        answers: dict[int, Answer] = {}
        for some in self._batches(rows):
            padded = some + some[-1:] * (2 ** (len(some) - 1).bit_length() - len(some))
            prompt = self.chat.batch([rows[n] for n in padded], [images_of(questions[n]) for n in padded])
            said = np.asarray(generate(self.model, self.params, prompt, self.chat.stop, most)).tolist()
            answers |= {
                n: Answer(self.chat.text(ids), ids[-1] == self.chat.stop) for n, ids in zip(some, said, strict=False)
            }
        return [answers[number] for number in range(len(rows))]

    def _batches(self, rows: Sequence[Encoded]) -> list[list[int]]:
        """Rows with the same tiles go together."""
        shape, groups = self.model.shape, dict[Any, list[int]]()
        for number in sorted(range(len(rows)), key=lambda number: len(rows[number].ids)):
            groups.setdefault(frame_of(shape, [rows[number]])[1:], []).append(number)
        batches = []
        for (tiles, (height, width)), numbers in groups.items():
            load = len(rows[numbers[-1]].ids) + tiles * height * width // shape.tower.patch**2
            size = min(ROWS, 2 ** max((_TOKENS // load).bit_length() - 1, 0))
            batches += [numbers[first : first + size] for first in range(0, len(numbers), size)]
        return batches
