"""The report of `fit` for anomalies: what the model catches, at what cost, and where it sees the faults."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from regraft.core.errors import quoted
from regraft.core.text import counted, percent
from regraft.data.image_set import ImageSet
from regraft.data.images.items import are_learnt
from regraft.data.images.reader import Decoded, read_all
from regraft.report.figures import picture
from regraft.report.measures import network_name
from regraft.report.page import Report, Section, Table
from regraft.tasks.alarm_report import threshold_section
from regraft.tasks.anomaly.model import AnomalyModel
from regraft.tasks.anomaly.task import AnomalyScores
from regraft.tasks.heat_maps import anomaly_heat, highlighted
from regraft.tasks.learner import Attempt
from regraft.tasks.task import Evaluation

_SHOWN_PICTURES = 12
_PICTURE_SIDE = 384


def anomaly_report(model: AnomalyModel, attempts: Sequence[Attempt], evaluation: Evaluation[ImageSet] | None) -> Report:
    scores, kind = model.test or model.validation, "test" if model.test else "held-out"
    assert scores and evaluation and model.operating_point
    values, is_flagged = evaluation.outputs["score"], evaluation.outputs["defect"]
    is_defect, highest_first = model.task_definition.is_defect(evaluation.labelled), np.argsort(-values, kind="stable")
    heat_maps = partial(_heat_maps, model, evaluation)
    header, rows = scores.table()
    sections = [
        threshold_section(model.operating_point, values, is_defect, kind),
        *heat_maps("Missed defects", highest_first[::-1], is_defect & ~is_flagged, "The lowest score comes first."),
        *heat_maps(
            "False alarms",
            highest_first,
            ~is_defect & is_flagged,
            "Check whether they really are normal. If so, add more images like them.",
        ),
        *heat_maps(
            "Caught defects",
            highest_first[::-1],
            is_defect & is_flagged,
            "The closest calls come first. If the orange misses the fault, the model was right for a wrong reason.",
        ),
        Section("Classes", f"The {kind} images, by your labels.", table=Table([name.title() for name in header], rows)),
        _the_model(model, attempts),
    ]
    weakness, next_step = _advice(model, scores)
    certainty = " ".join(model.operating_point.summary())
    return Report(_opening(scores, kind), sections, certainty=certainty, weakness=weakness, next_step=next_step)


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


def _advice(model: AnomalyModel, scores: AnomalyScores) -> tuple[str, str]:
    """Return a sentence on the most mistaken class, and one on what to do next."""
    if not scores.defects:
        return "", "Photograph a few defects, and see with regraft evaluate whether it finds them."
    mistakes = {
        name: own["flagged"] if name.casefold() == model.classes[0].casefold() else own["images"] - own["flagged"]
        for name, own in scores.per_class.items()
    }
    worst = max(mistakes, key=lambda name: mistakes[name] / scores.per_class[name]["images"])
    if not mistakes[worst]:
        return "", "Try it on new parts with regraft predict, and see where it looks with --draw."
    images = f"{mistakes[worst]:,} of {counted(scores.per_class[worst]['images'], 'image')} of {quoted(worst)}"
    if worst.casefold() == model.classes[0].casefold():
        return (
            f"It flags {images}.",
            "If the false alarms below are too many, update with a lower --false-alarms.",
        )
    return (
        f"It misses {images}.",
        "Add defects like the missed ones below, or trade false alarms for them with --recall.",
    )


def _heat_maps(
    model: AnomalyModel, evaluation: Evaluation[ImageSet], title: str, order: np.ndarray, among: np.ndarray, advice: str
) -> list[Section]:
    is_shown = among & ~are_learnt(evaluation.labelled.items)  # a stand-in is too blurred to show a fault
    rows, outputs = order[is_shown[order]][:_SHOWN_PICTURES], evaluation.outputs
    items = evaluation.labelled.subset(rows).items
    pictures = []
    for row, item, image in zip(rows, items, read_all(items, _PICTURE_SIDE, model.scale, True), strict=True):
        if isinstance(image, Decoded):
            drawn = highlighted(
                Image.fromarray(image.pixels), anomaly_heat(outputs["map"][row], float(model.network.threshold))
            )
            caption = (f"score {outputs['score'][row]:.1f}", Path(item.name).name)
            pictures.append(picture(np.asarray(drawn), *caption, aspect=drawn.width / drawn.height, side=_PICTURE_SIDE))
    reading = f"{int(among.sum()):,} in all. Orange marks what the model finds unusual. {advice}"
    return [Section(title, reading, pictures=pictures)] if len(rows) else []


def _the_model(model: AnomalyModel, attempts: Sequence[Attempt]) -> Section:
    branch = model.network.branch.branch
    network = network_name(branch.encoder.spec.origin)
    terms = [
        (
            "What it is",
            f"A score for each small patch, from the layers {', '.join(branch.stages)} of {network}.",
        ),
        ("Threshold", f"{float(model.network.threshold):.2f}, where a typical normal image scores 0."),
    ]
    for name, scores in (("Held-out images", model.validation), ("Test images", model.test)):
        if scores and scores.figures():
            terms.append((name, "; ".join(f"{figure} {text}" for figure, text in scores.figures())))
    rows = [(each.name[0].upper() + each.name[1:], each.outcome, percent(each.score)) for each in attempts]
    reading = (
        "AUROC is the chance that a defect scores higher than a normal image. A few defects cannot tell close results "
        "apart, so the first way is kept unless another is clearly better. run.json lists every setting."
    )
    return Section("The model", reading, table=Table(("Tried", "Outcome", "Held-out AUROC"), rows, 2), terms=terms)
