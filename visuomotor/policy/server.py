"""`visuomotor serve`: a policy behind openpi's websocket protocol. docs/serving.md describes it."""

import asyncio
import contextlib
import functools
import hmac
import http
import ipaddress
import logging
import signal
import time
from collections.abc import AsyncIterator
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any

from websockets import CloseCode, ConnectionClosed, Request, Response
from websockets.asyncio import server

from visuomotor.errors import UserError
from visuomotor.policy import protocol

log = logging.getLogger(__name__)

# The library would log a traceback for every port scan and dropped connection.
_QUIET = logging.Logger("websockets", logging.CRITICAL)


def serve(policy: Any, host: str = "127.0.0.1", port: int = 8000, api_key: str = "") -> None:
    """Answers until SIGINT or SIGTERM. `policy` needs `infer` and `metadata`."""

    async def until_stopped() -> None:
        stopped = asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stopped.set)
        async with listening(policy, host, port, api_key):
            await stopped.wait()

    asyncio.run(until_stopped())


@contextlib.asynccontextmanager
async def listening(policy: Any, host: str, port: int, api_key: str = "") -> AsyncIterator[int]:
    """Yields the port. Requests are answered one at a time, in order, on a thread of their own."""
    if not host or not 0 <= port < 2**16:
        raise UserError("The host cannot be empty, and the port must be from 0 to 65535.")
    with ThreadPoolExecutor(1) as worker:
        options: Any = {"compression": None, "max_size": protocol.MAX_MESSAGE_BYTES, "max_queue": 1}
        # Browsers always send an Origin, so no web page can reach a server on loopback.
        options |= {"process_request": functools.partial(_screen, api_key), "origins": [None]}
        try:
            running = await server.serve(
                functools.partial(_converse, policy, worker), host, port, logger=_QUIET, **options
            )
        except OSError as error:
            raise UserError(
                f"Cannot listen on {host}:{port} ({error.strerror}). Choose another --host or --port."
            ) from error
        async with running:
            address, port = next(iter(running.sockets)).getsockname()[:2]
            if not api_key and not ipaddress.ip_address(address).is_loopback:
                log.warning(
                    "Anyone who can reach this port can query the policy. Set VISUOMOTOR_API_KEY to ask for a key."
                )
            log.info(f"Serving on ws://{f'[{host}]' if ':' in host else host}:{port}")
            yield port


def _screen(api_key: str, connection: server.ServerConnection, request: Request) -> Response | None:
    if request.path == "/healthz":
        return connection.respond(http.HTTPStatus.OK, "OK\n")
    given, wanted = (
        text.encode(errors="surrogateescape")
        for text in (",".join(request.headers.get_all("Authorization")), f"Api-Key {api_key}")
    )
    if api_key and not hmac.compare_digest(given, wanted):
        return connection.respond(http.HTTPStatus.UNAUTHORIZED, "This server needs its API key.\n")
    return None


async def _converse(policy: Any, worker: Executor, connection: server.ServerConnection) -> None:
    earlier: dict[str, float] = {}
    with contextlib.suppress(ConnectionClosed):
        await connection.send(protocol.pack(policy.metadata))
        async for message in connection:
            began = time.perf_counter()
            try:
                answer = functools.partial(_answer, policy, str(connection.id), message, earlier)
                reply = await asyncio.get_running_loop().run_in_executor(worker, answer)
            except Exception as error:  # Whatever one request does, the other clients carry on.
                is_theirs = isinstance(error, UserError)
                log.warning(f"A request failed: {str(error)!r}", exc_info=not is_theirs)
                await connection.send(str(error) if is_theirs else "The server failed. Its log has the cause.")
                await connection.close(CloseCode.INTERNAL_ERROR, "The previous frame names the error.")
                return
            await connection.send(reply)
            earlier = {"prev_total_ms": 1e3 * (time.perf_counter() - began)}


def _answer(policy: Any, client: str, message: str | bytes, earlier: dict[str, float]) -> bytes:
    if isinstance(message, str):
        raise UserError("A request must be a binary msgpack frame, and this is text.")
    request, began = protocol.unpack(message), time.perf_counter()
    if isinstance(request, dict):  # No two clients share an episode.
        request[protocol.EPISODE] = f"{client}/{request.get(protocol.EPISODE)!s:.200}"
    reply = policy.infer(request)
    return protocol.pack(reply | {"server_timing": {"infer_ms": 1e3 * (time.perf_counter() - began), **earlier}})
