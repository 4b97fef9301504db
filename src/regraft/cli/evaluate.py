from dataclasses import asdict
from typing import Any

import regraft
from regraft.base.text import percent
from regraft.cli import options
from regraft.cli.output import show, show_json, show_table


def evaluate(
    model: options.ModelFolder,
    data: options.Data,
    labels: options.Labels = None,
    image_column: options.ImageColumn = None,
    label_column: options.LabelColumn = None,
    device: options.Device = None,
    json: options.Json = False,
) -> None:
    """Score a model on labelled images, or a detector on COCO annotations."""
    scores = regraft.evaluate(
        model, data, labels, image_column=image_column, label_column=label_column, device=device or "auto"
    )
    if json:
        show_json(asdict(scores))
        return
    if hasattr(scores, "box_ap"):
        _show_precisions(asdict(scores))
        return
    show(f"Accuracy: {scores}\nBalanced accuracy: {scores.balanced_accuracy:.1%}\nLoss: {scores.loss:.3f}\n")
    rows = [
        (name, c["images"], percent(c["accuracy"]), percent(c["precision"])) for name, c in scores.per_class.items()
    ]
    show_table(("class", "images", "accuracy", "precision"), rows)


def _show_precisions(scores: dict[str, Any]) -> None:
    figures = [name for name, value in scores.items() if name.startswith(("box_", "mask_")) and value is not None]
    everything = scores | {"objects": sum(own["objects"] for own in scores["per_class"].values())}
    named = [("all classes", everything), *scores["per_class"].items()]
    rows = [(name, own["objects"], *(percent(own[figure]) for figure in figures)) for name, own in named]
    show_table(("class", "objects", *figures), rows)
