"""`evaluate`: a model's scores on labelled images."""

import os
from typing import Any

from regraft.base.errors import RegraftError
from regraft.commands.load import load
from regraft.data.coco_layout import coco_files, coco_for_scoring
from regraft.data.sources import Data, open_for_scoring
from regraft.data.tables import Columns
from regraft.models.judging import Judged
from regraft.models.model import Model
from regraft.runtime.processes import launch


def evaluate(
    model: Any,
    data: Data,
    labels: Any = None,
    *,
    image_column: str | None = None,
    label_column: str | None = None,
    device: str = "auto",
) -> Any:
    """Score a model, or a model folder. Classes are matched by name. Of several splits, the test split is scored."""
    if isinstance(model, str | os.PathLike):
        model = load(model, device=str(launch(device).device))
    files = coco_files(data, labels)
    if isinstance(model, Model) == bool(files):
        kind, needed = ("classifier", "class folders or a label table") if files else ("detector", "COCO annotations")
        raise RegraftError(f"The model is a {kind}, and cannot be scored on this data. Give it {needed}.")
    if files:
        from regraft.data.coco import read_coco
        from regraft.models.detector import check_scorable, judge

        check_scorable(truth := read_coco(coco_for_scoring(files)), model.classes)
        return judge(model, truth).scores
    return Judged.of_model(model, open_for_scoring(data, labels, Columns(image_column, label_column))).scores()
