"""The web server behind every page: it listens, keeps strangers out, and serves the page's files and its routes."""

import ipaddress
import os
import secrets
import socket
import stat
import threading
import webbrowser
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import uvicorn
from starlette.applications import Starlette
from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import BaseRoute, Mount, Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from regraft.core.errors import RegraftError
from regraft.core.files import staging_in
from regraft.core.text import canonical

LOOPBACK = "127.0.0.1"
_SHARED_FILES = Path(__file__).parent / "static"
# Stated here, because on Windows the types that Python guesses come from the registry, and may be wrong.
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_CLOSING_SECONDS = 4  # for the requests that are under way
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' blob: data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


class LocalServer:
    """Listens from the moment it is made, and answers from a thread between `serve` and `close`.

    With `has_token`, its `url` ends in a random word, without which other users of the machine get no answer.
    Text is taken as that word.
    """

    def __init__(self, port: int, host: str = LOOPBACK, *, has_token: bool | str = True) -> None:
        self._socket = _listening(host, port)
        address, port = self._socket.getsockname()[:2]
        name = f"[{host}]" if ":" in host else host
        # Another site can point its own name at this machine. On a network, we cannot know all the rightful names.
        self._names = {LOOPBACK, "localhost", name.lower()} if ipaddress.ip_address(address).is_loopback else None
        token = secrets.token_hex(16) if has_token is True else has_token
        self._root = f"/{token}" if token else ""
        self._closing = ExitStack()
        self._closing.enter_context(self._socket)
        self.url = f"http://{name}:{port}{self._root}/"

    def serve(self, routes: Sequence[BaseRoute], page: Path) -> None:
        """Answer the routes, and serve the files in the folder `page` and the shared ones beside them.

        A `RegraftError` in a route becomes status 400, and every refusal has the body `{"error": TEXT}`.
        """
        paths = [*_SHARED_FILES.iterdir(), *page.iterdir()]
        files = [_file_route(path) for path in paths if path.suffix in _MEDIA_TYPES]
        app = Starlette(
            routes=[Mount(self._root, routes=[*routes, *files])],
            exception_handlers=dict.fromkeys((RegraftError, HTTPException, Exception), _refusal),
        )
        config = uvicorn.Config(
            _Guard(app, self._names, self._root),
            log_config=None,
            access_log=False,
            lifespan="off",
            ws="none",
            proxy_headers=False,
            timeout_graceful_shutdown=_CLOSING_SECONDS,
        )
        server = uvicorn.Server(config)
        thread = threading.Thread(target=server.run, args=([self._socket],), name="regraft-server", daemon=True)
        thread.start()
        self._closing.callback(thread.join)
        self._closing.callback(setattr, server, "should_exit", True)

    def open_browser(self, folder: Path) -> None:
        """Open the page. A token goes through a private file, as every user can read a browser's command line.

        That file lies in one of the user's folders, because Ubuntu's browsers may not read the temporary one.
        """
        if not self._root or os.name == "nt":  # on Windows, only administrators can read it
            webbrowser.open(self.url)
            return
        with suppress(OSError):  # the address has been printed
            private = self._closing.enter_context(staging_in(folder))
            if not private.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO):  # some file systems have no permissions
                (private / "open.html").write_text(f'<meta http-equiv="refresh" content="0; url={self.url}">')
                webbrowser.open((private / "open.html").as_uri())

    def close(self) -> None:
        self._closing.close()


@contextmanager
def well_formed() -> Iterator[None]:
    """Turn whatever goes wrong while a page's JSON is taken apart into a refusal."""
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise RegraftError("The page sent something that is no action. Reload it.") from None


class _Guard:
    """Refuses other sites in the same browser, and whoever lacks the token."""

    def __init__(self, app: ASGIApp, names: set[str] | None, root: str) -> None:
        self._app = app
        self._names = names
        self._root = root.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in _HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        refusal = JSONResponse({"error": "Use the whole address that regraft printed."}, 403)
        await (self._app if self._allows(scope) else refusal)(scope, receive, send_with_headers)

    def _allows(self, scope: Scope) -> bool:
        headers = Headers(scope=scope)
        host = headers.get("host", "")
        name, colon, port = host.rpartition(":")  # a tunnel may have another port than ours
        is_own_name = self._names is None or (name if colon and port.isdecimal() else host).lower() in self._names
        is_own_origin = headers.get("origin") in (None, f"http://{host}", f"https://{host}")
        has_token = secrets.compare_digest(scope["raw_path"][: len(self._root)], self._root)
        return is_own_name and is_own_origin and has_token


def _listening(host: str, port: int) -> socket.socket:
    if not isinstance(port, int) or not 0 <= port <= 65535:
        raise RegraftError(f"--port is {port!r}. Make it a number up to 65535, or 0 for any free one.")
    try:
        with socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET) as made:
            # With the protocol named, asyncio sends small answers at once instead of 40 ms later.
            return socket.socket(made.family, made.type, socket.IPPROTO_TCP, made.detach())
    except OSError as error:
        reason = (error.strerror or str(error)).partition(" (while")[0]
        cure = "Choose another --port." if host == LOOPBACK else "Check --host, or choose another --port."
        raise RegraftError(f"Cannot listen on port {port} of {host}: {reason}. {cure}") from None


def _file_route(path: Path) -> Route:
    def answer(request: Request) -> Response:
        return Response(path.read_bytes(), media_type=_MEDIA_TYPES[path.suffix])

    return Route("/" + path.name.removesuffix("index.html"), answer)


def _refusal(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return JSONResponse({"error": error.detail}, error.status_code, error.headers)
    if isinstance(error, RegraftError):
        return JSONResponse({"error": canonical(str(error))}, 400)
    return JSONResponse({"error": "The server has failed. See the terminal."}, 500)
