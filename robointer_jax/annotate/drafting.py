"""Drafts of subtasks by a VLM. They stay marked as model-labelled until somebody rewrites them."""

import functools
import re

from robointer_jax.annotate.project import Project
from robointer_jax.sheet import Cut, Sheet
from visuomotor.backbones.pretrained import find_vlm
from visuomotor.backbones.speaker import Question, Speaker
from visuomotor.data.images import Image
from visuomotor.progress import progress

_MOST_TOKENS, _LONGEST_INSTRUCTION = 16, 300


class Drafter:
    def __init__(self, name: str) -> None:
        self._speaker = Speaker(vlm := find_vlm(name), vlm.shape.tower.side)

    def __call__(self, image: Image, instruction: str, cut: Cut) -> str:
        """The answer is begun with the clip's skill, which keeps even a small model to a subtask's form."""
        start = f"{cut.skill.verb} the" if cut.skill else ""
        task = f" Its task is: {instruction[:_LONGEST_INSTRUCTION].rstrip('.')}." if instruction else ""
        question: Question = [image, f"A robot arm is at work.{task} What does it do next? Answer in a few words."]
        [answer] = self._speaker.answer([question], _MOST_TOKENS, f"It will {start}".rstrip())
        phrase = re.split(r"[.,;:\n]| and ", answer.text)[0]
        return " ".join(f"{start}{phrase}".split()) if phrase.strip() else ""


def draft_subtasks(project: Project, name: str) -> None:
    """For each clip without text, in the episodes that are still open."""
    sheets = (project.sheet(key) for key, summary in project.summaries.items() if summary.verdict == "open")
    if not (keys := [sheet.key for sheet in sheets if not all(cut.subtask for cut in sheet.marks.clips)]):
        return
    draft = Drafter(name)
    with progress("Drafting subtasks", len(keys), "episodes") as advance:
        for sheet in map(project.sheet, keys):
            clips = list(sheet.marks.clips)
            for number, cut in enumerate(clips):
                if not cut.subtask:
                    image = project.frame(sheet.key, (cut.start + cut.end) // 2 if cut.contact is None else cut.contact)
                    text = draft(image, sheet.marks.instruction, cut)
                    clips[number] = cut.changed(subtask=text, model_labelled=bool(text))
            drafted = sheet.marks.changed(clips=clips)
            project.update(sheet.key, functools.partial(Sheet.changed, marks=drafted))  # It is nobody's revision.
            advance()
