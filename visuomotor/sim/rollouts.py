"""The closed loop: environments side by side, one batched query for all of them, then a few steps of each."""

import contextlib
import dataclasses
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from jaxtyping import Float

from visuomotor.data.images import Image
from visuomotor.errors import UserError
from visuomotor.policy.protocol import EPISODE


class Actor(Protocol):
    @property
    def metadata(self) -> Mapping[str, Any]: ...

    def act(self, observations: Sequence[Mapping[str, Any]]) -> Float[np.ndarray, "batch horizon dim"]: ...


class Environment(Protocol):
    def reset(self, number: int) -> None:
        """To an episode that depends on nothing that ran before it."""

    def observe(self) -> dict[str, Any]:
        """A request, with openpi's keys."""

    def picture(self) -> Image: ...

    def step(self, action: Float[np.ndarray, " dim"]) -> bool:
        """Whether the task is solved."""

    def close(self) -> None: ...


@dataclasses.dataclass(frozen=True)
class Suite:
    """A protocol, with every choice made."""

    groups: dict[str, str]  # The row of the results in which each task counts.
    episodes: int
    max_steps: int
    replan: int  # 0 for the whole chunk.
    action_dim: int
    environments: int
    make: Callable[[str], Environment]


class Trial(NamedTuple):
    task: str
    number: int


class Outcome(NamedTuple):
    trial: Trial
    success: bool
    steps: int
    film: list[Image]


def run(actor: Actor, suite: Suite, trials: Sequence[Trial], filmed: Callable[[Trial], bool]) -> Iterator[Outcome]:
    """Outcomes as they finish. Each environment takes a run of neighbouring trials, so that few change their task."""
    finished: list[Outcome] = []
    shares = np.array_split(np.arange(len(trials)), suite.environments)
    with contextlib.ExitStack() as stack:
        players = [_play(suite, [trials[n] for n in share], filmed, finished) for share in shares if len(share)]
        waiting = {stack.enter_context(contextlib.closing(player)): next(player) for player in players}
        while waiting:
            chunks = _checked(actor.act(list(waiting.values())), suite)
            for player, chunk in zip(list(waiting), chunks, strict=True):
                try:
                    waiting[player] = player.send(chunk)
                except StopIteration:
                    del waiting[player]
            yield from finished
            finished.clear()


def _play(suite: Suite, trials: Sequence[Trial], filmed: Callable[[Trial], bool], finished: list[Outcome]) -> Any:
    """Yields an observation whenever it needs a chunk."""
    task = None
    with contextlib.ExitStack() as stack:
        for trial in trials:
            if trial.task != task:
                stack.close()
                environment, task = suite.make(trial.task), trial.task
                stack.callback(environment.close)
            environment.reset(trial.number)
            plan: list[np.ndarray] = []
            success, steps, film, own = False, 0, [], {EPISODE: uuid.uuid4().hex}
            while not success and steps < suite.max_steps:
                plan = plan or list((yield environment.observe() | own))
                success, steps = environment.step(plan.pop(0)), steps + 1
                film += [environment.picture()] if filmed(trial) else []
            finished.append(Outcome(trial, bool(success), steps, film))


def _checked(chunks: np.ndarray, suite: Suite) -> Float[np.ndarray, "batch replan dim"]:
    if chunks.ndim != 3 or chunks.dtype.kind != "f" or chunks.shape[2] != suite.action_dim or not chunks.size:
        raise UserError(
            f"The policy's chunks are {chunks.dtype} of shape {list(chunks.shape[1:])}, and this suite takes "
            f"[steps, {suite.action_dim}]. Give a policy that was trained on its data."
        )
    if chunks.shape[1] < suite.replan:
        raise UserError(f"The policy's chunks have {chunks.shape[1]} steps. Set --replan to that or less.")
    if not np.isfinite(chunks).all():
        raise UserError("The policy's actions are not finite. No episode was counted as failed for this.")
    return chunks[:, : suite.replan or None]
