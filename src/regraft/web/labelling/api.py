"""The requests of the page that gives classes and tags."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from regraft.core.errors import RegraftError
from regraft.core.text import canonical
from regraft.web.labelling.images import ImageFolder
from regraft.web.labelling.session import Session
from regraft.web.labelling.views import Views
from regraft.web.labelling.worker import Worker
from regraft.web.local_server import well_formed

_SIDES = {"small": 384, "large": 1600}
_REFIT_SECONDS = 2  # that a grid waits for the model to learn from the last action


class Api:
    """The page's requests. Starlette runs each plain method in a thread of its own."""

    def __init__(self, session: Session, worker: Worker, fit_command: Callable[[], str]) -> None:
        self._session = session
        self._worker = worker
        self._fit_command = fit_command
        self.routes = [
            Route("/api/state", self.state),
            Route("/api/grid", self.grid, methods=["POST"]),
            Route("/api/action", self.action, methods=["POST"]),
            picture_route(session.folder),
        ]

    def state(self, request: Request) -> Response:
        query = request.query_params
        shown = self._positions([int(word) for word in query.get("shown", "").split(",") if word.isdecimal()])
        return JSONResponse(self._state(query.get("tab", ""), shown))

    async def grid(self, request: Request) -> Response:
        with well_formed():
            order = await request.json()
            view, name, passed = _text(order["view"]), _text(order["name"]), self._positions(order.get("passed", []))

        def fill() -> dict[str, Any]:
            self._worker.search(name if view == "search" else "", _REFIT_SECONDS)
            self._worker.wait(_REFIT_SECONDS)
            grid = Views(self._session, self._worker, bool(order.get("isSmall"))).grid(view, name, passed)
            with suppress(RegraftError):  # looking needs no disk, and the next action will say what is wrong with it
                self._session.remember_place(view, name)
            return grid

        return JSONResponse(await run_in_threadpool(fill))

    async def action(self, request: Request) -> Response:
        with well_formed():
            order = await request.json()
            tab, shown = _text(order["tab"]), self._positions(order.get("shown", []))
            perform = self._parsed(tab, order)
        before = self._session.last_step(tab)
        result = await run_in_threadpool(perform)
        state = await run_in_threadpool(self._state, tab, shown)
        return JSONResponse(state | {"result": result, "isStep": self._session.last_step(tab) is not before})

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


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(value)
    return canonical(value)


def _texts(values: object) -> list[str]:
    if not isinstance(values, list):
        raise TypeError(values)
    return [_text(value) for value in values]


def picture_route(folder: ImageFolder) -> Route:
    """Return the route of `image/small/POSITION` and `image/large/POSITION`."""

    def picture(request: Request) -> Response:
        side, image = _SIDES.get(request.path_params["size"]), request.path_params["image"]
        content = folder.jpeg(image, side) if side and image < len(folder) else None
        if content is None:
            raise HTTPException(404, "There is no such image, or it cannot be read.")
        return Response(content, media_type="image/jpeg", headers={"Cache-Control": "private, max-age=3600"})

    return Route("/image/{size}/{image:int}", picture)
