"""The requests of the page on which boxes are drawn and strokes are painted."""

import io
from collections.abc import Callable
from typing import Any

from PIL import Image
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from regraft.core.errors import RegraftError
from regraft.core.text import canonical
from regraft.data.images.reader import UnreadableError, read_image
from regraft.tasks.drawing import colour_of
from regraft.web.labelling.drawing.drawings import Drawings
from regraft.web.labelling.drawing.worker import DrawingWorker
from regraft.web.local_server import well_formed

_JPEG_QUALITY = 92


class DrawingApi:
    """Starlette runs each plain method in a thread of its own."""

    def __init__(self, drawings: Drawings[Any], worker: DrawingWorker, fit_command: Callable[[], str]) -> None:
        self._drawings = drawings
        self._worker = worker
        self._fit_command = fit_command
        self.routes = [
            Route("/api/state", self.state),
            Route("/api/action", self.action, methods=["POST"]),
            Route("/api/offer/{image:int}", self.offer),
            Route("/picture/{image:int}", self.picture),
        ]

    def state(self, request: Request) -> Response:
        """Without a valid `image`, it is the first that is not done. A drawing that is `known` is not sent again."""
        query, drawings = request.query_params, self._drawings
        with drawings.lock:
            word = query.get("image", "")[:12]
            is_valid = word.isdecimal() and int(word) < len(drawings.files)
            image = int(word) if is_valid else [*drawings.waiting(-1, 1), 0][0]
            return JSONResponse(self._state(query.get("tab", ""), image, query.get("known", "")))

    async def action(self, request: Request) -> Response:
        with well_formed():
            order = await request.json()
        return JSONResponse(await run_in_threadpool(self._perform, order))

    def offer(self, request: Request) -> Response:
        return JSONResponse(self._worker.offer(self._position(request.path_params["image"])))

    def picture(self, request: Request) -> Response:
        drawings, image = self._drawings, self._position(request.path_params["image"])
        try:
            with drawings.lock:
                item, size = drawings.item(image), drawings.shown_size(image)
            pixels = read_image(item.content(), max(size), drawings.folder.scale, lambda _: size).pixels
        except UnreadableError as error:
            raise HTTPException(404, canonical(str(error))) from None
        Image.fromarray(pixels).save(encoded := io.BytesIO(), "JPEG", quality=_JPEG_QUALITY, subsampling=0)
        return Response(encoded.getvalue(), media_type="image/jpeg")

    def _perform(self, order: dict[str, Any]) -> dict[str, Any]:
        drawings, result = self._drawings, None
        with drawings.lock:
            with well_formed():
                tab, image, kind = str(order["tab"]), self._position(order["image"]), order["do"]
                try:
                    if kind == "edit":
                        drawings.edit(tab, image, order["seen"], order)
                    elif kind == "undo":
                        image = drawings.undo(tab)
                    elif kind == "add":
                        result = drawings.add_class(order["name"])
                    else:
                        drawings.answer(order["about"], {"restore": True, "agree": False}[kind])
                except UnreadableError as error:
                    raise RegraftError(f"Nothing can be drawn on {drawings.names[image]}: {error}.") from None
            return self._state(tab, image) | {"result": result}

    def _state(self, tab: str, image: int, known: str = "") -> dict[str, Any]:
        drawings, worker = self._drawings, self._worker
        shown: dict[str, Any] = {"position": image, "name": drawings.names[image]}
        try:
            shown |= {"size": drawings.size(image), "revision": drawings.revision(image)}
            shown |= {} if shown["revision"] == known else {"drawing": drawings.view(image)}
        except UnreadableError as error:
            shown |= {"revision": "unreadable", "fault": canonical(str(error))}
        question, classes = drawings.question(), drawings.classes
        return {
            "task": drawings.task,
            "folder": canonical(drawings.folder.path.resolve().name),
            "out": canonical(drawings.path.name),
            "command": canonical(self._fit_command()),
            "classes": [{"name": canonical(name), "colour": colour_of(name, classes)} for name in classes],
            "count": len(drawings.files),
            "done": len(drawings.done),
            "next": [*drawings.waiting(image, 1), None][0],
            "image": shown | {"isHeldOut": image in drawings.held_out},
            "canUndo": drawings.can_undo(tab),
            "question": question and {part: canonical(text) for part, text in question._asdict().items()},
            "generation": worker.generation,
            "isLearning": worker.is_learning,
            "failure": canonical(worker.failure),
        }

    def _position(self, image: object) -> int:
        if not (isinstance(image, int) and 0 <= image < len(self._drawings.files)):
            raise RegraftError("The page named an image that is not in the folder. Reload it.")
        return image
