"""A planner, or any VLM, for use on images."""

import logging
from collections.abc import Sequence

import numpy as np

from robointer_jax import plans
from robointer_jax.planner.examples import interleaved
from robointer_jax.planner.model import PlannerModel, open_model
from visuomotor.backbones.speaker import ROWS, Question, Speaker
from visuomotor.data.images import MAX_SIDE, Image
from visuomotor.errors import UserError
from visuomotor.storage import PathLike

log = logging.getLogger(__name__)

AT_ONCE = 4 * ROWS  # Questions whose pictures are held together.


class Planner:
    def __init__(self, model: PlannerModel, dtype: str = "auto") -> None:
        self.habits, self.speaker = model.habits, Speaker(model.vlm, model.habits.image_size, dtype)

    def ask(self, question: str, *images: Image) -> str:
        """The answer to a question about uint8 RGB images, which stand at each <image> in it, or else before it."""
        [answer] = self.speaker.answer([interleaved(question, list(map(_checked, images)))], self.habits.answer_tokens)
        if not answer.ended:
            log.warning(f"The answer was stopped after {self.habits.answer_tokens} tokens.")
        return answer.text.strip()

    def plan(self, image: Image, instruction: str) -> plans.Plan | None:
        """Each field's text or fractions of the image; or None, if what the model wrote is malformed."""
        if not self.habits.plan:
            raise UserError("This model has learned no plans. Train a planner on annotations.")
        return plans.parsed(self.ask(plans.question(instruction), image), self.habits.plan)

    def answers(self, questions: Sequence[Question]) -> list[str]:
        return [answer.text.strip() for answer in self.speaker.answer(questions, self.habits.answer_tokens)]


def _checked(image: Image) -> Image:
    image = np.asarray(image)
    if (
        image.dtype != np.uint8
        or image.ndim != 3
        or image.shape[2] != 3
        or not 0 < min(image.shape) <= max(image.shape) <= MAX_SIDE
    ):
        raise UserError(
            f"An image must be uint8 of shape [height, width, 3], with sides up to {MAX_SIDE}, but it is "
            f"{image.dtype} of shape {list(image.shape)}."
        )
    return image


def load_planner(name: PathLike, dtype: str = "auto") -> Planner:
    """A planner's run folder or export, or a SmolVLM, Qwen2.5-VL or LLaVA-OneVision by its folder or hub name."""
    if dtype not in ("auto", "bfloat16", "float32"):
        raise UserError(f"The dtype cannot be {dtype!r}. Choose auto, bfloat16 or float32.")
    model = open_model(name)
    if model.run and (note := model.run.unfinished()):
        log.warning(f"{model.run.path}: {note}")
    return Planner(model, dtype)
