"""`evaluate`: a model's scores on labelled images."""

from typing import Any, overload

from regraft.core.errors import RegraftError
from regraft.core.files import PathLike
from regraft.data.sources import Data
from regraft.data.tables.columns import Columns
from regraft.pipeline.load import ModelOrFolder, opened
from regraft.tasks.fitted_model import FittedModel, ScoresT
from regraft.tasks.task import LabelledData, TaskScores
from regraft.tasks.whole_image.classification import Scores
from regraft.train.launching import launch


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
) -> Scores: ...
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
        model: A model, or its folder.
        data, labels: Labelled images in any form that `fit` takes. Of several splits, the test split is scored.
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
    task, source = fitted._task, LabelledData(data, labels, Columns(image_column, label_column, group_column))
    if not task.can_read(source):
        raise RegraftError(
            f"The model is a {task.model_kind}, and cannot be scored on this data. Give it {task.labels_needed}."
        )
    return fitted._evaluate(task.scorable(task.read_for_scoring(source))).scores
