"""Columns of a step's fields, written like `action/world_vector,observation/state[3:6],action[-1]`."""

import re
from collections.abc import Mapping
from typing import NamedTuple

_SELECTOR = re.compile(r"([^\[\]]+?)\s*(?:\[\s*(-?\d{1,6})?\s*(:)?\s*(-?\d{1,6})?\s*\])?")


class Selector(NamedTuple):
    field: str
    start: int
    stop: int


def split_names(text: str | None) -> list[str]:
    return [name.strip() for name in (text or "").split(",") if name.strip()]


def parse_selectors(text: str | None, widths: Mapping[str, int]) -> list[Selector]:
    """`widths` has each field's values per step. Raises ValueError for a range that is empty or runs past its field."""
    selectors = []
    for item in split_names(text):
        match = _SELECTOR.fullmatch(item)
        if not match or (item.endswith("]") and not match[3] and (not match[2] or match[4])):
            raise ValueError(f"'{item}' is not like FIELD, FIELD[6] or FIELD[0:3]")
        if (width := widths.get(match[1])) is None:
            raise ValueError(f"it has no field named '{match[1]}'")
        start, stop = (int(bound) + width * (int(bound) < 0) for bound in (match[2] or 0, match[4] or width))
        stop = start + 1 if match[2] and not match[3] else stop
        if not 0 <= start < stop <= width:
            raise ValueError(f"'{item}' is not within the field's {width} values")
        selectors.append(Selector(match[1], start, stop))
    return selectors


def width_of(selectors: list[Selector]) -> int:
    return sum(selector.stop - selector.start for selector in selectors)
