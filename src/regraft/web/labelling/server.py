"""The web server of the labelling page. It answers only on this machine, and only to whoever has its address."""

import os
import secrets
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Mount, Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from regraft.core.errors import RegraftError
from regraft.core.text import canonical
from regraft.web.labelling.session import Session
from regraft.web.labelling.views import Views
from regraft.web.labelling.worker import Worker

_LOOPBACK = "127.0.0.1"
_PAGE = Path(__file__).parent / "page"
# Stated here, because on Windows the types that Python guesses come from the registry, and may be wrong.
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_SIDES = {"small": 384, "large": 1600}
_REFIT_SECONDS = 2  # that a grid waits for the model to learn from the last action
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


class Server:
    """Listens on a loopback port from the moment it is made, and answers from a thread once `serve` is called."""

    def __init__(self, port: int) -> None:
        if not isinstance(port, int) or not 0 <= port <= 65535:
            raise RegraftError(f"--port is {port!r}. Make it a number up to 65535, or leave it out for any free one.")
        # With the protocol named, asyncio sends small answers at once instead of 40 ms later.
        try:
            with socket.create_server((_LOOPBACK, port)) as listening:
                self._socket = socket.socket(listening.family, listening.type, socket.IPPROTO_TCP, listening.detach())
        except OSError as error:
            raise RegraftError(
                f"Cannot listen on port {port}: {os.strerror(error.errno or 0)}. Leave --port out for any free one."
            ) from None
        self._port = self._socket.getsockname()[1]
        self._token = secrets.token_hex(16)
        self._running: tuple[uvicorn.Server, threading.Thread] | None = None
        self.url = f"http://{_LOOPBACK}:{self._port}/{self._token}/"

    def serve(self, session: Session, worker: Worker, fit_command: Callable[[], str]) -> None:
        api = _Api(session, worker, fit_command)
        routes = [
            Route("/api/state", api.state),
            Route("/api/grid", api.grid, methods=["POST"]),
            Route("/api/action", api.action, methods=["POST"]),
            Route("/image/{size}/{image:int}", api.image),
            Route("/", _page_file),
            Route("/{name}", _page_file),
        ]
        app = Starlette(routes=[Mount(f"/{self._token}", routes=routes)], exception_handlers={RegraftError: _refusal})
        config = uvicorn.Config(
            _Guard(app, self._port, self._token),
            log_config=None,
            access_log=False,
            lifespan="off",
            ws="none",
            proxy_headers=False,
            timeout_graceful_shutdown=2 * _REFIT_SECONDS,
        )
        server = uvicorn.Server(config)
        thread = threading.Thread(target=server.run, args=([self._socket],), name="regraft-label-server", daemon=True)
        thread.start()
        self._running = server, thread

    def close(self) -> None:
        if self._running:
            server, thread = self._running
            server.should_exit = True
            thread.join()
        self._socket.close()


class _Guard:
    """Refuses what does not come from our own page: other sites in the same browser, and other users of the machine."""

    def __init__(self, app: ASGIApp, port: int, token: str) -> None:
        self._app = app
        self._hosts = {f"{_LOOPBACK}:{port}", f"localhost:{port}"}
        self._token = token.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in _HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        refusal = PlainTextResponse("Open the whole address that `regraft label` printed.", 403)
        await (self._app if self._allows(scope) else refusal)(scope, receive, send_with_headers)

    def _allows(self, scope: Scope) -> bool:
        headers = Headers(scope=scope)
        host = headers.get("host")
        token = scope["raw_path"].removeprefix(b"/").partition(b"/")[0]
        is_own_origin = headers.get("origin") in (None, f"http://{host}")
        return host in self._hosts and is_own_origin and secrets.compare_digest(token, self._token)


class _Api:
    """The page's requests. Starlette runs each plain method in a thread of its own."""

    def __init__(self, session: Session, worker: Worker, fit_command: Callable[[], str]) -> None:
        self._session = session
        self._worker = worker
        self._fit_command = fit_command

    def state(self, request: Request) -> Response:
        query = request.query_params
        shown = self._positions([int(word) for word in query.get("shown", "").split(",") if word.isdecimal()])
        return JSONResponse(self._state(query.get("tab", ""), shown))

    async def grid(self, request: Request) -> Response:
        with _well_formed():
            order = await request.json()
            view, name, passed = _text(order["view"]), _text(order["name"]), self._positions(order.get("passed", []))

        def fill() -> dict[str, Any]:
            self._worker.wait(_REFIT_SECONDS)
            grid = Views(self._session, self._worker, bool(order.get("isSmall"))).grid(view, name, passed)
            with suppress(RegraftError):  # looking needs no disk, and the next action will say what is wrong with it
                self._session.remember_place(view, name)
            return grid

        return JSONResponse(await run_in_threadpool(fill))

    async def action(self, request: Request) -> Response:
        with _well_formed():
            order = await request.json()
            tab, shown = _text(order["tab"]), self._positions(order.get("shown", []))
            perform = self._parsed(tab, order)
        before = self._session.last_step(tab)
        result = await run_in_threadpool(perform)
        state = await run_in_threadpool(self._state, tab, shown)
        return JSONResponse(state | {"result": result, "isStep": self._session.last_step(tab) is not before})

    def image(self, request: Request) -> Response:
        side, image = _SIDES.get(request.path_params["size"]), request.path_params["image"]
        content = self._session.folder.jpeg(image, side) if side and image < len(self._session.folder) else None
        if content is None:
            return PlainTextResponse("There is no such image, or it cannot be read.", 404)
        return Response(content, media_type="image/jpeg", headers={"Cache-Control": "private, max-age=3600"})

    def _parsed(self, tab: str, order: dict[str, Any]) -> Callable[[], object]:
        """Return the call that an action stands for, once its arguments are known to be of the right kinds."""
        session = self._session
        name, new_name = _text(order.get("name", "")), _text(order.get("newName", ""))
        images, seen = self._positions(order.get("images", [])), self._labels(order.get("seen", []))
        labels = {image: names or [] for image, names in self._labels(order.get("labels", [])).items()}
        actions: dict[str, Callable[[], object]] = {
            "label": lambda: session.label(tab, labels, seen),
            "clear": lambda: session.label(tab, dict.fromkeys(images), seen),
            "keep": lambda: session.keep(tab, images),
            "accept": lambda: session.accept(tab, name, labels, rejected=images),
            "skip": lambda: session.skip(tab, images),
            "add": lambda: session.add_class(tab, name),
            "rename": lambda: session.rename(tab, name, new_name),
            "merge": lambda: session.rename(tab, name, new_name, may_merge=True),
            "restore": lambda: session.answer(name, restores=True),
            "agree": lambda: session.answer(name, restores=False),
            "remove": lambda: session.remove_class(tab, name),
            "undo": lambda: session.undo(tab),
        }
        return actions[order["do"]]

    def _state(self, tab: str, shown: list[int]) -> dict[str, Any]:
        session, problem = self._session, ""
        try:
            session.refresh()
        except RegraftError as error:
            problem = canonical(str(error))
        views, question = Views(session, self._worker), session.table.question
        return views.summary() | {
            "tiles": views.tiles(shown),
            "isTags": session.is_tags,
            "folder": canonical(session.folder.path.resolve().name),
            "table": canonical(session.table.path.name),
            "command": canonical(self._fit_command()),
            "place": session.place,
            "canUndo": session.last_step(tab) is not None,
            "question": question and {part: canonical(text) for part, text in question._asdict().items()},
            "problem": problem,
        }

    def _positions(self, images: list[Any]) -> list[int]:
        if not all(isinstance(image, int) and 0 <= image < len(self._session.folder) for image in images):
            raise RegraftError("The page named an image that is not in the folder. Reload it.")
        return list(map(int, images))

    def _labels(self, pairs: list[Any]) -> dict[int, list[str] | None]:
        return {self._positions([image])[0]: None if names is None else _texts(names) for image, names in pairs}


@contextmanager
def _well_formed() -> Iterator[None]:
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise RegraftError("The page sent something that is no action. Reload it.") from None


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(value)
    return canonical(value)


def _texts(values: object) -> list[str]:
    if not isinstance(values, list):
        raise TypeError(values)
    return [_text(value) for value in values]


def _page_file(request: Request) -> Response:
    files = {path.name: path for path in _PAGE.iterdir() if path.suffix in _MEDIA_TYPES}
    path = files.get(request.path_params.get("name", "index.html"))
    if path is None:
        return PlainTextResponse("There is no such page.", 404)
    return Response(path.read_bytes(), media_type=_MEDIA_TYPES[path.suffix])


def _refusal(request: Request, error: Exception) -> Response:
    return JSONResponse({"error": canonical(str(error))}, 400)
