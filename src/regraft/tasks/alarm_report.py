"""The section of `fit`'s report on the threshold between the normal class and the others."""

import numpy as np

from regraft.report.figures import score_chart, trade_chart
from regraft.report.page import Section
from regraft.tasks.alarm import OperatingPoint


def threshold_section(point: OperatingPoint, scores: np.ndarray, is_defect: np.ndarray, scored_kind: str) -> Section:
    figures = [
        score_chart(f"Scores of the {scored_kind} images", scores, is_defect, point.threshold)._replace(
            reading="Each dot is an image. Those to the right of the line are flagged."
        )
    ]
    if is_defect.any() and not is_defect.all():
        figures.append(
            trade_chart("What a higher recall costs", scores, is_defect, point.threshold)._replace(
                reading="The dot is this model's threshold. Fit with --recall or --false-alarms to move it."
            )
        )
    reading = " ".join([*point.summary(), "That holds for new images that are like the training images."])
    return Section("The threshold", reading, figures)
