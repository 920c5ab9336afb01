"""Models that answer the visual choice tasks without a look at the picture."""

import collections
import re

from robointer_jax.vqa.tasks import Kind

VISUAL = ("grounding_choice", "grasppose_choice", "Scene_Understanding", "contact_decide", "traj_choice")
VISUAL += ("traj_direction_choice", "trajlang_choice", "Temporal_Understanding")


def blind(train):
    """Answers from the text alone: with the option, or for the prompt, that was most often right in training."""
    right, shown = collections.Counter(), collections.Counter()

    def options(item):
        listed = dict(re.findall(r"\n([A-D])\. (.*)", item.prompt))
        letters = ("Yes", "No") if item.task.kind == Kind.DECIDE else "ABCD"
        return {letter: (item.task.name, listed.get(letter) or (letter, item.prompt)) for letter in letters}

    for item in train:
        shown.update(options(item).values())
        right[options(item)[item.answer]] += 1
    return lambda item: max(
        (some := options(item)), key=lambda letter: (right[some[letter]] + 1) / (shown[some[letter]] + 4)
    )


def one_letter(letter):
    return lambda item: "Yes" if item.task.kind == Kind.DECIDE else letter
