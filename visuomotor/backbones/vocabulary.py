"""A text model's tokenizer.json."""

from collections.abc import Sequence
from pathlib import Path

import tokenizers

from visuomotor.backbones import hub
from visuomotor.errors import UserError
from visuomotor.files import write_text

VOCABULARY = "tokenizer.json"


def find_with_vocabulary(name: str) -> Path:
    """The local folder of a model that reads text."""
    folder = hub.find_model(name, VOCABULARY)
    if not (folder / VOCABULARY).exists():
        raise UserError(f"The text model '{name}' has no {VOCABULARY}. Save its fast tokenizer beside its weights.")
    return hub.local_model(folder, VOCABULARY)


def read_vocabulary(folder: Path) -> tokenizers.Tokenizer:
    try:
        vocabulary = tokenizers.Tokenizer.from_str((folder / VOCABULARY).read_text(encoding="utf-8-sig"))
    except Exception as error:  # The library has no error class of its own.
        raise UserError(f"{folder / VOCABULARY} is missing or damaged ({error}). Restore it.") from error
    # transformers saves whatever padding and truncation its last call used.
    vocabulary.no_padding()
    vocabulary.no_truncation()
    return vocabulary


def write_byte_vocabulary(folder: Path, special: Sequence[str] = (), leading_space: bool = True) -> None:
    """For untrained models: the 256 bytes, then the special tokens."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = tokenizers.Tokenizer(tokenizers.models.BPE({byte: n for n, byte in enumerate(alphabet)}, []))
    vocabulary.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=leading_space)
    vocabulary.decoder = tokenizers.decoders.ByteLevel()
    vocabulary.add_special_tokens(list(special))
    write_text(folder / VOCABULARY, vocabulary.to_str())
