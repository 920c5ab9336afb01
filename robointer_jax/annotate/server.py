"""Serves the review page to this machine alone, under an address that other users and other sites cannot guess."""

import asyncio
import contextlib
import functools
import secrets
import socket
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any

import pydantic
from aiohttp import web

from robointer_jax.annotate.background import Background
from robointer_jax.annotate.project import Conflict, Project
from robointer_jax.annotate.views import Views
from robointer_jax.sheet import Marks
from visuomotor.errors import UserError, first_fault

HOST = "127.0.0.1"
MAX_EDIT_BYTES = 2**20
_PAGE = Path(__file__).parent / "page"
_FILES = {"": "text/html", "style.css": "text/css"} | dict.fromkeys(
    ("main.js", "store.js", "paint.js"), "text/javascript"
)
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; frame-ancestors 'none'; base-uri 'none'; form-action 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class _Edit(pydantic.BaseModel, extra="forbid"):
    revision: int
    marks: Marks


@web.middleware
async def _guard(request: web.Request, handler: Any) -> web.StreamResponse:
    """Any port may be named, since a tunnel changes it. Another host's name means that its DNS points here."""
    if request.host.rsplit(":", 1)[0] not in (HOST, "localhost"):
        raise web.HTTPForbidden(text=f"Open this page at {HOST} or localhost.")
    if request.method != "GET" and request.headers.get("Origin", own := f"http://{request.host}") != own:
        raise web.HTTPForbidden(text="Only the review page itself may edit.")
    try:
        response = await handler(request)
    except pydantic.ValidationError as error:
        response = web.Response(status=400, text=f"This edit cannot be saved: {first_fault(error, skipped=1)}.")
    except (UserError, OSError) as error:
        status = 409 if isinstance(error, Conflict) else 500 if isinstance(error, OSError) else 400
        response = web.Response(status=status, text=str(error))
    response.headers.update(_HEADERS)
    response.headers.setdefault("Cache-Control", "no-store")
    return response


def _application(project: Project, background: Background, secret: str) -> web.Application:
    views = Views(project, background)

    def place(request: web.Request) -> list[Any]:
        """The episode's key, and any frame."""
        if (key := request.match_info.get("key")) is None:
            return []
        if key not in project.summaries or (frame := int(request.match_info.get("frame", 0))) >= len(
            project.episodes[key]
        ):
            raise web.HTTPNotFound(text="There is no such episode or frame.")
        return [key, frame][: len(request.match_info)]

    def showing(view: Callable[..., Any], kind: str = "") -> Any:
        async def handle(request: web.Request) -> web.Response:
            shown = await asyncio.to_thread(view, *place(request))
            headers = {"Cache-Control": "private, max-age=3600"} if view == views.frame else {}
            return web.Response(body=shown, content_type=kind, headers=headers) if kind else web.json_response(shown)

        return handle

    async def save(request: web.Request) -> web.Response:
        [key], edit = place(request), _Edit.model_validate_json(await request.read())
        sheet = await asyncio.to_thread(project.edit, key, edit.marks, edit.revision)
        background.wake(key)
        return web.json_response({"revision": sheet.revision})

    application = web.Application(middlewares=[_guard], client_max_size=MAX_EDIT_BYTES)
    episode, frame = f"/{secret}/episodes/{{key}}", "{frame:[0-9]{1,6}}"
    files = {name: functools.partial(Path.read_bytes, _PAGE / (name or "index.html")) for name in _FILES}
    application.add_routes(
        [
            *(web.get(f"/{secret}/{name}", showing(files[name], kind)) for name, kind in _FILES.items()),
            web.get(f"/{secret}/episodes", showing(views.listing)),
            web.get(episode, showing(views.episode)),
            web.put(episode, save),
            web.get(f"{episode}/status", showing(views.status)),
            web.get(f"{episode}/frames/{frame}", showing(views.frame, "image/jpeg")),
            web.get(f"{episode}/masks/{frame}", showing(views.masks, "image/png")),
        ]
    )
    return application


@contextlib.asynccontextmanager
async def listening(project: Project, port: int) -> AsyncIterator[str]:
    """Yields the page's address. Port 0 is any that is free."""
    try:
        listener = socket.create_server((HOST, port))
    except (OSError, OverflowError) as error:
        raise UserError(f"Cannot listen on port {port} ({error}). Choose another --port, or 0 for any.") from error
    secret = secrets.token_urlsafe(16)
    with listener, contextlib.closing(Background(project.measurer)) as background:
        runner = web.AppRunner(_application(project, background, secret), access_log=None, shutdown_timeout=2)
        await runner.setup()
        try:
            await web.SockSite(runner, listener).start()
            yield f"http://{HOST}:{listener.getsockname()[1]}/{secret}/"
        finally:
            await runner.cleanup()


def review(project: Project, port: int) -> None:
    """Until Ctrl-C."""

    async def serve() -> None:
        async with listening(project, port) as address:
            print(f"Review at {address}\nEach edit is saved at once. Ctrl-C stops.", flush=True)
            await asyncio.Event().wait()

    with contextlib.suppress(KeyboardInterrupt):
        asyncio.run(serve())
