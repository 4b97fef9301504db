"""`serve`: a model in, an address out."""

import os
import re
import time
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np

from regraft.core.errors import RegraftError
from regraft.core.progress import say
from regraft.core.threads import map_ahead
from regraft.data.images.items import HeldItem
from regraft.pipeline.load import ModelOrFolder, opened
from regraft.web.local_server import LOOPBACK, LocalServer
from regraft.web.serving.api import Api
from regraft.web.serving.batcher import Batcher

_TOKEN = "REGRAFT_TOKEN"  # not a flag, as every user of a machine can read its command lines


class ModelServer:
    """A model that is being served at `url`. `close` ends that, and so does leaving a `with` block."""

    def __init__(self, url: str, resources: ExitStack) -> None:
        self.url = url
        self._resources = resources

    def close(self) -> None:
        """Answer the requests that were accepted, and stop."""
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def serve(
    model: ModelOrFolder, *, port: int = 8000, host: str = LOOPBACK, wait: bool = True, device: str = "auto"
) -> ModelServer:
    """Answer over HTTP: `POST /predict` takes an image, or a form of several, and gives the rows of `predict` as JSON.

    The address is printed on stdout once the model is ready. In a browser, it shows a page to try the model on.

    Args:
        model: A model, or its folder or file.
        port: The port. 0 takes any free one.
        host: Where to listen. With any other host than 127.0.0.1, the address ends in a token that every request needs.
            The environment variable REGRAFT_TOKEN sets that token, and then 127.0.0.1 needs it too.
        wait: Serve until Ctrl-C. If False, return at once, and serve until the result is closed.
        device: Where to run a model that is given as a folder.

    Returns:
        The server, with its `url` and a `close()` method. After waiting, it is closed already.

    Raises:
        RegraftError: The model cannot be opened, or the port is taken.

    >>> import json, pathlib, urllib.request, regraft
    >>> photo = next(pathlib.Path("photos/test/down").iterdir()).read_bytes()
    >>> with regraft.serve("model", port=0, wait=False) as server:  # doctest: +ELLIPSIS
    ...     json.load(urllib.request.urlopen(server.url + "predict", photo))[0]["label"]
    http://127.0.0.1:...
    'down'
    """
    token = os.environ.get(_TOKEN, "")
    if token and not re.fullmatch(r"[\w-]{16,}", token, re.ASCII):
        raise RegraftError(f"{_TOKEN} must be 16 or more letters, digits, - or _. Change it, or unset it.")
    if not host:
        raise RegraftError("--host is empty. Leave it out, or make it 0.0.0.0 to listen on every network.")
    with ExitStack() as resources:
        server = resources.enter_context(closing(LocalServer(port, host, has_token=token or host != LOOPBACK)))
        # A thread that has computed keeps its OpenMP workers, and beside those the model's would run a third slower.
        (fitted,) = map_ahead(partial(opened, device=device), [model], 1)
        batcher = resources.enter_context(closing(Batcher(fitted)))  # it is closed first, so all its answers get out
        blank = HeldItem("", np.zeros((64, 64, 3), np.uint8))
        batcher.submit([blank], False, lambda *_: None).result()  # the first image sets the kernels up, and is slow
        server.serve(Api(fitted, batcher).routes, Path(__file__).parent / "page")
        with suppress(KeyboardInterrupt):
            say(
                f"Serving a model for {fitted.task}{'. Ctrl-C ends it' if wait else ''}. Its page, with /predict below:"
            )
            print(server.url, flush=True)
            if not wait:
                return ModelServer(server.url, resources.pop_all())
            while True:
                time.sleep(3600)
    return ModelServer(server.url, resources)
