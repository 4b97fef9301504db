"""`check`: what is in the data and what is wrong with it, before any training."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Unpack

from regraft.core.errors import RegraftError
from regraft.core.files import PathLike
from regraft.core.keywords import FitKeywords
from regraft.core.progress import collected_warnings
from regraft.core.run_folder import check_claimable
from regraft.data import inventory
from regraft.data.image_set import ImageSet
from regraft.data.images.depth import DepthScale
from regraft.data.inventory import Contents, Finding, Survey
from regraft.data.sources import Data, training_split
from regraft.data.store import PixelStore
from regraft.pipeline.reading import SCORED_SPLITS, Labels, Request, pinned_for_fit, read_images, read_labels
from regraft.tasks.registry import tasks_for


@dataclass(frozen=True)
class Checked:
    """What `check` found."""

    splits: dict[str, Contents]
    findings: list[Finding]
    error: str | None  # why `fit` would stop
    understood: str = ""  # the layout, the columns that were used, and the size of each split
    unused: tuple[str, ...] = ()  # every column and side file that was passed over


def check(
    data: Data,
    labels: Any = None,
    *,
    task: str | None = None,
    image_column: str | None = None,
    label_column: str | None = None,
    group_column: str | None = None,
    test: Data = None,
    unlabelled: Data = None,
    groups: Iterable[object] | None = None,
    recipe: PathLike | None = None,
    **settings: Unpack[FitKeywords],
) -> Checked:
    """Say how the data is read, count and measure its images, and list its faults, each with a cure. It needs no model.

    It is the first half of `fit`, and gives the same verdict.

    Args:
        data, labels, task, test, unlabelled, groups: The data and what its labels are, as for `fit`.
        image_column, label_column, group_column: A table's columns, as for `fit`.
        recipe, **settings: The settings that `fit` would be given, such as `normal` and `recall`.

    Returns:
        What was understood, the contents of each split, the faults, and in `error` why `fit` would stop, if it would.

    Raises:
        RegraftError: If the data cannot be opened at all.

    >>> import numpy as np
    >>> photos = np.random.default_rng(0).integers(0, 256, (10, 16, 16, 3), np.uint8)
    >>> check(photos, ["cat", "dog"] * 5).splits["train"].classes
    {'cat': 5, 'dog': 5}
    """
    return run_check(Request.of(locals()))


def run_check(request: Request) -> Checked:
    pinned, surveys, error = pinned_for_fit(request), dict[str, Survey](), None

    def decode(name: str, scale: DepthScale | None, images: ImageSet) -> PixelStore:
        surveys[name] = inventory.survey(images, scale)
        return replace(surveys[name].store, images=images.without_unreadable(surveys[name].unreadable))

    with collected_warnings() as warnings:
        read = read_labels(request, tasks_for(request.source, request.task))
        entry = read.entry
        try:
            if request.out is not None:
                check_claimable(request.out, request.resume, request.overwrite)
            chosen = entry.settings(pinned)
            train = entry.for_training(training_split(read.splits), chosen)
            read_images(request, read, train, entry.classes(train, chosen), chosen, decode)
        except RegraftError as refusal:
            error = str(refusal)
        contents, findings = _inventory(read, surveys)
    return Checked(
        splits=contents,
        findings=findings + [Finding("warning", "data", warning, "") for warning in warnings],
        error=error,
        understood=f"{read.understood.splitlines()[0]} The task is {entry.name}.",
        unused=tuple(dict.fromkeys(name for own in surveys.values() for name in own.images.unused)),
    )


def _inventory(read: Labels, surveys: dict[str, Survey]) -> tuple[dict[str, Contents], list[Finding]]:
    """Return what each split holds and what is wrong with it. Splits that `fit` would not get to are added."""
    entry, contents, findings = read.entry, {}, list[Finding]()
    splits = {name: entry.images(own) for name, own in read.splits.items()}
    for name, images in (splits | {"unlabelled": read.unlabelled} if read.unlabelled else splits).items():
        if name not in surveys:
            surveys[name] = inventory.survey(images, surveys["train"].store.scale if "train" in surveys else None)
        survey, labelled = surveys[name], read.splits.get(name)
        has_labels = labelled is not None and entry.has_labels(labelled)
        passed_over = len(images) - len(survey.images)  # for want of a label
        contents[name] = replace(
            survey.contents,
            images=survey.contents.images + passed_over,
            unlabelled=passed_over + (0 if has_labels and not images.classes else survey.contents.unlabelled),
            classes=entry.class_counts(entry.with_images(labelled, survey.store.images)) if has_labels else {},
        )
        findings += inventory.faults_of_files(name, images, survey)
        if name in SCORED_SPLITS and not has_labels:
            cure = "To score it, label its images as the training images are."
            findings.append(Finding("unscored", name, "No image has a label, so it is not scored.", cure))
    findings += inventory.copies({name: surveys[name].store for name in contents})
    findings += inventory.faults_of_groups(splits)
    return contents, findings + list(inventory.faults_of_classes(contents) if entry.needs_every_class else ())
