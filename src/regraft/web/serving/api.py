"""The routes of `serve`. A request brings its images with it: none is read from a path, and none is written."""

import asyncio
import base64
from collections.abc import AsyncGenerator, Callable
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from typing import Any

from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from regraft.core import limits
from regraft.core.errors import RegraftError, look_up, quoted
from regraft.data.images.items import HeldItem
from regraft.networks.encoders.model_files import without_paths
from regraft.tasks.entry import Ability
from regraft.tasks.fitted_model import FittedModel
from regraft.tasks.task import Outputs
from regraft.web.serving.batcher import Answer, Batcher, ClosedError

MOST_IMAGES_A_REQUEST = 1000
# The queue is full at either of these. The bytes include those that are still arriving.
MOST_WAITING_REQUESTS = 256
MOST_HELD_BYTES = 5 * limits.REQUEST_BYTES.most
_PATIENCE_SECONDS = 30  # with an upload that has stalled
_SWITCH = {"true": True, "1": True, "": True, "false": False, "0": False}
_BUSY = "The server has too many requests waiting. Try again in a moment."


class _Refusal(Exception):
    """A status, and the text that goes with it."""


class _FormInMemory(MultiPartParser):
    spool_max_size = limits.REQUEST_BYTES.most  # above this, Starlette would move a file to the disk


class Api:
    """All its methods run in the server's one event loop, so its counts need no lock."""

    def __init__(self, model: FittedModel[Any, Any], batcher: Batcher) -> None:
        self._model = model
        self._task = model.task_definition
        self._batcher = batcher
        self._waiting_requests = self._held_bytes = 0
        self.routes = [
            Route("/health", self.health),
            Route("/model", self.description),
            Route("/predict", self.predict, methods=["POST"]),
            Route("/draw", self.draw, methods=["POST"]),
        ]

    async def health(self, request: Request) -> Response:
        return JSONResponse({"status": "ok", "task": self._model.task})

    async def description(self, request: Request) -> Response:
        model = self._model
        split, best = ("test", model.test) if model.test else ("held-out", model.validation)
        scores = {"validation": model.validation, "test": model.test, "operating_point": model.operating_point}
        return JSONResponse(
            {"task": model.task, "classes": model.classes, "cut": model.cut, "head": model.head}
            | {"summary": [*best.summary(split), *best.caveats()] if best else []}
            | {name: own and without_paths(asdict(own)) for name, own in scores.items()}
        )

    async def predict(self, request: Request) -> Response:
        wants_probabilities = False
        for name, value in request.query_params.items():
            look_up("parameter", name, {"probabilities": None})
            wants_probabilities = look_up("value of probabilities", value.lower(), _SWITCH)
        if wants_probabilities and Ability.PROBABILITIES not in self._task.entry.abilities:
            raise RegraftError(f"A {self._task.entry.model_kind} gives no probabilities. Leave that parameter out.")
        rows = partial(self._rows, wants_probabilities=wants_probabilities)
        return await self._answered(request, rows, False, lambda answers: [row for own in answers for row in own])

    async def draw(self, request: Request) -> Response:
        return await self._answered(request, self._drawn, True, list)

    def _rows(self, name: str, outputs: Outputs | str, number: int, wants_probabilities: bool = False) -> list[Any]:
        if wants_probabilities:
            return [self._task.record(name, outputs)]
        rows = list(map(self._task.fields, self._task.rows(name, outputs, number)))
        return [{"file": name, "error": outputs}] if isinstance(outputs, str) and not rows else rows

    def _drawn(self, name: str, outputs: Outputs | str, number: int) -> dict[str, Any]:
        rows = self._rows(name, outputs, number)
        if isinstance(outputs, str):
            return {"rows": rows, "answer": None, "drawing": None}
        drawing = f"data:image/jpeg;base64,{base64.b64encode(outputs['drawing'].jpeg()).decode()}"
        return {"rows": rows, "answer": self._task.answer_text(outputs), "drawing": drawing}

    async def _answered(self, request: Request, answer: Answer, draw: bool, join: Callable[[Any], Any]) -> Response:
        held, is_received = 0, False

        async def body() -> AsyncGenerator[bytes, None]:
            nonlocal held, is_received
            self._admit(int(request.headers.get("content-length", 0)), 0)
            while not is_received:
                async with asyncio.timeout(_PATIENCE_SECONDS):
                    message = await request.receive()
                chunk, is_received = message.get("body", b""), not message.get("more_body")
                if message["type"] == "http.disconnect":
                    raise _Refusal(400, "The request was cut off.")
                self._admit(held + len(chunk), len(chunk))
                held, self._held_bytes = held + len(chunk), self._held_bytes + len(chunk)
                yield chunk

        try:
            images = await _images_in(request, body())
            return JSONResponse(join(await self._in_turn(images, draw, answer)))
        except TimeoutError:
            raise HTTPException(408, f"No more of the request came for {_PATIENCE_SECONDS} seconds.") from None
        except _Refusal as refusal:
            status, text = refusal.args
            reply = JSONResponse if is_received else _EarlyReply
            return reply({"error": text}, status, {"Retry-After": "1"} if status == 503 else None)
        finally:
            self._held_bytes -= held

    def _admit(self, size: int, more: int) -> None:
        """Refuse a request of that size if it is too large, or if the queue has no room for `more` bytes of it."""
        try:
            limits.REQUEST_BYTES.check(size, "The request")
        except RegraftError as error:
            raise _Refusal(413, str(error)) from None
        if self._waiting_requests >= MOST_WAITING_REQUESTS or self._held_bytes + more > MOST_HELD_BYTES:
            raise _Refusal(503, _BUSY)

    async def _in_turn(self, images: list[HeldItem], draw: bool, answer: Answer) -> list[Any]:
        self._waiting_requests += 1
        try:
            return await asyncio.wrap_future(self._batcher.submit(images, draw, answer))
        except ClosedError:
            raise _Refusal(503, "The server is closing.") from None
        except RegraftError as error:  # the model is damaged, or its device is full: no fault of the request
            raise _Refusal(500, str(error).replace(self._model.name, "The model")) from None
        finally:
            self._waiting_requests -= 1


async def _images_in(request: Request, body: AsyncGenerator[bytes, None]) -> list[HeldItem]:
    """Return the files of a form, or else the body itself. As bytes, they can never be taken for a path."""
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        return [HeldItem("#0", b"".join([chunk async for chunk in body]))]
    try:
        form = await _FormInMemory(request.headers, body, max_files=MOST_IMAGES_A_REQUEST).parse()
    except MultiPartException as error:
        status = 413 if error.message.startswith("Too many") else 400
        raise _Refusal(status, f"The form cannot be read. {error.message}") from None
    images: list[HeldItem] = []
    for field, part in form.multi_items():
        if isinstance(part, str):
            raise _Refusal(400, f"The field {quoted(field)} is text. Send only files, as curl's -F image=@a.jpg does.")
        with part.file as file:
            images.append(HeldItem(part.filename or f"#{len(images)}", file.read()))
    if not images:
        raise _Refusal(400, "The form holds no file. Send one, as curl's -F image=@a.jpg does.")
    return images


class _EarlyReply(JSONResponse):
    """A reply to a request that is still arriving. The rest is read and dropped, or its sender might never see it."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        await send({"type": "http.response.body", "body": self.body, "more_body": True})
        with suppress(TimeoutError):
            async with asyncio.timeout(_PATIENCE_SECONDS):
                while (await receive()).get("more_body"):
                    pass
        await send({"type": "http.response.body"})
