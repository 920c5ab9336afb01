"""A policy on a server that speaks openpi's protocol, ours or another's."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float
from websockets import WebSocketException
from websockets.sync.client import connect
from websockets.uri import parse_uri

from visuomotor.errors import UserError
from visuomotor.policy import protocol

_PATIENCE_SECONDS = 300  # Another's server may compile on its first request.


class RemotePolicy:
    def __init__(self, url: str, api_key: str = "") -> None:
        self.url, headers = url, {"Authorization": f"Api-Key {api_key}"} if api_key else {}
        self._open = contextlib.ExitStack()
        try:
            parse_uri(url)
        except (ValueError, WebSocketException) as error:
            raise UserError(f"{url} is not an address like ws://127.0.0.1:8000 ({error}).") from error
        with self._reaching():
            options: Any = {
                "compression": None,
                "max_size": protocol.MAX_MESSAGE_BYTES,
                "proxy": None,
                "ping_interval": None,
            }
            self._connection = self._open.enter_context(connect(url, additional_headers=headers, **options))
            self.metadata = self._receive()

    def act(self, observations: Sequence[Mapping[str, Any]]) -> Float[np.ndarray, "batch horizon dim"]:
        chunks = []
        with self._reaching():
            for observation in observations:
                self._connection.send(protocol.pack(observation))
                if not isinstance(actions := self._receive().get("actions"), np.ndarray):
                    raise UserError(f"The server at {self.url} sent no array of `actions`.")
                chunks.append(actions)
        return np.stack(chunks)

    def close(self) -> None:
        self._open.close()

    def _receive(self) -> dict[str, Any]:
        if isinstance(reply := self._connection.recv(_PATIENCE_SECONDS), str):
            raise UserError(f"The server at {self.url} refused a request: {reply[-2000:]}")
        if not isinstance(message := protocol.unpack(reply), dict):
            raise UserError(f"The server at {self.url} does not speak openpi's protocol.")
        return message

    @contextlib.contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except (OSError, WebSocketException) as error:
            raise UserError(
                f"The server at {self.url} does not answer ({error or type(error).__name__}). Start it, check any "
                "VISUOMOTOR_API_KEY, and run the same command again. No episode was counted as failed for this."
            ) from error
