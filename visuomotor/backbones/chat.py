"""A question and its answer as a VLM's tokens, through the model's own chat template, and batches of them."""

import functools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2.sandbox
import numpy as np
from jaxtyping import Int32

from visuomotor.backbones.pretrained import Pretrained
from visuomotor.backbones.vlm import NEWLINE, PADDING, WORD, Prompt, VlmShape
from visuomotor.backbones.vlm_views import Size, View
from visuomotor.backbones.vocabulary import read_vocabulary
from visuomotor.data.images import Image
from visuomotor.errors import UserError
from visuomotor.files import read_json

MAX_CHARACTERS = 200_000
_TEXT, _ANSWER = "\0", "\1"  # These stand for the user's words while the template is rendered.
_SHORTEST = 32

Part = str | Size  # Of a question: some text, or an image of that size.


class Encoded(NamedTuple):
    ids: Int32[np.ndarray, " tokens"]
    views: list[View]
    answer: int  # How many of the tokens, from the last, are the answer's.


class Frame(NamedTuple):
    """The sizes to which a batch is padded."""

    tokens: int
    tiles: int
    size: Size


def bucket(count: int, least: int = 1) -> int:
    """The next of 1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16, 20 and so on, in steps of `least` or more."""
    step = max(1 << max(count.bit_length() - 3, 0), least)
    return -(-count // step) * step


def frame_of(shape: VlmShape, rows: Sequence[Encoded]) -> Frame:
    """One of few, so that few programs are compiled."""
    sizes = np.array([view.size for row in rows for view in row.views] or [(0, 0)]).max(0).tolist()
    if not shape.tower.positions:
        sizes = [bucket(side // shape.token_side) * shape.token_side for side in sizes]
    tiles = max(sum(view.tiles for view in row.views) for row in rows)
    return Frame(bucket(max(len(row.ids) for row in rows), _SHORTEST), bucket(tiles), (sizes[0], sizes[1]))


def answer_targets(rows: Sequence[Encoded], longest: int) -> Int32[np.ndarray, "batch longest"]:
    """The last tokens of each row, with PADDING for those that are not its answer's."""
    answers = (row.ids[len(row.ids) - row.answer :] for row in rows)
    return np.stack([np.pad(ids, (longest - len(ids), 0), constant_values=PADDING) for ids in answers])


class Chat:
    """One turn of the user's, and one of the model's. Neither's text ever becomes a special token."""

    def __init__(self, vlm: Pretrained, image_size: int = 0) -> None:
        self.view = functools.lru_cache(256)(lambda size, alone: vlm.family.view(vlm.shape, size, image_size, alone))
        self.view((64, 64), True)  # Refuses a wrong model or `image_size` at once.
        self.shape, self._vocabulary = vlm.shape, read_vocabulary(vlm.folder)
        if not (image := self._vocabulary.id_to_token(vlm.shape.image_token)):
            raise UserError(f"The tokenizer in {vlm.folder} lacks the model's image token. Restore it.")
        self._vocabulary.add_special_tokens([image])
        self._vocabulary.encode_special_tokens = True
        self._special = {token.content: n for n, token in self._vocabulary.get_added_tokens_decoder().items()}
        self._marks = re.compile(f"({'|'.join(map(re.escape, sorted(self._special, key=len, reverse=True)))})")
        self._image, self._template = image, _template(vlm.folder)
        self._pieces = functools.lru_cache(256)(self._render)
        try:
            asked, answered = (self._rendered((None,), [{"type": "text", "text": _ANSWER}] * n) for n in (0, 1))
            self._lead, rest = answered[len(asked) :].split(_ANSWER)
            self.stop = self._special[self._marks.findall(rest)[0]]
        except (jinja2.TemplateError, TypeError, ValueError, IndexError) as error:
            raise UserError(f"The chat template in {vlm.folder} is not one for text and images ({error}).") from error

    def encode(self, question: Sequence[Part], answer: str | None = None, ends: bool = True) -> Encoded:
        """Without `ends`, the answer is only begun."""
        texts = [part for part in question if isinstance(part, str)]
        if sum(map(len, [*texts, answer or ""])) > MAX_CHARACTERS:
            raise UserError(f"The text {texts[0][:60]!r} has more than {MAX_CHARACTERS:,} characters. Shorten it.")
        pieces, views = self._pieces(tuple(None if isinstance(part, str) else part for part in question))
        ids, remaining = [], iter(texts)
        for piece in pieces:
            ids += piece if isinstance(piece, list) else self.words(re.sub(_TEXT, lambda _: next(remaining), piece))
        said = [] if answer is None else self.words(self._lead + answer) + [self.stop] * ends
        return Encoded(np.array(ids + said, np.int32), views, len(said))

    def words(self, text: str) -> list[int]:
        return self._vocabulary.encode(text.encode(errors="replace").decode(), add_special_tokens=False).ids

    def text(self, ids: Sequence[int]) -> str:
        """Without special tokens."""
        return self._vocabulary.decode(ids)

    def batch(
        self, rows: Sequence[Encoded], images: Sequence[Sequence[Image]] | None = None, frame: Frame | None = None
    ) -> Prompt:
        """Padded on the left. Without `images`, the tiles have no pixels."""
        shape, (tokens, count, size) = self.shape, frame or frame_of(self.shape, rows)
        ids, sources = (np.full((len(rows), tokens), blank, np.int32) for blank in (PADDING, WORD))
        positions = np.zeros((len(rows), tokens, len(shape.block.rotary_sections) or 1), np.int32)
        tiles = np.zeros((len(rows), count, *(size if images else (0, 0)), 3), np.uint8)
        extents, grid = np.ones((len(rows), count, 2), np.int32), [side // shape.token_side for side in size]
        for number, row in enumerate(rows):
            ids[number, (start := tokens - len(row.ids)) :] = row.ids
            positions[number, start:] = self._positions(row)
            spots, first = np.flatnonzero(ids[number] == shape.image_token), 0
            for place, view in enumerate(row.views):
                own, spots, (tile, y, x) = *np.split(spots, [len(view.cells)]), view.cells.T
                sources[number, own] = np.where(tile < 0, NEWLINE, ((first + tile) * grid[0] + y) * grid[1] + x)
                extents[number, (slots := slice(first, first := first + view.tiles))] = (
                    np.array(view.size) // shape.tower.patch
                )
                if images:
                    tiles[number, slots, : view.size[0], : view.size[1]] = view.cut(images[number][place])
        arrays: Any = ids, sources, positions, tiles, extents
        return Prompt(*arrays)

    def _positions(self, row: Encoded) -> Int32[np.ndarray, "tokens axes"]:
        """On three axes, an image's tokens are offset by their row and column, and it takes up its longer side."""
        steps, offsets = np.ones(len(row.ids), int), np.zeros((len(row.ids), 3), int)
        if not self.shape.block.rotary_sections:
            return np.arange(len(row.ids))[:, None]
        spots = np.flatnonzero(row.ids == self.shape.image_token)
        for view in row.views:
            own, spots = np.split(spots, [len(view.cells)])
            offsets[own], steps[own], steps[own[-1]] = view.cells, 0, view.cells.max() + 1
        return (np.cumsum(steps) - steps)[:, None] + offsets

    def _render(self, sizes: tuple[Size | None, ...]) -> tuple[list[str | list[int]], list[View]]:
        """The question as tokens, and as text where some of the user's is still to be put in."""
        views = [self.view(size, sum(map(bool, sizes)) == 1) for size in sizes if size]
        markups, pieces = (view.markup for view in views), list[str | list[int]]()
        for piece in self._marks.split(re.sub(re.escape(self._image), lambda _: next(markups), self._rendered(sizes))):
            pieces.append(
                piece if _TEXT in piece else [self._special[piece]] if piece in self._special else self.words(piece)
            )
        return pieces, views

    def _rendered(self, sizes: Sequence[Size | None], answer: Sequence[Any] = ()) -> str:
        content = [{"type": "image"} if size else {"type": "text", "text": _TEXT} for size in sizes]
        turns = [{"role": "user", "content": content}, *[{"role": "assistant", "content": answer}] * len(answer)]
        return self._template.render(messages=turns, add_generation_prompt=not answer)


def _template(folder: Path) -> jinja2.Template:
    """From the first of the places in which transformers has kept it."""
    files = [folder / name for name in ("chat_template.json", "tokenizer_config.json") if (folder / name).exists()]
    texts = [path.read_text(encoding="utf-8-sig") for path in folder.glob("chat_template.jinja")]
    if not isinstance(
        text := next(filter(None, texts + [read_json(path).get("chat_template") for path in files]), None), str
    ):
        raise UserError(f"{folder} has no chat template. Save the model's processor beside its weights.")
    text = re.sub(r"(?<={%)(-?\s*(?:end)?)generation\b", r"\1with", text)  # transformers' mark around an answer.
    try:
        return jinja2.sandbox.ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True).from_string(text)
    except jinja2.TemplateError as error:
        raise UserError(f"The chat template in {folder} is damaged ({error}). Restore it.") from error
