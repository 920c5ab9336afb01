"""What a set of annotations holds, and what is wrong in it."""

import collections
from typing import Any

from robointer_jax.annotation import FIELDS, Grade
from robointer_jax.opening import Annotations
from visuomotor.errors import Damaged
from visuomotor.progress import progress
from visuomotor.report.table import Table

_MOST_FAULTS = 100  # That are told one by one.
_COLUMNS = ("episodes", "primary", "model_labelled")


def summarize(annotations: Annotations) -> dict[str, Any]:
    counts, skills, faults = collections.Counter[Any](), collections.Counter[str](), list[str]()
    with progress("Reading", len(annotations), "episodes") as advance:
        for number in range(len(annotations)):
            try:
                one = annotations[number]
                _ = one.masks
            except Damaged as error:
                counts["damaged"] += 1
                faults += [str(error)] if len(faults) < _MOST_FAULTS else []
            else:
                counts.update(episodes=1, frames=len(one), clips=len(one.clips), contacts=len(one.contacts))
                skills.update(clip.skill for clip in one.clips if clip.skill)
                for field in one.fields:
                    flags = True, one.grades.get(field) == Grade.PRIMARY, field in one.model_labelled
                    counts.update((field, column) for column, flag in zip(_COLUMNS, flags, strict=True) if flag)
            advance()
    return (
        {"name": annotations.name, "format": annotations.source.format}
        | {key: counts[key] for key in ("episodes", "frames", "clips", "contacts", "damaged")}
        | {"fields": {field: {column: counts[field, column] for column in _COLUMNS} for field in FIELDS}}
        | {"skills": dict(skills.most_common()), "faults": faults}
    )


def describe(summary: dict[str, Any]) -> str:
    totals = ", ".join(f"{summary[key]:,} {key}" for key in ("episodes", "frames", "clips", "contacts"))
    skills = ", ".join(f"{skill} {count:,}" for skill, count in summary["skills"].items()) or "none"
    table = Table.from_rows(summary["fields"], _COLUMNS).as_text()
    return "\n".join(
        [f"{summary['name']} ({summary['format']}): {totals}", "", table, "", f"Skills: {skills}", *summary["faults"]]
    )
