from dataclasses import asdict

import regraft
from regraft.base.errors import RegraftError
from regraft.cli import options
from regraft.cli.output import show, show_json, show_table

_LISTED_CLASSES, _LISTED_ITEMS = 50, 10


def check(
    data: options.Data,
    labels: options.Labels = None,
    image_column: options.ImageColumn = None,
    label_column: options.LabelColumn = None,
    json: options.Json = False,
) -> None:
    """List what is in the data, and what is wrong with it.

    Fails if `fit` would stop. --json lists every file.
    """
    checked = regraft.check(data, labels, image_column=image_column, label_column=label_column)
    splits = checked.splits
    if json:
        show_json(asdict(checked))
    else:
        sizes = {name: ["{}×{}".format(*size) for size in own.sizes.values()] or "–––" for name, own in splits.items()}
        rows = [(name, own.images, own.unlabelled, len(own.classes), *sizes[name]) for name, own in splits.items()]
        show_table(("split", "images", "unlabelled", "classes", "smallest", "median", "largest"), rows)
        if classes := list(dict.fromkeys(name for own in splits.values() for name in own.classes)):
            show("")
            counts = [(name, *(own.classes.get(name, 0) for own in splits.values())) for name in classes]
            show_table(("class", *splits), counts[:_LISTED_CLASSES])
            _show_rest(len(classes) - _LISTED_CLASSES)
        for finding in checked.findings:
            show(f"\n{finding.split}: {finding.problem} {finding.cure}")
            for item in finding.items[:_LISTED_ITEMS]:
                show(f"  {item}")
            _show_rest(len(finding.items) - _LISTED_ITEMS)
        if not (checked.findings or checked.error):
            show("\nNo faults found.")
    if checked.error:
        raise RegraftError(checked.error)


def _show_rest(count: int) -> None:
    if count > 0:
        show(f"  and {count:,} more, which --json lists")
