"""How the hosts of one job share work and results. On one host, or outside `cluster.together`, these are plain calls.

Values pass through the key-value store of `jax.distributed`, as JSON with arrays, since a collective on the devices
would time out while one host indexes for an hour. Every host must make the same calls in the same order.
"""

import base64
import contextlib
import dataclasses
import io
import itertools
import json
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from visuomotor.errors import UserError
from visuomotor.settings import differences

T = TypeVar("T")
R = TypeVar("R")

_LONGEST_PAUSE = 0.5
_turns = itertools.count()


@dataclasses.dataclass(frozen=True)
class Group:
    store: Any = None
    index: int = 0
    count: int = 1

    def put(self, key: str, value: Any) -> None:
        self.store.key_value_set(f"visuomotor/{key}", json.dumps(value, default=_encode), allow_overwrite=True)

    def peek(self, key: str) -> list[Any]:
        """The value alone in a list, or an empty list."""
        try:
            return [json.loads(self.store.key_value_try_get(f"visuomotor/{key}"), object_hook=_decode)]
        except RuntimeError as error:
            if "NOT_FOUND" not in str(error):
                raise
            return []

    def report_failure(self, message: str, code: int) -> None:
        """Every host's watcher then ends its process. The first report stands."""
        with contextlib.suppress(RuntimeError):
            if not self.peek("failure"):
                self.put("failure", [message, code])

    def wait_for(self, key: str) -> Any:
        """Polls, so that signals are handled meanwhile. A host that never answers is `cluster`'s to notice."""
        began = time.monotonic()
        while not (found := self.peek(key)):
            time.sleep(min(0.002 + (time.monotonic() - began) / 10, _LONGEST_PAUSE))
        return found[0]


group = Group()  # Replaced by `cluster.together`.


def is_first() -> bool:
    return group.index == 0


def first(work: Callable[[], T], name: str = "") -> T:
    """What `work` returns on the first host, where alone it runs. Off the main thread, a call needs a unique name."""
    if group.count == 1:
        return work()
    key = name or str(next(_turns))
    if not is_first():
        return group.wait_for(key)
    group.put(key, value := work())
    return value


def alone(work: Callable[[], T]) -> T:
    """`first`, for work that would itself share with the other hosts."""

    def unshared() -> T:
        global group
        whole, group = group, Group()
        try:
            return work()
        finally:
            group = whole

    return first(unshared)


def gather(value: T, name: str = "") -> list[T]:
    """Every host's value, in order."""
    if group.count == 1:
        return [value]
    key = name or str(next(_turns))
    group.put(f"{key}/{group.index}", value)
    return first(lambda: [group.wait_for(f"{key}/{host}") for host in range(group.count)], f"{key}/all")


def barrier(name: str = "") -> None:
    gather(None, name)


def mine(items: Sequence[T], dealt: int = 0) -> Sequence[T]:
    """This host's share, after `dealt` earlier items."""
    return items[(group.index - dealt) % group.count :: group.count]


def divided(work: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
    """`map`, with each item done by one host and every result known to all."""
    shares = gather([work(item) for item in mine(items)])
    return (shares[number % group.count][number // group.count] for number in range(len(items)))


def ending_the_job(work: Callable[[T], R]) -> Callable[[T], R]:
    """For background work, whose error would otherwise lie unseen while the other hosts wait for this one."""
    own = group

    def guarded(item: T) -> R:
        try:
            return work(item)
        except Exception as error:
            if own.count > 1:
                own.report_failure(f"host {own.index} failed: {error}", 1)
            raise

    return guarded


def require_same(values: dict[str, Any], remedy: str) -> None:
    theirs = first(lambda: values)
    if changes := differences(theirs, json.loads(json.dumps(values))) if not is_first() else "":
        raise UserError(f"Host {group.index} differs from host 0. {remedy}{changes}")
    barrier()


def _encode(array: Any) -> Any:
    np.save(data := io.BytesIO(), array, allow_pickle=False)
    return {"ndarray": base64.b64encode(data.getvalue()).decode()}


def _decode(value: dict[str, Any]) -> Any:
    return np.load(io.BytesIO(base64.b64decode(value["ndarray"]))) if list(value) == ["ndarray"] else value
