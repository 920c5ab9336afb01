"""Batch n of a planner's examples, as a function of the seed and n. Examples of like size go together."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow.compute
from jaxtyping import Int

from robointer_jax.planner.examples import Examples, question_of
from visuomotor.backbones.chat import Chat, Encoded, answer_targets, bucket, frame_of
from visuomotor.backbones.speaker import require_room
from visuomotor.data.sampling import shuffled
from visuomotor.errors import UserError
from visuomotor.storage import is_remote, overlapped

WINDOW = 16  # Batches whose examples are sorted together.
_LONGEST_PLANS = 256  # By their bytes, which are checked against what may be generated.
_REMEDY = "Raise vlm.max_tokens, or lower vlm.image_size."


class Batches:
    def __init__(self, sets: Sequence[Examples], chat: Chat, batch_size: int, seed: int, max_tokens: int) -> None:
        self._sets, self._chat, self._batch_size, self._seed = sets, chat, batch_size, seed
        self._room = min(max_tokens, chat.shape.context)
        self._starts = np.cumsum([0, *(len(one.train) for one in sets)])
        pictures, height, width, self._lengths = (
            np.concatenate([one.table.rows[name].to_numpy()[one.train] for one in sets])
            for name in ("pictures", "height", "width", "length")
        )
        self._looks = (pictures << 40) + (height << 20) + width
        self._window = functools.lru_cache(4)(self._sorted_window)
        self.is_remote = any(is_remote(one.source.dataset.path if one.source else one.path) for one in sets)

    def __len__(self) -> int:
        return int(self._starts[-1])

    def numbers(self, n: int) -> Int[np.ndarray, " batch"]:
        """Every example comes once in each pass."""
        return self._window(n // WINDOW)[n % WINDOW]

    def __call__(self, n: int, rows: Int[np.ndarray, " rows"]) -> dict[str, Any]:
        """Each host encodes the whole batch's text, so that all pad alike, and reads only its own pictures."""
        examples = list(map(self._example, self.numbers(n).tolist()))
        encoded = [self._encoded(*example) for example in examples]
        frame, own = frame_of(self._chat.shape, encoded), [encoded[row] for row in rows]
        images = overlapped(Examples.images, *zip(*(examples[row] for row in rows), strict=True), remote=self.is_remote)
        longest = min(bucket(max(one.answer for one in encoded), 32), frame.tokens - 1)
        return {"prompt": self._chat.batch(own, images, frame), "targets": answer_targets(own, longest)}

    def require_fit(self, answer_tokens: int) -> None:
        """So that no overlong example stops the run later. A token is at least a byte, which rules out most."""
        for examples in (one for one in self._sets if one.source):
            sizes = pyarrow.compute.binary_length(examples.table.rows["answer"]).to_numpy()
            for row in map(examples.table.row, np.argsort(sizes)[-_LONGEST_PLANS:].tolist()):
                if (needed := self._encoded(examples, row).answer) > answer_tokens:
                    raise UserError(f"The plan of {row['name']} has {needed} tokens. Set vlm.answer_tokens above that.")
        for look in np.unique(self._looks):
            alike = np.flatnonzero(self._looks == look)
            alike = alike[np.argsort(-self._lengths[alike])]
            examples, row = self._example(int(alike[0]))
            examples.images(row)
            bare = len(self._chat.encode(question_of(row | {"prompt": ""}), "").ids) + 2 * row["pictures"] + 2
            for number in alike[self._lengths[alike] + bare > self._room].tolist():
                self._encoded(*self._example(number))

    def _example(self, number: int) -> tuple[Examples, dict[str, Any]]:
        examples = self._sets[place := int(np.searchsorted(self._starts, number, "right")) - 1]
        return examples, examples.table.row(int(examples.train[number - self._starts[place]]))

    def _encoded(self, examples: Examples, row: dict[str, Any]) -> Encoded:
        encoded = self._chat.encode(question_of(row), row["answer"])
        require_room(encoded, self._room, f"In {examples.name}, {row['name']}", _REMEDY)
        return encoded

    def _sorted_window(self, window: int) -> Int[np.ndarray, "batches batch"]:
        """Lengths count by powers of two, so that a batch still mixes tasks."""
        size = WINDOW * self._batch_size
        numbers = shuffled(window * size + np.arange(size), len(self), self._seed)
        ranked = numbers[np.lexsort((np.log2(self._lengths[numbers] + 1).astype(int), self._looks[numbers]))]
        return np.random.default_rng([self._seed, window]).permutation(ranked.reshape(WINDOW, -1))
