"""The baselines' stages: what each reads, and what it starts from."""

from collections.abc import Sequence
from typing import Any

import jax

from terra_jax.baselines.univla import Univla
from terra_jax.interface import Batch, Params, State
from terra_jax.stages import Clips
from visuomotor.backbones.text import TextEncoder
from visuomotor.errors import UserError
from visuomotor.train.outline import Outline
from visuomotor.train.run_folder import Run, Span
from visuomotor.train.trainer import Rows, Stage


def baseline_stages(
    run: Run, outlines: Sequence[Outline], clips: Clips, parent: Run | None, text: TextEncoder | None
) -> list[Stage]:
    def stage(span: Span, outline: Outline) -> Stage:
        def prepare(params: Params, state: State) -> tuple[Params, State]:
            origin = parent if span == run.spans[0] else run.pinned()
            return _weights(origin, span, outline.task, (params, state)) if origin else (params, state)

        def batch(n: int, rows: Rows) -> Batch:
            picks = sampler(span.start + n).take(rows)
            features = {"features": clips.features.clean(picks)}
            if text is None or "text" not in outline.batch:
                return features
            places = zip(picks.source, picks.episode, strict=True)
            instructions = [clips.sources[source].dataset[episode].instruction for source, episode in places]
            return features | dict(zip(("text", "text_mask"), text(instructions), strict=True))

        return Stage(span, outline, batch, prepare, clips.features.is_remote)

    sampler = clips.sampler()
    return list(map(stage, run.spans, outlines))


def _weights(origin: Run, span: Span, task: Any, fresh: tuple[Params, State]) -> tuple[Params, State]:
    """Those of the same stage in `origin`, or else what UniVLA's second stage inherits from its first."""
    saved = {one.name: one for one in origin.saved_steps()}
    if span.name in saved:
        return jax.device_get(origin.model(saved[span.name]))
    if isinstance(task, Univla) and "irrelevant" in saved:
        return task.inherit(fresh, jax.device_get(origin.model(saved["irrelevant"])))
    raise UserError(
        f"The run in init_from, {origin.path}, has no first stage. Set --config.steps=0 to tune its second."
    )
