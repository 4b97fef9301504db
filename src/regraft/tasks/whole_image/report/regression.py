"""What the report of `fit` says of a regressor's answers."""

import numpy as np

from regraft.core.text import counted, significant
from regraft.report.figures import originals, prediction_chart
from regraft.report.page import Section, Table
from regraft.tasks.whole_image.regression import COVERAGE, NumberScores
from regraft.tasks.whole_image.report.results import Findings, FitResults

_SHOWN_ERRORS = 12


def findings(results: FitResults) -> Findings:
    assert results.evaluation and isinstance(results.evaluation.scores, NumberScores)
    scores, images, outputs = results.evaluation.scores, results.evaluation.labelled, results.evaluation.outputs
    truth = np.array([results.task.label_value(cell) for cell in images.classes])[images.labels]
    error, low, high = map(significant, (scores.mean_absolute_error, *scores.interval))
    answer = (
        f"This model is off by {error} on average. Always giving the mean would be off by "
        f"{significant(scores.baseline_error)}."
    )
    band, own = max(scores.by_value.items(), key=lambda item: item[1]["mean_absolute_error"])
    weakness = (
        f"It is furthest off where the true value is {band}: by {significant(own['mean_absolute_error'])} on average, "
        f"over {counted(own['images'], 'image')}."
    )
    against_truth = (
        "Each dot is an image, and on the diagonal the model is right. Its bar is the interval that predict gives, "
        f"which should reach the diagonal for {COVERAGE:.0%} of the images."
    )
    against_truth += "" if scores.lacking() else f" It does for {scores.coverage:.1%}."
    header, rows = scores.table()
    worst = np.argsort(-abs(outputs["value"] - truth), kind="stable")[:_SHOWN_ERRORS]
    captions = {row: [f"{significant(truth[row])} → {significant(outputs['value'][row])}"] for row in worst}
    sections = [
        Section(
            "Predicted against true",
            against_truth,
            [prediction_chart(truth, outputs["value"], outputs["low"], outputs["high"])],
            table=Table([name.capitalize() for name in header], rows),
        ),
        Section(
            "Worst errors",
            "Your label → the model's estimate, the furthest off first.",
            pictures=originals(images, captions, results.train.scale),
        ),
    ]
    return Findings(answer, sections, results.certainty(f"{low} to {high}"), weakness, f"with a value of {band}")
