"""`evaluate`: a model's scores on labelled images."""

from typing import Any

from regraft.base.files import PathLike
from regraft.data.sources import Data, open_for_scoring
from regraft.data.tables import Columns
from regraft.fitted.judging import Judged
from regraft.fitted.model import Model, load
from regraft.measure.scores import Scores
from regraft.runtime.processes import launch


def evaluate(
    model: Model | PathLike,
    data: Data,
    labels: Any = None,
    *,
    image_column: str | None = None,
    label_column: str | None = None,
    device: str = "auto",
) -> Scores:
    """Score a model, or a model folder. Classes are matched by name. Of several splits, the test split is scored."""
    images = open_for_scoring(data, labels, Columns(image_column, label_column))
    if not isinstance(model, Model):
        model = load(model, device=str(launch(device).device))
    return Judged.of_model(model, images).scores()
