"""Tags as people write them in a label column: `a;b`, `a|b`, `a, b`, `a b` or a list."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace

from regraft.core import limits
from regraft.core.errors import RegraftError, quoted, some
from regraft.core.progress import warn
from regraft.core.text import natural_order
from regraft.data.image_set import ImageSet
from regraft.data.names import one_spelling, warn_of_misspellings
from regraft.data.tables import label_cells as cells
from regraft.data.tables.columns import Columns
from regraft.tasks.labels import LabelReader
from regraft.tasks.whole_image.number_labels import are_numbers

_OTHER_SEPARATORS = "[,+/&、，；]"  # of these, only a comma is read


class TagLabels(LabelReader):
    def columns(self, named: Columns) -> Columns:
        return replace(named, several_labels=True)

    def suits(self, train: ImageSet) -> bool:
        """Return whether the cells are lists, or are joined from parts that recur. Other joined cells stop."""
        if any(map(cells.list_in, train.cells)) or cells.are_joined_tags(train.cells):
            return True
        joined = [cell for cell in train.cells if re.search(cells.TAG_SEPARATOR, cell)]
        if not joined and not are_numbers(train):
            joined = _made_of_others(train.cells, _OTHER_SEPARATORS) or _made_of_others(train.cells, " ")
        if joined:
            raise RegraftError(
                f"A label such as {quoted(min(joined))} in {train.origin} could be several tags or one class. "
                "Add --task multilabel or --task classification."
            )
        return False

    def for_training(self, images: ImageSet) -> ImageSet:
        images = _with_listed_tags(images.labelled(), known=())
        if not (counts := tag_counts(images)):
            raise RegraftError(f"No image in {images.origin} has a tag. Write them in the label column, joined by ;.")
        warn_of_misspellings(counts)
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

    def for_updating(self, images: ImageSet, known: Sequence[str]) -> ImageSet:
        images = _with_listed_tags(images.labelled(), known)
        if new := [tag for tag in tag_counts(images) if tag not in known]:
            warn(f"The old images count as not having {some(new)}. Give again, with all their tags, any that do.")
        return images

    def without(self, images: ImageSet, classes: Collection[str]) -> ImageSet:
        kept = [cells.tags_cell(set(cells.tags_in(cell)).difference(classes)) for cell in images.classes]
        return images.relabelled(kept).as_cells()

    def class_counts(self, images: ImageSet) -> dict[str, int]:
        return tag_counts(images)


def tag_counts(images: ImageSet) -> dict[str, int]:
    """Return the number of images with each tag, in the tags' natural order."""
    return _counts(images, _tags_of_labels(images, known=()))


def _counts(images: ImageSet, tags_of_labels: Sequence[list[str]]) -> dict[str, int]:
    counts: Counter[str] = Counter()
    for tags, count in zip(tags_of_labels, images.label_counts().values(), strict=True):
        counts.update(dict.fromkeys(tags, count))
    return {tag: counts[tag] for tag in sorted(+counts, key=natural_order)}


def _tags_of_labels(images: ImageSet, known: Collection[str]) -> list[list[str]]:
    """Return the tags of each distinct label. The name of a folder is one tag, as is one that a model has learnt."""
    separator = cells.separator_of(images.cells, images.origin, known)
    return [cells.tags_in(cell, separator) if images.cells and cell not in known else [cell] for cell in images.classes]


def _with_listed_tags(images: ImageSet, known: Sequence[str]) -> ImageSet:
    """Return the images with every label as a list, and every tag in one spelling."""
    tags_of_labels = _tags_of_labels(images, set(known))
    counts = _counts(images, tags_of_labels)
    limits.CLASSES.check(len(counts), images.origin)
    for cell, tags in zip(images.classes, tags_of_labels, strict=True):
        if (
            any(tag not in known and _is_badly_cut(tag, counts) for tag in tags)
            and images.cells
            and not cells.list_in(cell)
        ):
            raise RegraftError(
                f"It is unclear which tags {quoted(cell)} in {images.origin} holds. "
                'Put ; between tags, without quotes or brackets, or write a list such as ["a/b", "c"].'
            )
    weighted = [tag for tag in counts if tag not in known and re.fullmatch(r".+[:=] ?(0|1|[01]?\.\d+)", tag)]
    if weighted and len(weighted) == len(counts) and not any(map(cells.list_in, images.classes)):
        raise RegraftError(
            f"Each tag in {images.origin} ends in a mark or a probability, as in {quoted(weighted[0])}. List only the "
            'tags that an image has. If the number is part of the name, write lists such as ["a:1", "b:0"].'
        )
    spellings = one_spelling(counts, images.origin, known)
    return images.relabelled([cells.tags_cell(map(spellings.get, tags, tags)) for tags in tags_of_labels]).as_cells()


def _is_badly_cut(tag: str, tags: Collection[str]) -> bool:
    """Return whether a tag still has its quotes or half a bracket, or is other tags with a separator between them."""
    parts = [part.strip() for part in re.split(_OTHER_SEPARATORS, tag)]
    is_joined = len(parts) > 1 and all(part in tags for part in parts)
    return is_joined or tag.count("(") != tag.count(")") or tag[0] == tag[-1] == "'"


def _made_of_others(labels: Collection[str], separator: str) -> list[str]:
    """Return the labels whose parts all recur, if most joined ones are such. "polar bear" and "brown bear" are not."""
    parts = {label: set(cells.tags_in(label, separator)) for label in labels}
    uses = Counter(part for own in parts.values() for part in own)
    joined = [label for label, own in parts.items() if len(own) > 1]
    found = [label for label in joined if all(uses[part] > 1 for part in parts[label])]
    # "red apple", "red pear", "green apple" and "green pear" are classes: no part stands alone or changes place.
    lists = [cells.tags_in(label, separator) for label in found]
    places = {(part, place) for own in lists for place, part in enumerate(own)}
    varies = any(part in parts for part, _ in places) or len(places) > len({part for part, _ in places})
    return found if varies and len(found) >= len(joined) / 2 else []
