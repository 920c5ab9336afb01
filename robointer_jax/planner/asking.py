"""`visuomotor ask`: one answer, and what it says drawn on the image."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import PIL.Image

from robointer_jax import drawing, plans
from robointer_jax.planner.inference import load_planner
from robointer_jax.planner.model import Habits
from robointer_jax.vqa import answers
from robointer_jax.vqa.coordinates import LLAVA, ORIGIN, units_of
from visuomotor.data.images import Image, read_image
from visuomotor.errors import UserError
from visuomotor.files import digest, local_cache, staged

_NUMBERS = re.compile(r"[\[(]((?:\s*-?\d{1,6}(?:\.\d{1,20})?\s*,){1,3}\s*-?\d{1,6}(?:\.\d{1,20})?)\s*[\])]")
_SHORTEST_SIDE = 448  # Smaller images are enlarged, so that lines do not hide a small object.


def ask(model: str, files: Sequence[Path], question: str, plan: bool, output: Path | None) -> tuple[str, Path]:
    if output and (
        output.suffix.lower() not in (".png", ".jpg", ".jpeg") or output.resolve() in map(Path.resolve, files)
    ):
        raise UserError(f"--output is {output}. Give a .png or .jpg that is not one of the images.")
    images, planner = list(map(read_image, files)), load_planner(model)
    if plan and not planner.habits.plan:
        raise UserError(f"{model} has learned no plans. Ask without --plan, or train a planner on annotations.")
    answer = planner.ask(plans.question(question) if plan else question, *images)
    output = output or local_cache() / "ask" / f"{digest(images[-1].tobytes(), question, answer)}.png"
    with staged(output) as draft:
        picture = PIL.Image.fromarray(drawn(images[-1], answer, planner.habits))
        picture.save(draft, "PNG" if output.suffix.lower() == ".png" else "JPEG")
    return answer, output


def drawn(image: Image, answer: str, habits: Habits) -> Image:
    """A plan; or the boxes, points or trace of any other answer; or else its words."""
    size, scale = (image.shape[1], image.shape[0]), -(-_SHORTEST_SIDE // max(image.shape[:2]))
    image = np.array(PIL.Image.fromarray(image).resize((size[0] * scale, size[1] * scale)))
    plan = plans.parsed(answer, habits.plan) if habits.plan else None
    groups = (
        [] if plan else [np.array(one.split(","), float) for one in _NUMBERS.findall(answer[: answers.MAX_CHARACTERS])]
    )
    if groups := [group.reshape(-1, 2) for group in groups if len(group) % 2 == 0]:
        points = np.vstack(groups)
        form = LLAVA if points.max() <= 1 else habits.form.replace(LLAVA, ORIGIN)
        points = (points / units_of(form, size)).clip(-1, 2)
        if len(points) == 2 * len(groups) or (len(points) == 2 and "box" in answer):
            for corners in points.reshape(-1, 2, 2):
                drawing.box(image, corners, drawing.COLOURS["object_box"])
        elif "traj" in answer:
            drawing.route(image, points)
        else:
            drawing.dots(image, points, drawing.COLOURS["contact_points"])
    image = plans.drawn(image, plan or {})
    if words := (plan.get("subtask") if plan else "" if groups else answer):
        drawing.caption(image, " ".join(words.replace("\0", "").split())[:200])
    return image
