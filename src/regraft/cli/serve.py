import signal
from typing import Annotated, Any

from typer import Option

import regraft
from regraft.cli import options
from regraft.core.settings import RunSettings


@options.with_flags(RunSettings, "device")
def serve(
    model: options.ModelFolder,
    port: Annotated[int, Option(metavar="N", help="The port. 0 takes any free one.")] = 8000,
    host: Annotated[
        str, Option(metavar="ADDRESS", help="Where to listen, such as 0.0.0.0. Any but the default needs a token.")
    ] = "127.0.0.1",
    **settings: Any,
) -> None:
    """Answer other programs over HTTP.

    Prints an address. POST an image to its /predict, or open it to try the model. Ctrl-C ends it.
    """
    from regraft.pipeline import preflight

    preflight.check_inputs(model=model, device=settings["device"])
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # as a service manager ends it
    regraft.serve(model, port=port, host=host, device=settings["device"] or "auto")
