from dataclasses import asdict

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
    """Score a model on labelled images."""
    scores = regraft.evaluate(
        model, data, labels, image_column=image_column, label_column=label_column, device=device or "auto"
    )
    if json:
        show_json(asdict(scores))
        return
    show(f"Accuracy: {scores}\nBalanced accuracy: {scores.balanced_accuracy:.1%}\nLoss: {scores.loss:.3f}\n")
    rows = [
        (name, c["images"], percent(c["accuracy"]), percent(c["precision"])) for name, c in scores.per_class.items()
    ]
    show_table(("class", "images", "accuracy", "precision"), rows)
