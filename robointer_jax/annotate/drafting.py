"""Drafts of subtasks by a VLM. They stay marked as model-labelled until somebody rewrites them."""

import functools
import re

import jax
import numpy as np

from robointer_jax.annotate.project import Project
from robointer_jax.sheet import Cut, Sheet
from visuomotor.backbones import smolvlm_prompt
from visuomotor.backbones.generation import generate
from visuomotor.backbones.smolvlm_import import find_smolvlm, load_smolvlm
from visuomotor.backbones.vlm import Vlm
from visuomotor.data.images import Image
from visuomotor.progress import progress
from visuomotor.train.compilation import use_compilation_cache

_MOST_TOKENS, _PROMPT_STEP, _LONGEST_INSTRUCTION = 16, 64, 300


class Drafter:
    def __init__(self, name: str) -> None:
        use_compilation_cache()
        shape, params = load_smolvlm(folder := find_smolvlm(name))
        self._model, self._params, self._template = Vlm(shape), jax.device_put(params), smolvlm_prompt.Template(folder)
        self._size = shape.tower.positions * shape.tower.patch

    def __call__(self, image: Image, instruction: str, cut: Cut) -> str:
        """The answer is begun with the clip's skill, which keeps even a small model to a subtask's form."""
        template, start = self._template, f"{cut.skill.verb} the" if cut.skill else ""
        task = f" Its task is: {instruction[:_LONGEST_INSTRUCTION].rstrip('.')}." if instruction else ""
        ids = template.opening() + template.image((self._size // self._model.shape.token_side) ** 2)
        ids += template.question(f"A robot arm is at work.{task} What does it do next? Answer in a few words.")
        ids += template.words(f" It will {start}".rstrip())
        padded = np.pad([ids], [(0, 0), (-len(ids) % _PROMPT_STEP, 0)])
        visible = np.arange(-padded.shape[1], 0)[None] >= -len(ids)
        frames = smolvlm_prompt.resize(image, self._size)[None, None]
        [answer] = generate(self._model, self._params, padded, visible, frames, template.end, _MOST_TOKENS).tolist()
        phrase = re.split(r"[.,;:\n]| and ", template.text(answer))[0]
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
