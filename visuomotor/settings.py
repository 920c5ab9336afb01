"""Frozen dataclasses as validated settings. Declaring them needs only the standard library."""

import dataclasses
import difflib
import typing
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

from visuomotor.errors import UserError

T = TypeVar("T")


def bounded(default: T, **constraints: Any) -> T:
    """A field with pydantic's constraints, such as `ge=1`."""
    return dataclasses.field(default=default, metadata=constraints)


def flatten(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The leaves of nested settings, under dotted keys."""
    for name, value in tree.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def unflatten(values: Mapping[str, Any]) -> dict[str, Any]:
    """Nested settings from dotted keys."""
    tree: dict[str, Any] = {}
    for key, value in values.items():
        *parents, leaf = key.split(".")
        node = tree
        for parent in parents:
            if not isinstance(node := node.setdefault(parent, {}), dict):
                raise UserError(f"Unknown config key '{key}': '{parent}' is a value, with no keys under it.")
        node[leaf] = value
    return tree


def stated(settings: Any, kind: Any = None) -> dict[str, Any]:
    """The fields of `kind`, by default the settings' own class, that differ from their defaults."""
    values = ((field, getattr(settings, field.name)) for field in dataclasses.fields(kind or settings))
    return {field.name: value for field, value in values if value != field.default}


def differences(there: Mapping[str, Any], here: Mapping[str, Any], may_differ: Sequence[str] = ()) -> str:
    """An indented line for each key that differs, other than those in `may_differ` and the keys under them."""
    old, new = dict(flatten(there)), dict(flatten(here))
    return "".join(
        f"\n  {key}: {old.get(key)!r} there, {new.get(key)!r} here"
        for key in old | new
        if old.get(key) != new.get(key) and not any(f"{key}.".startswith(f"{free}.") for free in may_differ)
    )


def validate(kind: type[T], values: Mapping[str, Any]) -> T:
    """Builds `kind` from nested values, with numbers parsed from text and defaults for what is absent."""
    import pydantic

    try:
        settings: Any = pydantic.TypeAdapter(kind).validate_python(values, extra="forbid")
    except pydantic.ValidationError as error:
        raise UserError(" ".join(_explain(fault, kind) for fault in error.errors())) from error
    for key, value in flatten(dataclasses.asdict(settings)):
        if isinstance(value, float) and value - value != 0:
            raise UserError(f"The setting '{key}' must be a finite number, not {value}.")
    return settings


def _keys(kind: Any, place: Sequence[Any], prefix: str = "") -> Iterator[str]:
    """The dotted keys of a class of settings. In a dict of such settings, only under the name that `place` uses."""
    for field in dataclasses.fields(kind):
        key, inner = f"{prefix}{field.name}", [field.type, *typing.get_args(field.type)][-1]
        if not dataclasses.is_dataclass(inner):
            yield key
        elif inner is field.type:
            yield from _keys(inner, place[1:], f"{key}.")
        elif len(place) > 1 and place[0] == field.name:
            yield from _keys(inner, place[2:], f"{key}.{place[1]}.")


def _explain(fault: Any, kind: Any) -> str:
    key = ".".join(map(str, fault["loc"]))
    if fault["type"] == "unexpected_keyword_argument":
        if isinstance(fault["input"], Mapping):
            key = next(flatten(fault["input"], f"{key}."), (key,))[0]
        known = list(_keys(kind, fault["loc"]))
        close = difflib.get_close_matches(key, known, n=1) or [name for name in known if name.endswith(f".{key}")]
        return f"Unknown config key '{key}'. " + (
            f"Did you mean '{close[0]}'?" if close else "`visuomotor presets NAME` lists the keys."
        )
    if fault["type"] == "value_error":
        return f"{f'In {key}: ' if key else ''}{fault['ctx']['error']}"
    return f"The setting '{key}' cannot be {fault['input']!r}: {fault['msg'].lower()}."
