"""Tags as people write them in a label column: `a;b`, `a|b`, `a, b`, `a b` or a list."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from regraft.core import limits
from regraft.core.errors import RegraftError, some
from regraft.core.progress import warn
from regraft.core.text import natural_order
from regraft.data.image_set import ImageSet
from regraft.data.tables.class_doubts import spelling_doubts
from regraft.data.tables.columns import Columns
from regraft.data.tables.label_cells import TAG_SEPARATOR, listed_tags, tags_cell
from regraft.tasks.labels import LabelReader, label_counts


class TagLabels(LabelReader):
    def columns(self, named: Columns) -> Columns:
        return replace(named, several_labels=True)

    def suits(self, train: ImageSet) -> bool:
        return any(listed_tags(cell) is not None for cell in train.classes)

    def for_training(self, images: ImageSet) -> ImageSet:
        images = _with_listed_tags(images.labelled(), known=())
        if not (counts := tag_counts(images)):
            raise RegraftError(f"No image in {images.origin} has a tag. Write them in the label column, joined by ;.")
        limits.CLASSES.check(len(counts), images.origin)
        for doubt in spelling_doubts(counts):
            warn(doubt)
        return images

    def for_scoring(self, images: ImageSet, known: Sequence[str]) -> ImageSet:
        images = _with_listed_tags(images.labelled(), known)
        if not (tags := tag_counts(images).keys()) & set(known):
            found = f"the tags {some(tags)}" if tags else "no tags"
            raise RegraftError(
                f"{images.origin} has {found}, and shares none with the training images ({some(known)}). "
                "Give both the same tags."
            )
        return images

    def class_counts(self, images: ImageSet) -> dict[str, int]:
        return tag_counts(_with_listed_tags(images, known=()))


def tag_counts(images: ImageSet) -> dict[str, int]:
    """Return the number of images with each tag, in the tags' natural order. Every label must be a list."""
    counts: Counter[str] = Counter()
    for cell, count in label_counts(images).items():
        counts.update(dict.fromkeys(listed_tags(cell) or (), count))
    return {tag: counts[tag] for tag in sorted(+counts, key=natural_order)}


def _with_listed_tags(images: ImageSet, known: Sequence[str]) -> ImageSet:
    """Return the images with every label as a list. A tag that a model has learnt is never cut in two.

    A semicolon or a bar always separates tags. In plain text a comma, or else a space, does so if nothing else has
    given any image two tags.
    """
    lists = [listed_tags(cell) for cell in images.classes]
    cells = [[cell] if tags is None else tags for cell, tags in zip(images.classes, lists, strict=True)]
    for separator in (TAG_SEPARATOR,) if any(lists) else (TAG_SEPARATOR, ",", " "):
        cells = [
            [part for tag in tags for part in ([tag] if tag in known else re.split(separator, tag))] for tags in cells
        ]
        if any(len(tags) > 1 for tags in cells):
            break
    return images.relabelled([tags_cell(tag.strip() for tag in tags) for tags in cells])
