"""`evaluate`: a model's scores on labelled images."""

from typing import TYPE_CHECKING, Any, overload

from regraft.core.errors import RegraftError
from regraft.core.files import PathLike
from regraft.core.progress import warn
from regraft.data.sources import Data
from regraft.data.store import build_store
from regraft.data.tables.columns import Columns
from regraft.pipeline.load import ModelOrFolder, opened
from regraft.pipeline.reading import furthest_split, read_for_scoring, without_learnt
from regraft.tasks.entry import LabelledData, Split
from regraft.tasks.fitted_model import FittedModel, ScoresT
from regraft.tasks.task import TaskScores
from regraft.train.launching import launch

if TYPE_CHECKING:
    from regraft.tasks import types


@overload
def evaluate(
    model: FittedModel[Any, ScoresT],
    data: Data,
    labels: object = None,
    *,
    image_column: str | None = None,
    label_column: str | None = None,
    group_column: str | None = None,
    device: str = "auto",
) -> ScoresT: ...
@overload
def evaluate(
    model: PathLike,
    data: Data,
    labels: object = None,
    *,
    image_column: str | None = None,
    label_column: str | None = None,
    group_column: str | None = None,
    device: str = "auto",
) -> "types.Scores": ...
def evaluate(
    model: ModelOrFolder,
    data: Data,
    labels: object = None,
    *,
    image_column: str | None = None,
    label_column: str | None = None,
    group_column: str | None = None,
    device: str = "auto",
) -> TaskScores:
    """Score a model on labelled images. Classes are matched by name.

    Args:
        model: A model, or its folder or file.
        data, labels: Labelled images in any form that `fit` takes. Of several splits, the test split is scored,
            without the images that the training split holds a copy of.
        image_column, label_column: A table's columns, where their names leave it unclear.
        group_column: A table's column of patients or parts. The images of each count as one in the interval.
        device: Where to run a model that is given as a folder.

    Returns:
        The scores of the model's task, with the fields of `regraft evaluate --json`. A classifier's include
        `accuracy`, its 95% `interval`, `balanced_accuracy` and `per_class`.

    Raises:
        RegraftError: The model cannot be opened, or the data does not suit it.

    >>> import regraft
    >>> scores = regraft.evaluate("model", "photos/test")
    >>> scores.accuracy, scores.images
    (1.0, 18)
    """
    fitted = model if isinstance(model, FittedModel) else opened(model, str(launch(device).device))
    entry = fitted.task_definition.entry
    splits = read_for_scoring(entry, LabelledData(data, labels, Columns(image_column, label_column, group_column)))
    name = furthest_split(entry, splits)

    def decoded(labelled: Any) -> Split[Any]:
        labelled = entry.for_scoring(labelled, fitted.classes)
        return entry.decoded(labelled, lambda images: build_store(images, fitted.side, fitted.scale))

    scored: Split[Any] | None = decoded(splits[name])
    if scored and name != "train" and "train" in splits and entry.has_labels(splits["train"]):
        scored, left_out = without_learnt(entry, decoded(splits["train"]), scored, fitted.classes, name)
        for sentence in left_out:
            warn(sentence)
    if not scored:
        raise RegraftError(f"No {name} image is new to the model. Score it on images that it has not learnt from.")
    return fitted.evaluation(scored).scores
