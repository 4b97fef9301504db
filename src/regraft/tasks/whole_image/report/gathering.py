"""Gathering what the report of `fit` shows, so that the page itself is given only plain results."""

from dataclasses import replace
from typing import Any

import numpy as np

from regraft.core.run_folder import DOUBTS
from regraft.data.folds import sample_by_class
from regraft.data.images.items import are_learnt
from regraft.report.page import Report, Table
from regraft.tasks.task import Evaluation
from regraft.tasks.whole_image.learners.context import FitContext, FitResult
from regraft.tasks.whole_image.learners.costs import SALIENCY_IMAGES
from regraft.tasks.whole_image.learners.review import doubtful_labels, learning_curve
from regraft.tasks.whole_image.report.page import fit_page
from regraft.tasks.whole_image.report.results import BranchSummary, FitResults, Saliency
from regraft.tasks.whole_image.saliency import saliency_of_store


def gathered_report(
    context: FitContext, result: FitResult, has_validation_split: bool, evaluation: Evaluation[Any] | None
) -> Report:
    """Return the page and doubts.csv. `evaluation` is on the test images if there are any, else on held-out ones."""
    model, images = result.model, context.train.images
    task, doubts = context.task, doubtful_labels(context, result)
    rows = [
        (images.items[row].name, task.label_text(images.classes[images.labels[row]]), likelier)
        for row, likelier in doubts
    ]
    at_hand = np.flatnonzero(~are_learnt(images.items))
    shown = context.train.subset(at_hand[sample_by_class(context.folds.strata[at_hand], SALIENCY_IMAGES, 0, 1)])
    branches = [
        BranchSummary(
            encoder=branch.encoder.spec.origin,
            size=branch.size,
            stages=branch.stages,
            views=branch.views,
            is_adapted=branch.is_adapted,
            weight=weight,
        )
        for branch, weight in zip(model.network.branches, result.branch_weights, strict=True)
    ]
    results = FitResults(
        task=context.task,
        settings=context.settings,
        train=context.train,
        groups=context.folds.groups,
        cut=model.cut,
        head=model.head,
        branches=branches,
        validation=model.validation,
        test=model.test,
        operating_point=model.operating_point,
        has_validation_split=has_validation_split,
        evaluation=evaluation,
        stage_scores=result.stage_scores,
        attempts=result.attempts,
        outlook=result.outlook,
        history=result.history,
        doubts=doubts,
        learning_curve=learning_curve(context, result),
        saliency=Saliency(shown, *saliency_of_store(model.network, shown, context.inference)) if shown else None,
    )
    return replace(fit_page(results), tables={DOUBTS: Table(("file", "label", "looks_like"), rows)})
