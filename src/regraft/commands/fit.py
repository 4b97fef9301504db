"""`fit`: labelled images in, a model and its report out."""

from typing import Any

from regraft.base.budget import Budget
from regraft.base.errors import RegraftError
from regraft.base.files import PathLike
from regraft.base.recipes import pinned_settings
from regraft.base.settings import DetectSettings, FitSettings
from regraft.data.coco_layout import coco_files, coco_for_scoring
from regraft.data.sources import Data
from regraft.data.tables import Columns
from regraft.train.run_folder import RunFolder


def fit(
    data: Data,
    labels: Any = None,
    *,
    out: PathLike | None = None,
    test: Data = None,
    unlabelled: Data = None,
    image_column: str | None = None,
    label_column: str | None = None,
    group_column: str | None = None,
    recipe: PathLike | None = None,
    resume: bool = False,
    overwrite: bool = False,
    **settings: Any,
) -> Any:
    """Fit a classifier, or to COCO annotations a detector. With `out`, write its folder and report there.

    `labels` is a table for a folder, or a label for each image in memory. `test` is scored once, at the end.
    `settings` are those of docs/settings.md, such as `time`, `encoder`, `cut`, `head`, `size`, `epochs` and `seed`.
    """
    files = coco_files(data, labels)
    pinned = pinned_settings("fit", DetectSettings if files else FitSettings, recipe, settings)
    budget = Budget.of(FitSettings.from_layers({"time": pinned.get("time")}).time)

    def open_run(encoder: str) -> RunFolder | None:
        run = None if out is None else RunFolder(out, resume, overwrite)
        if run:
            run.protect(encoder)
        return run

    if not files:
        from regraft.commands.fit_classifier import Given, fit_classifier

        given = Given(data, labels, test, unlabelled, Columns(image_column, label_column, group_column))
        return fit_classifier(given, pinned, open_run, budget)
    from regraft.commands.fit_detector import fit_detector

    if any(each is not None for each in (unlabelled, image_column, label_column, group_column)):
        raise RegraftError("A detector takes neither --unlabelled nor a table's columns. Leave them out.")
    if test is not None:
        if not (test_files := coco_files(test)):
            raise RegraftError("A detector is scored on COCO annotations, and --test holds none. Check its path.")
        files["test"] = coco_for_scoring(test_files)
    return fit_detector(files, pinned, open_run, budget)
