"""The report of `fit`, for a segmenter."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from markupsafe import Markup

from regraft.core.errors import quoted
from regraft.core.text import counted, percent
from regraft.data.images.reader import Decoded, read_all
from regraft.data.masks.mask_set import MaskSet
from regraft.data.store import PixelStore
from regraft.report.figures import Figure, originals, picture
from regraft.report.measures import curves, network_name
from regraft.report.page import Report, Section, Table
from regraft.tasks.learner import TrainingData
from regraft.tasks.segmentation.drawing import class_colour, is_background, overlaid
from regraft.tasks.segmentation.model import Segmenter
from regraft.tasks.segmentation.scores import SegmentationScores, iou, points
from regraft.tasks.task import Evaluation, images_of
from regraft.train.loop import History

_PICTURE_SIDE = 640
_SUGGESTED = 3


def segmenter_report(
    model: Segmenter,
    data: TrainingData[MaskSet],
    images_learnt: int,
    history: History,
    held_out: Evaluation[MaskSet] | None,
    evaluation: Evaluation[MaskSet] | None,
) -> Report:
    kind, scores, sections = "test" if model.test else "held-out", model.test or model.validation, []
    lead = Report("The accuracy of this model is unknown, as no image was held out.", [])
    if evaluation and scores:
        lead = _lead(scores, kind)
        reading = (
            "A class's IoU is the pixels that both the truth and the model give it, over those that either does: 100% "
            "is perfect. The error of its share is how far its percentage of an image is off, on average."
        )
        header, rows = scores.table()
        table = Table([name[0].upper() + name[1:] for name in header], rows)
        sections += [] if scores.lacking() else [Section("Classes", reading, table=table)]
        sections.append(_beside_truth(model, evaluation, kind))
    next_step, suggested = _to_label_next(model, data.unlabelled, held_out)
    reading = "The loss measures the mistakes during training, and should fall. The model is that of the last step."
    training = Section("Training", reading, curves([("", None, history)]))
    sections += [*suggested, training, _the_model(model, images_learnt)]
    return replace(lead, sections=sections, next_step=next_step)


def _lead(scores: SegmentationScores, kind: str) -> Report:
    if scores.are_of_strokes:
        return Report("Strokes cannot show how good this model's masks are. Look at the pictures below.", [])
    answer = f"This model's masks overlap the true ones by {scores.mean_iou:.0%}, on average over the classes (IoU)."
    if scores.share_error is not None:
        answer += f" A class's share of an image is typically off by {points(scores.share_error)}."
    if not (scores.is_all_stated and scores.interval):
        return Report(answer, [])  # the pipeline then says how many more images a figure needs
    certainty = (
        f"It was measured on {counted(scores.images, f'{kind} image')} that the model had not learnt from. "
        "On others like them, expect {:.0%} to {:.0%}.".format(*scores.interval)
    )
    stated = {
        name: own for name, own in scores.per_class.items() if not scores.lacking({images_of(name): own["images"]})
    }
    worst = min(stated, key=lambda name: stated[name]["iou"], default=None)
    weakness = f"It does worst on {quoted(worst)}, with an overlap of {stated[worst]['iou']:.0%}." if worst else ""
    return Report(answer, [], certainty=certainty, weakness=weakness)


def _image_ious(evaluation: Evaluation[MaskSet]) -> np.ndarray:
    """Return each image's mean IoU, over the classes that it holds."""
    counts = evaluation.outputs["counts"]
    return iou(counts).sum(axis=1) / np.count_nonzero(counts[:, 1], axis=1)


def _beside_truth(model: Segmenter, evaluation: Evaluation[MaskSet], kind: str) -> Section:
    truth, ious, pictures = evaluation.labelled, _image_ious(evaluation), []
    order = np.argsort(-ious)
    titles = {order[len(order) // 2]: "Typical", order[-1]: "Worst", order[0]: "Best"}
    for row in sorted(titles, key=lambda row: -ious[row]):
        images, heads = truth.images.subset(np.array([row])), evaluation.outputs.get("head")
        (image,), name = read_all(images.items, _PICTURE_SIDE, model.scale, keep_aspect=True), images.items[0].name
        if isinstance(image, Decoded):
            (mask,) = model.masks(images, None if heads is None else [heads[row]])
            captions = f"{titles[row]}: as labelled", f"As predicted, with a mean IoU of {percent(ious[row])}"
            for caption, own in zip(captions, (truth.labels(row), mask), strict=True):
                pixels, aspect = np.asarray(overlaid(image, own, truth.classes)), image.size[0] / image.size[1]
                pictures.append(picture(pixels, caption, Path(name).name, aspect=aspect, side=_PICTURE_SIDE))
    colours = [
        (name, "#{:02x}{:02x}{:02x}".format(*class_colour(name, truth.classes)))
        for name in truth.classes
        if not is_background(name)
    ]
    reading = (
        f"The best, a typical and the worst {kind} image. Any background is left clear, and unlabelled pixels are dim."
    )
    key = Figure("", Markup(), colours)
    return Section("Predictions beside the truth", reading, [key], pictures=pictures, in_pairs=True)


def _to_label_next(
    model: Segmenter, unlabelled: PixelStore | None, held_out: Evaluation[MaskSet] | None
) -> tuple[str, list[Section]]:
    """Return the next step in a sentence, and the section that shows it."""
    if unlabelled:
        results: list[Any] = [each["doubt"] if isinstance(each, dict) else 0 for each in model.run(unlabelled.images)]
        images, rows = unlabelled.images, np.argsort(results)[::-1]
        captions = {row: [f"Disputed: {percent(results[row])}"] for row in rows[:_SUGGESTED]}
        step = f"Label {Path(images.items[rows[0]].name).name} next, and fit again."
        reading = f"Of {counted(len(images), 'unlabelled image')} that were tried, the model is least sure of these."
    elif held_out:
        images, ious = held_out.labelled.images, _image_ious(held_out)
        captions = {row: [f"Mean IoU {percent(ious[row])}"] for row in np.argsort(ious)[:_SUGGESTED]}
        step = f"Label an image like {Path(images.items[int(ious.argmin())].name).name} next, and fit again."
        reading = (
            "These training images went worst when they were held out, so check their masks too. "
            "Given --unlabelled images, this names some of those."
        )
    else:
        return "Look at some answers with regraft predict --draw. Label the images that go worst, and fit again.", []
    return step, [Section("What to label next", reading, pictures=originals(images, captions, model.scale))]


def _the_model(model: Segmenter, images_learnt: int) -> Section:
    branch, heads = model.network.branch.branch, len(model.network.heads)
    depths = f"{counted(len(branch.stages), 'depth')} of {network_name(branch.encoder.spec.origin)}"
    terms = [
        ("What it is", f"The mean of {heads} small heads, which read the pixels and features from {depths}"),
        ("Images", "Read at {}×{} px, or at that area in another shape".format(*model.frame)),
        ("Learnt from", counted(images_learnt, "image")),
    ]
    terms += [(name, str(own)) for name, own in (("Held out", model.validation), ("Test", model.test)) if own]
    return Section("The model", "Test images steer no choice. run.json holds every setting.", terms=terms)
