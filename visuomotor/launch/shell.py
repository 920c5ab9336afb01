"""Words and scripts for bash."""

import importlib.resources
import os
import re
from collections.abc import Iterable

_BARE = re.compile(r"[\w@%+=:,./-]+", re.ASCII)
_LITERAL = frozenset(range(0x20, 0x7F)) - frozenset(b"'$\\")


def quote(word: str) -> str:
    """One line of ASCII in which bash reads `word`, and no other layer finds anything to change.

    `shlex.quote` is not enough: xpk pastes a command into YAML, Kubernetes expands `$(NAME)` and `$$` whatever quotes
    surround them, and sbatch refuses a script with a carriage return before a newline.
    """
    if _BARE.fullmatch(word):
        return word
    data = os.fsencode(word)
    if _LITERAL.issuperset(data):
        return f"'{word}'"
    return "$'" + "".join(chr(byte) if byte in _LITERAL else f"\\x{byte:02x}" for byte in data) + "'"


def join(words: Iterable[str]) -> str:
    return " ".join(map(quote, words))


def script(template: str, /, train: str = "", **variables: str | int | list[str]) -> str:
    """A script of launch/, with its variables set. `train` is a line of shell, which is kept readable."""
    lines = [
        f"{name}=({join(value)})" if isinstance(value, list) else f"{name}={quote(str(value))}"
        for name, value in variables.items()
    ]
    if train:
        lines.append(f"read -r train <<'END'\n{train}\nEND")
    text = (importlib.resources.files("visuomotor_launch") / template).read_text(encoding="utf-8")
    return text.replace("# @settings", "\n".join(lines))
