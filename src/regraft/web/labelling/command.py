"""`label`: from a folder without labels to the table, boxes or masks that `fit` takes."""

import itertools
import os
import shlex
import subprocess
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from regraft.core.budget import interval_in
from regraft.core.errors import RegraftError, some
from regraft.core.files import PathLike, held_lock, new_file, writing_errors_named
from regraft.core.progress import say, warn
from regraft.core.settings import FitSettings
from regraft.core.text import counted
from regraft.data.images.clips import SECONDS_BETWEEN_EXAMPLES
from regraft.data.tables.columns import ANY_COLUMNS, column_key
from regraft.data.tables.table_files import read_table_file
from regraft.web.labelling.api import Api
from regraft.web.labelling.drawing.api import DrawingApi
from regraft.web.labelling.drawing.box_file import BoxFile
from regraft.web.labelling.drawing.mask_folder import LEGEND, MaskFolder
from regraft.web.labelling.drawing.worker import DrawingWorker
from regraft.web.labelling.images import ImageFolder
from regraft.web.labelling.session import Notes, Session
from regraft.web.labelling.table import LabelTable, check_writable, hidden_beside
from regraft.web.labelling.worker import Worker
from regraft.web.local_server import LocalServer

if TYPE_CHECKING:
    from regraft.pipeline.load import ModelOrFolder
    from regraft.tasks.fitted_model import FittedModel

_USUAL_OUT = {
    "classification": "labels.csv",
    "multilabel": "labels.csv",
    "detection": "boxes.json",
    "segmentation": "masks",
}
_DRAWINGS: dict[str, type[BoxFile | MaskFolder]] = {"detection": BoxFile, "segmentation": MaskFolder}
_HERE = Path(__file__).parent


class LabellingPage:
    """A labelling page that is being served. `close` ends it, and so does leaving a `with` block.

    Attributes:
        url: The page's address. Whoever has it, on this machine, can see the images and change the labels.
        table: The file in which the labels are saved, or the folder of masks.
    """

    def __init__(self, url: str, table: Path, session: object, worker: object, resources: ExitStack) -> None:
        self.url = url
        self.table = table
        self._session = session
        self._worker = worker
        self._resources = resources

    def close(self) -> None:
        """Stop serving the page. Every label is saved already."""
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def label(
    images: PathLike,
    out: PathLike | None = None,
    *,
    classes: Sequence[str] | str = (),
    task: Literal["classification", "multilabel", "detection", "segmentation"] | None = None,
    model: "ModelOrFolder | None" = None,
    every: str | float = SECONDS_BETWEEN_EXAMPLES,
    words: bool | None = None,
    port: int = 0,
    browser: bool = True,
    wait: bool = True,
    encoder: PathLike | None = None,
    size: int | None = None,
    device: str | None = None,
) -> LabellingPage:
    """Label a folder of images on a page in your browser, with a model that learns as you go and offers labels.

    The page's address is printed on stdout. Every label is saved at once, in a form for `regraft.fit(labels=...)`.

    Args:
        images: A folder of images or clips, or one clip.
        out: A .csv table, a COCO .json file of boxes, or a folder of masks: by default labels.csv, boxes.json or masks.
            If it exists, labelling goes on from it, and whatever you do not change is kept.
        classes: Names to start with, as a list or joined by commas. More can be added on the page.
        task: "classification" for one class an image, "multilabel" for any number of tags, "detection" for boxes, or
            "segmentation" for strokes. By default it is the model's or the table's, and otherwise classification.
        model: A fitted model or its folder, whose answers are offered for review.
        every: The time between the frames that are taken of a clip, such as "0.5s".
        words: Find images by the classes' names and by a search. This downloads SigLIP, 800 MB, when first needed.
            By default it is on unless you name an `encoder`.
        port: The port on this machine. 0 takes any free one.
        browser: Open the page in the default browser.
        wait: Serve the page until Ctrl-C. If False, return at once, and serve it until the result is closed.
        encoder: The network that compares the images, as for `fit`.
        size: The side in pixels at which that network sees them.
        device: Where to run it.

    Returns:
        The page, with its `url`, its `table` and a `close()` method. After waiting, it is closed already.

    Raises:
        RegraftError: The folder has no readable image, `out` cannot be read or written or is being labelled
            already, the port is taken, or the model is for another task.

    >>> import regraft
    >>> with regraft.label("photos/train", "labels.csv", browser=False, wait=False, encoder="model") as page:
    ...     page.table.name  # doctest: +ELLIPSIS
    http://127.0.0.1:...
    'labels.csv'
    """
    settings = FitSettings.from_layers({"encoder": encoder, "size": size, "device": device})
    if task not in (None, *_USUAL_OUT):
        raise RegraftError(f"The page cannot label for --task {task}. Choose from: {some(_USUAL_OUT)}.")
    if isinstance(classes, str):
        classes = [name for name in classes.split(",") if name.strip()]
    fitted = None if model is None else _opened(model, task, settings.device)
    chosen = fitted.task if fitted else task
    out = _USUAL_OUT[chosen or "classification"] if out is None else out
    path = _path_for(out, chosen).resolve()  # so that a link stays a link
    folder = ImageFolder(images, interval_in(every))
    names = [*map(str, classes), *(fitted.classes if fitted else ())]

    with ExitStack() as resources:
        session: Session | BoxFile | MaskFolder
        worker: Worker | DrawingWorker
        if chosen in _DRAWINGS:
            session = _DRAWINGS[chosen](folder, path)
            _claim(path / LEGEND if isinstance(session, MaskFolder) else path, resources)
            for name in names:
                session.add_class(name)
            server = resources.enter_context(closing(LocalServer(port)))
            worker = resources.enter_context(closing(DrawingWorker(session, settings, fitted)))
            fit_command = partial(_fit_command, images, out, False)
            routes, page = DrawingApi(session, worker, fit_command).routes, _HERE / "drawing" / "page"
        else:
            _claim(path, resources)
            session = _session_on(folder, path, chosen, names)
            server = resources.enter_context(closing(LocalServer(port)))
            has_words = encoder is None if words is None else words
            worker = resources.enter_context(closing(Worker(session, settings, fitted, has_words)))
            fit_command = partial(_fit_command, images, out, session.is_tags)
            routes, page = Api(session, worker, fit_command).routes, _HERE / "page"
        resources.callback(server.close)  # the page must hear of the end at once, though the worker may take seconds
        if isinstance(worker, DrawingWorker):
            resources.callback(worker.stop)
        server.serve(routes, page)

        with suppress(KeyboardInterrupt):
            count = len(folder) if isinstance(session, Session) else len(session.files)
            say(f"Labelling {counted(count, 'image')} into {out}{'. Ctrl-C ends it' if wait else ''}. Open:")
            print(server.url, flush=True)
            if browser:
                server.open_browser(path.parent)
            if not wait:
                return LabellingPage(server.url, path, session, worker, resources.pop_all())
            while True:
                time.sleep(3600)
    if isinstance(session, Session):
        count, question, copy = len(session.snapshot.labels), session.table.question, hidden_beside(path, "copy")
    else:
        count, question, copy = len(session.done), session.question(), None
    if question:
        warn(f"{question.text.partition('. ')[0]}. Its last good copy is {copy or 'hidden beside it'}.")
    else:
        say(f"\n{out} has {counted(count, 'labelled image')}." + (f" Next:\n{fit_command()}" if count else ""))
    return LabellingPage(server.url, path, session, worker, resources)


def _path_for(out: PathLike, task: str | None) -> Path:
    if task != "segmentation":
        return new_file(out, [".json" if task == "detection" else ".csv"], overwrite=True)
    path = Path(out).expanduser()
    if not path.is_dir() and (path.exists() or path.suffix.lower() in (".csv", ".json", ".png")):
        raise RegraftError(f"Cannot write masks to {path}. Name a folder.")
    return path


def _session_on(folder: ImageFolder, path: Path, task: str | None, classes: list[str]) -> Session:
    notes = Notes.beside(path)
    table = LabelTable(path, folder, _is_tags(task, notes, path))
    session = Session(folder, table, notes, classes)
    if strangers := [name for name in table.entries if name not in folder.positions]:
        warn(f"{path.name} names images that are not in {folder.path}: {some(strangers)}. Their rows are kept.")
    return session


def _opened(model: "ModelOrFolder", task: str | None, device: str) -> "FittedModel[Any, Any]":
    from regraft.pipeline.load import opened

    fitted = opened(model, device)
    if fitted.task not in _USUAL_OUT:
        raise RegraftError(f"The page cannot label for {fitted.task}, which this model is for. Leave --model out.")
    if task not in (None, fitted.task):
        raise RegraftError(f"The model is for {fitted.task}, and --task is {task}. Leave one of them out.")
    return fitted


def _is_tags(task: str | None, notes: Notes, path: Path) -> bool:
    """Return whether images get tags: as the user says, else as last time, else as the table's header suggests."""
    if task is None and notes.is_tags is None:
        with suppress(RegraftError):  # opening the table says what is wrong with it
            return bool({"labels", "tags"} & set(map(column_key, read_table_file(path, ANY_COLUMNS)[0].header)))
    is_tags = bool(notes.is_tags) if task is None else task == "multilabel"
    if path.exists() and notes.is_tags and not is_tags:
        raise RegraftError(f"{path} holds tags, so it cannot take one class an image. Choose another --out.")
    return is_tags


def _claim(table: Path, resources: ExitStack) -> None:
    """Keep other `label` commands away from a table. The system frees the lock if this process is killed."""
    check_writable(table)
    with writing_errors_named(table):
        table.parent.mkdir(parents=True, exist_ok=True)
        try:
            resources.enter_context(held_lock(hidden_beside(table, "lock")))
        except TimeoutError:
            raise RegraftError(f"Another `regraft label` is writing {table}. Use its page, or end it first.") from None


def _fit_command(images: PathLike, out: PathLike, is_tags: bool) -> str:
    """Return the command that fits a model, into a folder that does not exist yet."""
    folder, table = os.path.expanduser(images), os.path.expanduser(out)
    words = ["regraft", "fit", folder, "--labels", table, *(["--task", "multilabel"] if is_tags else [])]
    names = ("model" if number == 1 else f"model-{number}" for number in itertools.count(1))
    words += ["--out", next(name for name in names if not os.path.lexists(name))]
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)
