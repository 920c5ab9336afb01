"""A vision-language model's folder: finding it, reading its weights shard by shard, and writing it for transformers."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path

import ml_dtypes

from visuomotor.backbones import hub, llava, pi05, prismatic, prismatic_run, qwen_vl, smolvlm, stored, vocabulary
from visuomotor.backbones.hub import Params
from visuomotor.backbones.vlm import VlmShape
from visuomotor.backbones.vlm_parts import Config, Family
from visuomotor.errors import UserError
from visuomotor.files import local_cache, read_json, write_json, write_text
from visuomotor.storage import copy_files, list_folder

FAMILIES = (smolvlm.FAMILY, qwen_vl.FAMILY, llava.FAMILY, prismatic.FAMILY, pi05.FAMILY)
_RANDOM_BASES = {
    f"{hub.RANDOM}-{name}": (module.FAMILY, config, module.SPECIAL_TOKENS)
    for module in (prismatic, pi05)
    for name, config in module.RANDOM.items()
}
_BESIDE = (".json", ".jinja", ".txt")  # A tokenizer's files, the chat template and the processor's settings.
_RANDOM_CONFIG = smolvlm.describe((16, 32, 1, 2), (32, 64, 2, 4, 2), 128, 256 + len(smolvlm.SPECIAL_TOKENS), 256)
_RANDOM_TEMPLATE = (
    "{% for turn in messages %}{{ turn.role }}:{% for part in turn.content %}{{ part.text or '<image>' }}{% endfor %}"
    "<end_of_utterance>{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
)


@dataclasses.dataclass(frozen=True)
class Pretrained:
    folder: Path  # On this machine.
    read: Callable[[], Params] | None = None  # The weights, if they are not the folder's own.
    borrowed: Path | None = None  # The folder of its tokenizer, if that is another.

    @functools.cached_property
    def family(self) -> Family:
        kinds = {kind: family for family in FAMILIES for kind in family.model_types}
        names = f"{', '.join(family.name for family in FAMILIES[:-1])} or {FAMILIES[-1].name}"
        return hub.read_shape(self.folder, names, list(kinds), lambda config: kinds[hub.kind_of(config)])

    @functools.cached_property
    def shape(self) -> VlmShape:
        return hub.read_shape(self.folder, self.family.name, self.family.model_types, self.family.shape)

    def weights(self) -> Params:
        """Leaves with a `shape`, which are read when they are indexed."""
        if self.read:
            return self.read()
        spare = self.family.spare + ("lm_head.", "language_model.lm_head.") * self.shape.tied
        return stored.opened(self.folder, self.family.layout(self.shape), self.family.renames, spare)

    def describe_in(self, folder: Path, image_size: int) -> None:
        """Writes all but the weights into a local folder, with the processor set to an `image_size`."""
        copy_files(self.folder, folder, _beside(self.folder))
        for name, changes in self.family.processing(self.shape, image_size).items():
            write_json(path := folder / name, (read_json(path) if path.exists() else {}) | changes)
        # transformers 5 saves the image processor's settings inside the processor's, and prefers them there.
        if (path := folder / "processor_config.json").exists() and "image_processor" in (outer := read_json(path)):
            outer["image_processor"] |= read_json(folder / "preprocessor_config.json")
            write_json(path, outer)

    def write(self, folder: Path, image_size: int) -> None:
        """In bfloat16, as the models are published."""
        self.describe_in(folder, image_size)
        stored.write_tensors(folder, self.family.layout(self.shape), self.weights(), ml_dtypes.bfloat16)


def _beside(folder: Path) -> list[str]:
    return [name for name in list_folder(folder)[0] if name.endswith(_BESIDE) and name != stored.INDEX]


def in_folder(folder: Path, read: Callable[[], Params] | None = None) -> Pretrained:
    """A folder in a bucket is downloaded."""
    return Pretrained(hub.local_copy(folder, [name for name in list_folder(folder)[0] if name[0] != "."]), read)


def find_vlm(name: str) -> Pretrained:
    """A hub name, a folder, or a tiny untrained model that reads bytes: `random` is a SmolVLM."""
    if name in _RANDOM_BASES:
        if not hub.has_model(folder := local_cache() / f"{name}-v1"):
            write_random_vlm(folder, *_RANDOM_BASES[name])
        return Pretrained(folder)
    if name == hub.RANDOM:
        if not hub.has_model(folder := local_cache() / "random-smolvlm-v2"):
            write_text(folder / "chat_template.jinja", _RANDOM_TEMPLATE)
            write_random_vlm(folder, smolvlm.FAMILY, _RANDOM_CONFIG, smolvlm.SPECIAL_TOKENS)
        return Pretrained(folder)
    folder = hub.find_model(name, *(f"*{suffix}" for suffix in _BESIDE))
    if prismatic_run.is_run(folder):
        return Pretrained(prismatic_run.assembled(name, folder))
    _ = (vlm := Pretrained(folder)).shape  # Another architecture is refused by name, whatever else it lacks.
    if (folder / (file := vocabulary.VOCABULARY)).exists():
        return in_folder(folder)
    if not vlm.family.tokenizer:
        raise UserError(f"The model '{name}' has no {file}. Save its fast tokenizer beside its weights.")
    remedy = f"'{name}' needs its tokenizer. Accept its licence and run `hf auth login`, or put its {file} in {folder}."
    return dataclasses.replace(in_folder(folder), borrowed=hub.fetched(vlm.family.tokenizer, [file], remedy))


def write_random_vlm(folder: Path, family: Family, config: Config, special: tuple[str, ...]) -> None:
    shapes = stored.tensor_shapes(family.layout(family.shape(config)))
    vocabulary.write_byte_vocabulary(folder, special, leading_space=False)
    hub.write_random(folder, config, lambda take: [take(name, *shape) for name, shape in shapes.items()])


def known_vlm(name: str) -> tuple[Family, VlmShape]:
    """The presets' models need no download."""
    for family in FAMILIES:
        if name in family.published:
            return family, family.shape(family.published[name])
    return (vlm := find_vlm(name)).family, vlm.shape
