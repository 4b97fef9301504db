"""The report of `fit` for anomalies: what the model catches, at what cost, and where it sees the faults."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from regraft.core.text import counted, percent
from regraft.data.image_set import ImageSet
from regraft.data.images.depth import DepthScale
from regraft.data.images.reader import Decoded, read_all
from regraft.report.figures import picture
from regraft.report.page import Section, Table, left_out, write_page
from regraft.tasks.alarm import OperatingPoint
from regraft.tasks.alarm_report import threshold_section
from regraft.tasks.anomaly.task import AnomalyOutputs, AnomalyScores
from regraft.tasks.heat_maps import anomaly_heat, highlighted
from regraft.tasks.whole_image.learners.context import Attempt
from regraft.tasks.whole_image.report.page import NETWORK_NAMES

_SHOWN_PICTURES = 12
_PICTURE_SIDE = 384


@dataclass(frozen=True, eq=False, kw_only=True)
class AnomalyResults:
    train: ImageSet
    scale: DepthScale
    network: str  # the encoder's name
    stages: Sequence[str]
    point: OperatingPoint
    attempts: Sequence[Attempt]
    validation: AnomalyScores | None
    test: AnomalyScores | None
    # The rest are of the test images if there are any, and else of the held-out ones.
    images: ImageSet
    is_defect: np.ndarray
    outputs: AnomalyOutputs


def write_anomaly_page(path: Path, results: AnomalyResults, warnings: Sequence[str]) -> None:
    scores, kind = results.test or results.validation, "test" if results.test else "held-out"
    assert scores is not None
    values, is_defect = results.outputs.scores, results.is_defect
    is_flagged, worst_first = values > results.outputs.threshold, np.argsort(-values, kind="stable")
    header, rows = scores.table()
    sections = [
        threshold_section(results.point, values, is_defect, kind),
        *_heat_maps(
            results, "Missed defects", worst_first[::-1], is_defect & ~is_flagged, "The lowest score comes first."
        ),
        *_heat_maps(
            results,
            "False alarms",
            worst_first,
            ~is_defect & is_flagged,
            "Check whether they really are normal. If so, add more images like them.",
        ),
        *_heat_maps(
            results,
            "Caught defects",
            worst_first[::-1],
            is_defect & is_flagged,
            "The closest calls come first. If the orange misses the fault, the model was right for a wrong reason.",
        ),
        Section("Classes", f"The {kind} images, by your labels.", table=Table([name.title() for name in header], rows)),
        _the_model(results),
        *left_out(results.train.skipped),
    ]
    write_page(
        path, f"regraft fit: {results.train.origin}", _opening(scores, kind), sections, [*scores.caveats(), *warnings]
    )


def _opening(scores: AnomalyScores, kind: str) -> str:
    """Held-out images have set the threshold, so their shares are estimates, where those of test images are counts."""
    claims, is_count = [], scores.false_alarms_interval or scores.recall_interval
    if scores.recall is not None:
        counted_claim = f"catches {scores.recall:.1%} of {counted(scores.defects, f'{kind} defect')}"
        claims.append(counted_claim if is_count else f"should catch about {scores.recall:.0%} of defects")
    if scores.false_alarms is not None:
        normal = counted(scores.images - scores.defects, f"normal {kind} image")
        counted_claim = f"flags {scores.false_alarms:.1%} of {normal}"
        claims.append(counted_claim if is_count else f"should flag about {scores.false_alarms:.0%} of normal images")
    return f"This model {', and '.join(claims)}."


def _heat_maps(results: AnomalyResults, title: str, order: np.ndarray, among: np.ndarray, advice: str) -> list[Section]:
    rows, outputs = order[among[order]][:_SHOWN_PICTURES], results.outputs
    items = results.images.subset(rows).items
    pictures = []
    for row, item, image in zip(rows, items, read_all(items, _PICTURE_SIDE, results.scale, True), strict=True):
        if isinstance(image, Decoded):
            drawn = highlighted(Image.fromarray(image.pixels), anomaly_heat(outputs.maps[row], outputs.threshold))
            caption = (f"score {outputs.scores[row]:.1f}", Path(item.name).name)
            pictures.append(picture(np.asarray(drawn), *caption, aspect=drawn.width / drawn.height, side=_PICTURE_SIDE))
    reading = f"{int(among.sum()):,} in all. Orange marks what the model finds unusual. {advice}"
    return [Section(title, reading, pictures=pictures)] if len(rows) else []


def _the_model(results: AnomalyResults) -> Section:
    network = NETWORK_NAMES.get(results.network, results.network)
    terms = [
        (
            "What it is",
            f"A score for each small patch, from the layers {', '.join(results.stages)} of {network}.",
        ),
        ("Threshold", f"{results.point.threshold:.2f}, where a typical normal image scores 0."),
    ]
    for name, scores in (("Held-out images", results.validation), ("Test images", results.test)):
        if scores and scores.figures():
            terms.append((name, "; ".join(f"{figure} {text}" for figure, text in scores.figures())))
    rows = [(each.name[0].upper() + each.name[1:], each.outcome, percent(each.score)) for each in results.attempts]
    reading = (
        "AUROC is the chance that a defect scores higher than a normal image. A few defects cannot tell close results "
        "apart, so the first way is kept unless another is clearly better. run.json lists every setting."
    )
    return Section("The model", reading, table=Table(("Tried", "Outcome", "Held-out AUROC"), rows, 2), terms=terms)
