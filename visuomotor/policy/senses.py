"""Frames and instructions as a backbone takes them. Training and serving both go through here."""

import functools
import itertools
import re
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Bool, Float16, Float32, Int32, UInt8

from visuomotor.backbones import dinov2_import, hub
from visuomotor.backbones.extractor import FeatureExtractor
from visuomotor.backbones.features import load_extractor
from visuomotor.backbones.pretrained import Pretrained, find_vlm
from visuomotor.backbones.vlm import PADDING, VlmShape
from visuomotor.backbones.vlm_parts import Family
from visuomotor.backbones.vlm_views import Prompting, State, plain_words
from visuomotor.backbones.vocabulary import VOCABULARY, read_vocabulary
from visuomotor.data import images
from visuomotor.errors import UserError
from visuomotor.files import staged
from visuomotor.policy.config import FEATURES, PolicyConfig
from visuomotor.storage import copy_files

WORD_BUCKETS = 512
MAX_INSTRUCTION = 10_000  # Characters.
_REMEMBERED = 4096
_MORE_TOKENS = 192

Frames = UInt8[np.ndarray, "batch cameras size size 3"]
Filmed = Bool[np.ndarray, "batch cameras"]


@functools.lru_cache(_REMEMBERED)
def bag_of_words(instruction: str) -> Float32[np.ndarray, " buckets"]:
    """Hashed words and pairs of words, at unit length."""
    words = re.findall(r"\w+", plain_words(instruction))
    buckets = [zlib.crc32(term.encode()) % WORD_BUCKETS for term in [*words, *map(" ".join, itertools.pairwise(words))]]
    counts = np.bincount(np.array(buckets, int), minlength=WORD_BUCKETS)
    return (counts / np.maximum(np.linalg.norm(counts), 1)).astype(np.float32)


class FeatureSenses:
    method, ranged = images.RESIZE_METHOD, False
    vlm = usual = None

    def __init__(self, config: PolicyConfig, folder: Path) -> None:
        self.config, self.folder, self.size = config, folder, config.features.image_size
        self.frame = config.features.grid**2, dinov2_import.read_shape(folder).width

    @functools.cached_property
    def extractor(self) -> FeatureExtractor:
        return load_extractor(hub.local_model(self.folder), self.config.features, self.config.dtype)

    def keep_in(self, target: Path) -> None:
        hub.copy_model(self.folder, target)

    def resize(self, image: images.Image) -> images.Image:
        return images.resize(image, self.size)

    def see(self, frames: Frames) -> Float16[np.ndarray, "batch cameras cells channels"]:
        if not (count := frames.shape[0] * frames.shape[1]):
            return np.zeros((*frames.shape[:2], *self.frame), np.float16)
        return self.extractor.for_calls_of(count)(frames)

    def text(
        self, instructions: Sequence[str], filmed: Filmed, states: Sequence[State], stretch: bool = False
    ) -> Float32[np.ndarray, "batch buckets"]:
        return np.stack(list(map(bag_of_words, instructions)))


class VlmSenses:
    def __init__(self, config: PolicyConfig, vlm: Pretrained) -> None:
        self.folder, self.size, self._tokens = vlm.folder, config.backbone.image_size, config.backbone.text_tokens
        self.vlm, self.frame, self._words = vlm.shape, (self.size, self.size, 3), vlm.borrowed or vlm.folder
        self._form = form = prompting(vlm.family, vlm.shape)
        self.method, self.ranged, count = form.method, form.ranged, image_tokens(config, vlm.shape)
        self.usual = images.Augmentation(0.5, 0.5, 1, 1) if config.backbone.centre_crop else None
        marked, plain = read_vocabulary(self._words), read_vocabulary(self._words)
        plain.encode_special_tokens = True  # So that an instruction never becomes a special token.
        markup = form.opening, form.image(count) if form.image else "", form.lead, form.closing
        self._opening, image, lead, closing = (marked.encode(text, add_special_tokens=False).ids for text in markup)
        self._image = image or [vlm.shape.image_token] * count

        @functools.lru_cache(_REMEMBERED)
        def question(*texts: str) -> list[int]:
            return [*lead, *(n for text in texts for n in plain.encode(text, add_special_tokens=False).ids), *closing]

        self._question = question

    def keep_in(self, target: Path) -> None:
        """The weights are in the checkpoints."""
        with staged(target, exclusive=True, last="config.json") as draft:
            copy_files(self._words, draft, [VOCABULARY])
            copy_files(self.folder, draft, ["config.json"])

    def resize(self, image: images.Image) -> images.Image:
        return self._form.resize(image, (self.size, self.size))

    def see(self, frames: Frames) -> Frames:
        return frames

    def text(
        self, instructions: Sequence[str], filmed: Filmed, states: Sequence[State], stretch: bool = False
    ) -> Int32[np.ndarray, "batch tokens"]:
        """Each camera has its own place in the prompt, which is padding where the robot lacks it.

        With `stretch`, a batch with a longer question than training had room for gets one other, larger size.
        """
        questions = [self._question(*texts) for texts in map(self._form.question, instructions, states)]
        if (longest := max(map(len, questions))) > (most := self._tokens + _MORE_TOKENS * stretch):
            text = instructions[list(map(len, questions)).index(longest)]
            remedy = "Shorten it." if stretch else "Set a larger --config.backbone.text_tokens."
            raise UserError(f"The prompt for {text[:80]!r} has {longest} tokens, and the policy takes {most}. {remedy}")
        room = most if longest > self._tokens else self._tokens
        cameras = np.where(filmed[..., None], self._image, PADDING).reshape(len(filmed), -1)
        padded = [ids + [PADDING] * (room - len(ids)) for ids in questions]
        return np.hstack([np.tile(self._opening, (len(filmed), 1)), cameras, padded]).astype(np.int32)


Senses = FeatureSenses | VlmSenses


def framed(senses: Senses, image: images.Image, augmentation: images.Augmentation | None = None) -> images.Image:
    image, change = senses.resize(image), augmentation or senses.usual
    return change.apply(image) if change else image


def prompting(family: Family, vlm: VlmShape) -> Prompting:
    if not family.prompting:
        raise UserError(
            "A policy's backbone.model must be a SmolVLM, a Prismatic or pi0.5. RoboInter's executors take the others."
        )
    return family.prompting(vlm)


def image_tokens(config: PolicyConfig, vlm: VlmShape) -> int:
    if (size := config.backbone.image_size) % vlm.token_side:
        raise UserError(f"backbone.image_size is {size}. Set it to a multiple of {vlm.token_side}.")
    return (size // vlm.token_side) ** 2


def model_name(config: PolicyConfig) -> str:
    return config.features.backbone if config.backbone.model == FEATURES else config.backbone.model


def open_senses(config: PolicyConfig, folder: Path | None = None) -> Senses:
    """From a run's own copy of the frozen model, or else from the one that the config names."""
    if config.backbone.model == FEATURES:
        return FeatureSenses(config, folder or dinov2_import.find_dinov2(model_name(config)))
    return VlmSenses(config, Pretrained(folder) if folder else find_vlm(model_name(config)))
